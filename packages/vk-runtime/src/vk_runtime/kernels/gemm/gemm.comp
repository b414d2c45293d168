// C[batch][m][n] = the sum over k of A[batch][m][k] * B[batch][n][k].
//
// A workgroup computes one TILE_M x TILE_N tile of C, TILE_K at a time, through shared memory. The next chunks of A and
// B are prefetched into registers while the engine multiplies these, unless the kernel is LEAN. Rows past an edge repeat
// the last row, and their results are dropped. With split-K, each split is written as a further batch.

#include ENGINE
#include "operands.glsl"

const uint CHUNKS = TILE_K / CHUNK, ROWS_PER_LOAD = THREADS / CHUNKS;
const uint A_LOADS = (TILE_M + ROWS_PER_LOAD - 1) / ROWS_PER_LOAD;
const uint B_LOADS = (TILE_N + ROWS_PER_LOAD - 1) / ROWS_PER_LOAD;

// A thread loads the same chunk of every ROWS_PER_LOAD-th row.
uint own_chunk = thread % CHUNKS;
uint own_row = swizzled_row(thread / CHUNKS);
a_Row a_rows[A_LOADS];
b_Row b_rows[B_LOADS];
a_Chunk a_chunks[A_LOADS];
b_Chunk b_chunks[B_LOADS];

#define EACH_LOAD(i, loads, size) \
    UNROLLED(i, loads) if ((i + 1) * ROWS_PER_LOAD <= size || own_row + i * ROWS_PER_LOAD < size)

void prefetch(uint k) {
    k += own_chunk * CHUNK;
    if (RAGGED_K == 1) k = min(k, (args.k - 1) / CHUNK * CHUNK);
    EACH_LOAD(i, A_LOADS, TILE_M) a_chunks[i] = a_fetch(a_rows[i], k);
    EACH_LOAD(i, B_LOADS, TILE_N) b_chunks[i] = b_fetch(b_rows[i], k);
}

void store_tiles(uint k) {
    bool in_range = RAGGED_K == 0 || k + own_chunk * CHUNK < args.k;
    EACH_LOAD(i, A_LOADS, TILE_M) STORE_CHUNK(a, a, own_row + i * ROWS_PER_LOAD, own_chunk, a_chunks[i], in_range)
    EACH_LOAD(i, B_LOADS, TILE_N) STORE_CHUNK(b, b, own_row + i * ROWS_PER_LOAD, own_chunk, b_chunks[i], in_range)
}

void main() {
    // Workgroups are swizzled: SWIZZLE tiles along M come before the next along N, so that those in flight find both
    // operands in the cache.
    uint out_batch = group;
    uint tile = fast_divmod(out_batch, args.tiles);
    uint stripe = tile, within = fast_divmod(stripe, args.swizzle_tiles);
    uint height = min(SWIZZLE, args.tiles_m - stripe * SWIZZLE);
    uint first_m = (stripe * SWIZZLE + within % height) * TILE_M, first_n = within / height * TILE_N;
    uint split = out_batch, batch = fast_divmod(split, args.batches);

    UNROLLED(i, A_LOADS) a_rows[i] = a_row(batch, min(first_m + own_row + i * ROWS_PER_LOAD, args.m - 1));
    UNROLLED(i, B_LOADS) b_rows[i] = b_row(batch, min(first_n + own_row + i * ROWS_PER_LOAD, args.n - 1));
    clear_accumulators();

    uint first_k = split * args.split_k, end_k = min(first_k + args.split_k, args.k);
    if (LEAN == 0) prefetch(first_k);
    for (uint k = first_k; k < end_k; k += TILE_K) {
        if (LEAN == 1) prefetch(k);
        store_tiles(k);
        barrier();
        if (ALWAYS_PREFETCHES) prefetch(RAGGED_K == 1 ? k + TILE_K : min(k + TILE_K, end_k - TILE_K));
        else if (LEAN == 0 && k + TILE_K < end_k) prefetch(k + TILE_K);
        multiply_tiles();
        barrier();
    }
    store_accumulators((out_batch * args.m + first_m) * args.n + first_n, args.m - first_m, args.n - first_n, args.n);
}
