// Multiplies tiles on matrix units. DOWN x ACROSS subgroups each own OWN_ROWS x OWN_COLUMNS matrices of sums.

#include "cooperative.glsl"

const uint OWN_ROWS = ROWS / DOWN / MATRIX_ROWS, OWN_COLUMNS = COLUMNS / ACROSS / MATRIX_SIDE;
const uint PITCH = DEPTH / 8 + 1;  // in quads; the spare one keeps rows in different banks
const uint A_QUADS = ROWS * PITCH;

Sum sums[OWN_ROWS][OWN_COLUMNS];
uint own_top = gl_SubgroupID % DOWN * (ROWS / DOWN);
uint own_left = gl_SubgroupID / DOWN * (COLUMNS / ACROSS);

const bool FETCHES_IN_VAIN = false;

// Eight threads store at once. Where they cover two rows, those lie four apart, and so in different banks.
uint loaded_row(uint run) { return DEPTH == 32 ? run & ~7u | (run & 1) << 2 | run >> 1 & 3 : run; }

const uint a_START = 0, b_START = A_QUADS;
#define STASH(side, row, chunk, fetched, real) \
    tiles[side##_START + (row) * PITCH + chunk] = real ? side##_halves(fetched) : uvec4(0);

void clear_sums() { UNROLLED(i, OWN_ROWS) UNROLLED(j, OWN_COLUMNS) sums[i][j] = Sum(0.0); }

void multiply() {
    uint a_first = own_top * PITCH, b_first = A_QUADS + own_left * PITCH;
    UNROLLED(k, DEPTH / MATRIX_SIDE) {
        uint step = k * MATRIX_SIDE / 8;
        Left a[OWN_ROWS];
        UNROLLED(i, OWN_ROWS) coopMatLoad(a[i], tiles, a_first + i * MATRIX_ROWS * PITCH + step, PITCH, BY_ROWS);
        UNROLLED(j, OWN_COLUMNS) {
            Right b;
            coopMatLoad(b, tiles, b_first + j * MATRIX_SIDE * PITCH + step, PITCH, BY_COLUMNS);
            UNROLLED(i, OWN_ROWS) sums[i][j] = coopMatMulAdd(a[i], b, sums[i][j]);
        }
    }
}

// `corner` is the tile's first position, and `rows` and `columns` are what remains of the output from there.
// The epilogue may be long, so its loop stays rolled. Indices into the sums stay constant, to keep those in registers.
void emit_sums(uint corner, uint rows, uint columns, uint pitch) {
    const uint STRIPS = OWN_COLUMNS / STRIP_TILES;
    uint scratch = gl_SubgroupID * STRIP_QUADS;
    [[dont_unroll]] for (uint number = 0; number < OWN_ROWS * STRIPS; number++) {
        UNROLLED(i, OWN_ROWS) UNROLLED(j, STRIPS) if (number == i * STRIPS + j) {
            Sum strip[STRIP_TILES];
            UNROLLED(tile, STRIP_TILES) strip[tile] = sums[i][j * STRIP_TILES + tile];
            stash_strip(strip, scratch);
        }
        uint top = own_top + number / STRIPS * MATRIX_ROWS, left = own_left + number % STRIPS * STRIP_COLUMNS;
        emit_strip(scratch, corner, top, left, rows, columns, pitch);
    }
}
