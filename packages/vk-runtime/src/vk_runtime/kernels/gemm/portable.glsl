// Multiplies tiles with plain fp32 arithmetic. DOWN x ACROSS threads each own OWN_ROWS x OWN_COLUMNS sums, in runs of
// four. Shared memory holds the tiles transposed, so that one load brings a run.
//
// With PAIRS, a shared word is two fp16 values along the depth, which one instruction multiplies and adds in fp32.

const uint OWN_ROWS = ROWS / DOWN, OWN_COLUMNS = COLUMNS / ACROSS;
const uint CHUNK_WORDS = PAIRS == 1 ? 4 : 8;

// In quads. Each chunk starts a few banks on from the last, so that a row's chunks are stored without conflict.
const uint SKEW = DEPTH <= 8 ? 0 : DEPTH <= 16 ? 4 : 2;
const uint A_CHUNK = CHUNK_WORDS * ROWS / 4 + SKEW, B_CHUNK = CHUNK_WORDS * COLUMNS / 4 + SKEW;
const uint A_QUADS = DEPTH / 8 * A_CHUNK;
shared uvec4 tiles[SHARED_QUADS];

// Neighbouring threads share a run of one operand or of the other, which the hardware serves as one load.
uint down = thread & 1 | thread / (2 * ACROSS) << 1;
uint across = thread / 2 % ACROSS;
float sums[OWN_ROWS][OWN_COLUMNS];

uint row_of(uint i) { return (i / 4 * DOWN + down) * 4 + i % 4; }
uint column_of(uint j) { return (j / 4 * ACROSS + across) * 4 + j % 4; }

// Without a branch around the fetch, compilers weave it into the arithmetic and need fewer registers.
const bool FETCHES_IN_VAIN = true;

uint loaded_row(uint run) { return run; }

void stash_word(uint quad, uint row, uint word) { tiles[quad + row / 4][row % 4] = word; }
void a_stash(uint row, uint chunk, uint i, uint word) {
    stash_word(chunk * A_CHUNK + i * (ROWS / 4), row, word);
}
void b_stash(uint row, uint chunk, uint i, uint word) {
    stash_word(A_QUADS + chunk * B_CHUNK + i * (COLUMNS / 4), row, word);
}

#define STASH(side, row, chunk, fetched, real) STASH_AS(side, side, row, chunk, fetched, real)
#if PAIRS
#define STASH_AS(loader, side, row, chunk, fetched, real) { \
    uvec4 pairs = loader##_halves(fetched); \
    UNROLLED(word, 4) side##_stash(row, chunk, word, real ? pairs[word] : 0); \
}
#if FP16_DOT
spirv_instruction(extensions = ["SPV_VALVE_mixed_float_dot_product"], capabilities = [6912], id = 6916)
float dot_and_add(f16vec2 a, f16vec2 b, float sum);
float multiply_add(uint a, uint b, float sum) { return dot_and_add(unpackFloat2x16(a), unpackFloat2x16(b), sum); }
#else
float multiply_add(uint a, uint b, float sum) {
    vec2 left = unpack_f16(a), right = unpack_f16(b);
    return fma(left.y, right.y, fma(left.x, right.x, sum));
}
#endif
#else
#define STASH_AS(loader, side, row, chunk, fetched, real) { \
    float values[8]; \
    loader##_decode(fetched, values); \
    UNROLLED(word, 8) side##_stash(row, chunk, word, real ? floatBitsToUint(values[word]) : 0); \
}
float multiply_add(uint a, uint b, float sum) { return fma(uintBitsToFloat(a), uintBitsToFloat(b), sum); }
#endif

void clear_sums() { UNROLLED(i, OWN_ROWS) UNROLLED(j, OWN_COLUMNS) sums[i][j] = 0.0; }

void multiply() {
    uint a_first = down, b_first = A_QUADS + across;
    CHUNK_LOOP for (uint chunk = 0; chunk < DEPTH / 8; chunk++) UNROLLED(word, CHUNK_WORDS) {
        uvec4 a[OWN_ROWS / 4], b[OWN_COLUMNS / 4];
        UNROLLED(i, OWN_ROWS / 4) a[i] = tiles[a_first + chunk * A_CHUNK + word * (ROWS / 4) + i * DOWN];
        UNROLLED(j, OWN_COLUMNS / 4) b[j] = tiles[b_first + chunk * B_CHUNK + word * (COLUMNS / 4) + j * ACROSS];
        UNROLLED(j, OWN_COLUMNS) UNROLLED(turn, OWN_ROWS) {
            uint i = j % 2 == 0 ? turn : OWN_ROWS - 1 - turn;  // to and fro, so each step keeps an operand of the last
            sums[i][j] = multiply_add(a[i / 4][i % 4], b[j / 4][j % 4], sums[i][j]);
        }
    }
}

// `corner` is the tile's first position, and `rows` and `columns` are what remains of the output from there.
void emit_sums(uint corner, uint rows, uint columns, uint pitch) {
    // Several rows load their operands together, as far as registers reach beside the sums.
    const uint AT_ONCE = OPERANDS <= 2 ? 4 : OPERANDS <= 4 ? 2 : 1;
    UNROLLED(turn, OWN_ROWS / AT_ONCE) UNROLLED(j, OWN_COLUMNS / WIDTH) {
        uint column = column_of(j * WIDTH), first = corner + min(column, columns - WIDTH);
        Operands operands[AT_ONCE];
        UNROLLED(i, AT_ONCE) operands[i] = load_operands(first + min(row_of(turn * AT_ONCE + i), rows - 1) * pitch);
        UNROLLED(i, AT_ONCE) {
            uint row = row_of(turn * AT_ONCE + i);
            float values[WIDTH];
            UNROLLED(lane, WIDTH) values[lane] = sums[turn * AT_ONCE + i][j * WIDTH + lane];
            if (row < rows && column < columns) epilogue(corner + row * pitch + column, operands[i], values);
        }
    }
}
