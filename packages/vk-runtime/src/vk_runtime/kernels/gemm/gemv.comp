// The product for a few rows, whose speed is that of reading b once. LANES threads share the depth of four columns.

#include "operands.glsl"
#define LANE_VALUE vec4
#include "../core/lanes.glsl"

void main() {
    uint batch = group, lane = thread % LANES;
    uint left = (fast_divmod(batch, args.tiles) * (THREADS / LANES) + thread / LANES) * 4;
    a_Row a_rows[ROWS];
    b_Row b_rows[4];
    vec4 sums[ROWS];
    UNROLLED(j, 4) b_rows[j] = b_row(batch, min(left + j, args.columns - 1));
    UNROLLED(i, ROWS) {
        a_rows[i] = a_row(batch, min(i, args.rows - 1));
        sums[i] = vec4(0.0);
    }

    for (uint k = lane * 8; k < args.depth; k += LANES * 8) {
        b_Chunk chunks[4];
        UNROLLED(j, 4) chunks[j] = b_fetch(b_rows[j], k);
        float a[ROWS][8], b[8];
        UNROLLED(i, ROWS) a_decode(a_fetch(a_rows[i], k), a[i]);
        UNROLLED(j, 4) {
            b_decode(chunks[j], b);
            UNROLLED(i, ROWS) UNROLLED(e, 8) sums[i][j] = fma(a[i][e], b[e], sums[i][j]);
        }
    }

    UNROLLED(i, ROWS) {
        vec4 sum = sum_over_lanes(sums[i]);
        if (i < args.rows && lane < 4 && left + lane < args.columns) {
            epilogue((batch * args.rows + i) * args.columns + left + lane, float[](sum[lane]));
        }
    }
}
