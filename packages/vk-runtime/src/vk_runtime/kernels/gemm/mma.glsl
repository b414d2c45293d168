// The engines on matrix cores. WORKERS_M x WORKERS_N subgroups each own OWN_M x OWN_N accumulator fragments.

#include "coopmat.glsl"

const uint OWN_M = TILE_M / WORKERS_M / MMA_M, OWN_N = TILE_N / WORKERS_N / MMA_N;

Accumulator accumulators[OWN_M][OWN_N];
uint subgroup_m = gl_SubgroupID % WORKERS_M * (TILE_M / WORKERS_M);
uint subgroup_n = gl_SubgroupID / WORKERS_M * (TILE_N / WORKERS_N);

const bool ALWAYS_PREFETCHES = false;

// Neighbouring threads store at once, so the rows that they cover are chosen to lie in different banks.
uint swizzled_row(uint row) {
    const uint CHUNKS = TILE_K / CHUNK;
    if (LOADS_BY_LANE == 1) {  // sixteen threads, half a quad each
        uint together = CHUNKS == 4 ? 4 : CHUNKS == 8 ? 2 : 1;
        return row & ~15u | row % together * (16 / together) | row % 16 / together;
    }
    return CHUNKS == 4 ? row & ~7u | (row & 1) << 2 | row >> 1 & 3 : row;  // eight threads, a quad each
}

// Stores what `loader` fetched in the tile of `operand`, which is a or b.
const uint a_START = 0, b_START = B_START;
#define STORE_CHUNK(loader, operand, row, chunk, fetched, in_range) \
    store_quad(operand##_START, PITCH, row, chunk, in_range ? OPERAND_WORDS(loader, fetched) : uvec4(0));

void clear_accumulators() { UNROLLED(i, OWN_M) UNROLLED(j, OWN_N) accumulators[i][j] = Accumulator(Sum(0)); }

void multiply_tiles() {
    uint a_first = subgroup_m * PITCH, b_first = B_START + subgroup_n * PITCH;
    UNROLLED(k, TILE_K / MMA_K) {
        FragmentA a[OWN_M];
        UNROLLED(i, OWN_M) load_a(a[i], a_first + i * MMA_M * PITCH, PITCH, k);
        UNROLLED(j, OWN_N) {
            FragmentB b;
            load_b(b, b_first + j * MMA_N * PITCH, PITCH, k);
            UNROLLED(i, OWN_M) accumulators[i][j] = coopMatMulAdd(a[i], b, accumulators[i][j]);
        }
    }
}

// `corner` is the tile's first position, and `rows` and `columns` are what remains of the output from there.
// The epilogue may be long, so its loop stays rolled. Indices into the accumulators stay constant, or those would leave
// the registers.
void store_accumulators(uint corner, uint rows, uint columns, uint pitch) {
    const uint STRIPS = OWN_N / STRIP_FRAGMENTS;
    uint scratch = gl_SubgroupID * STRIP_QUADS;
    [[dont_unroll]] for (uint number = 0; number < OWN_M * STRIPS; number++) {
        UNROLLED(i, OWN_M) UNROLLED(j, STRIPS) if (number == i * STRIPS + j) {
            FloatAccumulator strip[STRIP_FRAGMENTS];
            UNROLLED(n, STRIP_FRAGMENTS) strip[n] = FloatAccumulator(accumulators[i][j * STRIP_FRAGMENTS + n]);
            stage_strip(strip, scratch);
        }
        uvec2 start = uvec2(subgroup_n + number % STRIPS * STRIP_COLUMNS, subgroup_m + number / STRIPS * MMA_M);
        store_strip(scratch, corner, start, uvec2(columns, rows), pitch);
    }
}
