// out[batch][row][column] = the sum over k of a[batch][row][k] * b[batch][column][k], in fp32.
//
// A workgroup computes one ROWS x COLUMNS tile, DEPTH at a time. Each step's chunks are fetched into registers while
// the last step's are multiplied. Rows past an edge repeat the last row, and their results are dropped. Where the depth
// is split, each part is emitted as a further batch.

#include MULTIPLIER
#include "operands.glsl"

const uint CHUNKS = DEPTH / 8;
const uint ROWS_AT_ONCE = THREADS / CHUNKS;
const uint A_LOADS = (ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
const uint B_LOADS = (COLUMNS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;

uint own_chunk = thread % CHUNKS;
uint own_row = loaded_row(thread / CHUNKS);
a_Row a_rows[A_LOADS];
b_Row b_rows[B_LOADS];
a_Chunk a_chunks[A_LOADS];
b_Chunk b_chunks[B_LOADS];

#define EACH_LOAD(i, loads, size) \
    UNROLLED(i, loads) if ((i + 1) * ROWS_AT_ONCE <= size || own_row + i * ROWS_AT_ONCE < size)

void fetch(uint k) {
    k += own_chunk * 8;
    if (RAGGED == 1) k = min(k, args.depth - 1 & ~7u);
    EACH_LOAD(i, A_LOADS, ROWS) a_chunks[i] = a_fetch(a_rows[i], k);
    EACH_LOAD(i, B_LOADS, COLUMNS) b_chunks[i] = b_fetch(b_rows[i], k);
}

void stash(uint k) {
    bool real = RAGGED == 0 || k + own_chunk * 8 < args.depth;
    EACH_LOAD(i, A_LOADS, ROWS) STASH(a, own_row + i * ROWS_AT_ONCE, own_chunk, a_chunks[i], real)
    EACH_LOAD(i, B_LOADS, COLUMNS) STASH(b, own_row + i * ROWS_AT_ONCE, own_chunk, b_chunks[i], real)
}

void main() {
    // Tiles run down bands of a few rows, so that those in flight share both operands in the cache.
    uint layer = group;
    uint tile = fast_divmod(layer, args.tiles);
    uint band = tile, within = fast_divmod(band, args.band_tiles);
    uint height = min(BAND, args.tiles_down - band * BAND);
    uint top = (band * BAND + within % height) * ROWS, left = within / height * COLUMNS;
    uint part = layer, batch = fast_divmod(part, args.batches);

    UNROLLED(i, A_LOADS) a_rows[i] = a_row(batch, min(top + own_row + i * ROWS_AT_ONCE, args.rows - 1));
    UNROLLED(i, B_LOADS) b_rows[i] = b_row(batch, min(left + own_row + i * ROWS_AT_ONCE, args.columns - 1));
    clear_sums();

    uint first = part * args.part_depth, end = min(first + args.part_depth, args.depth);
    fetch(first);
    for (uint k = first; k < end; k += DEPTH) {
        stash(k);
        barrier();
        if (FETCHES_IN_VAIN) fetch(RAGGED == 1 ? k + DEPTH : min(k + DEPTH, end - DEPTH));
        else if (k + DEPTH < end) fetch(k + DEPTH);
        multiply();
        barrier();
    }
    emit_sums((layer * args.rows + top) * args.columns + left, args.rows - top, args.columns - left, args.columns);
}
