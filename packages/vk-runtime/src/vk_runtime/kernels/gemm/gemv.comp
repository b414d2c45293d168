// The GEMM for a few rows of A, whose speed is that of reading B once. LANES threads share the K of four columns,
// and take SPAN consecutive chunks at a time.

#include "operands.glsl"
#define LANE_VALUE vec4
#include "../core/lanes.glsl"

void main() {
    uint batch = group, lane = thread % LANES;
    uint first_n = (fast_divmod(batch, args.tiles) * (THREADS / LANES) + thread / LANES) * 4;
    a_Row a_rows[TILE_M];
    b_Row b_rows[4];
    vec4 sums[TILE_M];
    UNROLLED(j, 4) b_rows[j] = b_row(batch, min(first_n + j, args.n - 1));
    UNROLLED(i, TILE_M) {
        a_rows[i] = a_row(batch, min(i, args.m - 1));
        sums[i] = vec4(0.0);
    }

    for (uint span = lane; span * SPAN * 8 < args.k; span += LANES) {
        b_Chunk chunks[SPAN][4];
        UNROLLED(j, 4) UNROLLED(c, SPAN) chunks[c][j] = b_fetch(b_rows[j], span * (SPAN * 8) | c * 8);
        UNROLLED(c, SPAN) {
            float a[TILE_M][8], b[8];
            UNROLLED(i, TILE_M) a_decode(a_fetch(a_rows[i], span * (SPAN * 8) | c * 8), a[i]);
            UNROLLED(j, 4) {
                b_decode(chunks[c][j], b);
                UNROLLED(i, TILE_M) UNROLLED(e, 8) sums[i][j] = fma(a[i][e], b[e], sums[i][j]);
            }
        }
    }

    UNROLLED(i, TILE_M) {
        vec4 sum = sum_over_lanes(sums[i]);
        if (i < args.m && lane < 4 && first_n + lane < args.n) {
            epilogue((batch * args.m + i) * args.n + first_n + lane, float[](sum[lane]));
        }
    }
}
