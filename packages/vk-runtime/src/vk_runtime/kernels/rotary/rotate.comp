// Multiplies each pair of a row's elements by its own 2x2 matrix, after an RMS norm of the row where NORM is set.
// A pair is two neighbours or, with HALVES, the same place in both halves of the row.
// A thread takes a run of WIDTH elements from each half, and the 4 * WIDTH matrix entries that go with them.

#if NORM
#define LANE_VALUE float
#include "../core/lanes.glsl"
#endif

void main() {
    uint row = group * THREADS + thread, column = fast_divmod(row, args.lanes) * WIDTH;
    bool inside = row < args.rows && column < args.half_length;
    row = min(row, args.rows - 1);
    column = min(column, args.half_length - WIDTH);
    uint start = 2 * args.half_length * row + column;

    float x[2][WIDTH], entries[4][WIDTH];
    UNROLLED(run, 2) read_source(start + run * args.half_length, x[run]);
    UNROLLED(i, 4) {
        uint within = HALVES == 1 ? 2 * column + i * WIDTH : i / 2 * 2 * args.half_length + i % 2 * WIDTH;
        read_matrices(2 * start + within, entries[i]);
    }

#if NORM
    float squares = 0.0;
    UNROLLED(run, 2) UNROLLED(e, WIDTH) squares += x[run][e] * x[run][e];
    float scale = inversesqrt(sum_over_lanes(inside ? squares : 0.0) / float(2 * args.half_length) + args.epsilon);
    UNROLLED(run, 2) {
        float gain[WIDTH];
        read_gain(start + run * args.half_length, gain);
        UNROLLED(e, WIDTH) x[run][e] *= scale * gain[e];
    }
#endif

    if (!inside) return;
    UNROLLED(run, 2) {
        float rotated[WIDTH];
        UNROLLED(e, WIDTH) {
#if HALVES
            uint entry = 4 * e + 2 * run;
            vec2 pair = vec2(x[0][e], x[1][e]);
#else
            uint entry = 2 * (run * WIDTH + e);
            vec2 pair = vec2(x[run][e & ~1], x[run][e | 1]);
#endif
            rotated[e] = entries[entry / WIDTH][entry % WIDTH] * pair.x
                + entries[(entry + 1) / WIDTH][(entry + 1) % WIDTH] * pair.y;
        }
        epilogue(start + run * args.half_length, rotated);
    }
}
