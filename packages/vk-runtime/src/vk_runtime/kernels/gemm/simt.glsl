// The engines that need no matrix cores. WORKERS_M x WORKERS_N threads each own OWN_M x OWN_N accumulators, in runs of
// four rows and four columns.
//
// Shared memory holds the tiles as words. A word is one fp32 value or, along K, two of fp16 (HALF_WORDS) or four of
// int8 (INT8). A quad is the same word of four rows.

#include "multiply_add.glsl"

const uint OWN_M = TILE_M / WORKERS_M, OWN_N = TILE_N / WORKERS_N;
const uint CHUNK_WORDS = INT8 + HALF_WORDS > 0 ? 4 : 8;
shared uvec4 tiles[SHARED_QUADS];

// Neighbouring threads share a run of A or of B, which the hardware serves as one load.
uint thread_m = thread & 1 | thread / (2 * WORKERS_N) << 1;
uint thread_n = thread / 2 % WORKERS_N;
Sum accumulators[OWN_M][OWN_N];

// Where a thread's i-th row and j-th column lie in the tile.
uint row_of(uint i) { return (i / 4 * WORKERS_M + thread_m) * 4 + i % 4; }
uint column_of(uint j) { return (j / 4 * WORKERS_N + thread_n) * 4 + j % 4; }

// The last step prefetches too. Without a branch, compilers interleave the loads with the arithmetic, for which most
// need fewer registers. Intel's needs more.
const bool ALWAYS_PREFETCHES = FEW_REGISTERS == 0;

uint swizzled_row(uint row) { return row; }

void store_word(uint quad, uint row, uint word) { tiles[quad + row / 4][row % 4] = word; }
void a_store(uint row, uint chunk, uint i, uint word) { store_word(chunk * A_PITCH + i * (TILE_M / 4), row, word); }
void b_store(uint row, uint chunk, uint i, uint word) {
    store_word(B_START + chunk * B_PITCH + i * (TILE_N / 4), row, word);
}

// Stores what `loader` fetched in the tile of `operand`, which is a or b.
#if INT8 || HALF_WORDS
#define STORE_CHUNK(loader, operand, row, chunk, fetched, in_range) { \
    uvec4 words = OPERAND_WORDS(loader, fetched); \
    UNROLLED(word, 4) operand##_store(row, chunk, word, in_range ? words[word] : 0); \
}
#else
#define STORE_CHUNK(loader, operand, row, chunk, fetched, in_range) { \
    float values[8]; \
    loader##_decode(fetched, values); \
    UNROLLED(word, 8) operand##_store(row, chunk, word, in_range ? floatBitsToUint(values[word]) : 0); \
}
#endif

void clear_accumulators() { UNROLLED(i, OWN_M) UNROLLED(j, OWN_N) accumulators[i][j] = Sum(0); }

void multiply_tiles() {
    uint a_first = thread_m, b_first = B_START + thread_n;
    Partial partials[OWN_M][OWN_N];
    UNROLLED(i, OWN_M) UNROLLED(j, OWN_N) partials[i][j] = begin_partial(accumulators[i][j]);
    K_LOOP for (uint chunk = 0; chunk < TILE_K / CHUNK; chunk++) UNROLLED(word, CHUNK_WORDS) {
        uvec4 a[OWN_M / 4], b[OWN_N / 4];
        UNROLLED(i, OWN_M / 4) a[i] = tiles[a_first + chunk * A_PITCH + word * (TILE_M / 4) + i * WORKERS_M];
        UNROLLED(j, OWN_N / 4) b[j] = tiles[b_first + chunk * B_PITCH + word * (TILE_N / 4) + j * WORKERS_N];
        UNROLLED(j, OWN_N) UNROLLED(step, OWN_M) {
            uint i = j % 2 == 0 ? step : OWN_M - 1 - step;  // serpentine: each reuses a register of the last
            partials[i][j] = multiply_add(a[i / 4][i % 4], b[j / 4][j % 4], partials[i][j]);
        }
    }
    UNROLLED(i, OWN_M) UNROLLED(j, OWN_N) accumulators[i][j] = flush_partial(partials[i][j], accumulators[i][j]);
}

// `corner` is the tile's first position, and `rows` and `columns` are what remains of the output from there.
void store_accumulators(uint corner, uint rows, uint columns, uint pitch) {
    // The epilogue's operands are loaded for several rows together, as far as registers reach beside the accumulators.
    const uint AT_ONCE = OPERANDS <= 2 ? 4 : OPERANDS <= 4 ? 2 : 1;
    UNROLLED(step, OWN_M / AT_ONCE) UNROLLED(j, OWN_N / WIDTH) {
        uint column = column_of(j * WIDTH), first = corner + min(column, columns - WIDTH);
        Operands operands[AT_ONCE];
        UNROLLED(i, AT_ONCE) operands[i] = load_operands(first + min(row_of(step * AT_ONCE + i), rows - 1) * pitch);
        UNROLLED(i, AT_ONCE) {
            uint row = row_of(step * AT_ONCE + i);
            float values[WIDTH];
            UNROLLED(lane, WIDTH) values[lane] = float(accumulators[step * AT_ONCE + i][j * WIDTH + lane]);
            if (row < rows && column < columns) epilogue(corner + row * pitch + column, operands[i], values);
        }
    }
}
