// What both flash attention kernels share: the loaders q_*, k_* and v_*, a workgroup's queries, and the mask.

#include "../gemm/halves.glsl"
#include Q_LOADER as q
#include K_LOADER as k
#include V_LOADER as v

// Shares out a tile of `rows` by `chunks` among the threads. `action` sees `row` and `chunk`.
#define EACH_CHUNK(i, rows, chunks, action) UNROLLED(i, (rows * chunks + THREADS - 1) / THREADS) { \
    uint row = (i * THREADS + thread) / chunks, chunk = (i * THREADS + thread) % chunks; \
    if ((i + 1) * THREADS <= rows * chunks || row < rows) { action; } \
}

#if !INT8_VALUES
// The same chunk of two rows of V, as a word for each column.
uint[8] interleaved(v_Chunk first, v_Chunk second) {
    uvec4 low = v_halves(first), high = v_halves(second);
    uint words[8];
    UNROLLED(e, 4) {
        words[2 * e] = low[e] & 0xffff | high[e] << 16;
        words[2 * e + 1] = low[e] >> 16 | high[e] & 0xffff0000u;
    }
    return words;
}
#endif

// A workgroup takes TILE_M queries of one head. Neighbours take the same head, and so find its keys in the cache.
uint head = quotient(group, args.query_tiles);
uint first_query = (group - head * args.query_tiles.value) * TILE_M;
uint end_key = CAUSAL == 1 ? min(args.keys, first_query + TILE_M) : args.keys;

#if DESCALES
uint first_q_scale = locate(args.q_scale_heads, head), first_k_scale = locate(args.k_scale_heads, head);
#endif
#if DESCALES && !INT8
float score_scale = args.scale * (read_q_scales_at(first_q_scale) * read_k_scales_at(first_k_scale));
#else
float score_scale = args.scale;
#endif

#if INT8
// Q and K were quantised with a scale for every ROWS_PER_SCALE rows.
float query_scale(uint row) { return read_q_scales_at(first_q_scale + min(row, args.queries - 1) / ROWS_PER_SCALE); }
float key_scale(uint row) { return read_k_scales_at(first_k_scale + min(row, args.keys - 1) / ROWS_PER_SCALE); }
#else
float query_scale(uint query) { return 1.0; }
float key_scale(uint key) { return 1.0; }
#endif

// Scores are left unscaled unless a mask is added to them. A difference of two, times this, is an argument for exp2().
float exponent_scale = MASK == 0 ? score_scale * LOG2_E : LOG2_E;

// Whether a tile of keys has any score that masked() would change.
bool needs_masking(uint first_key) {
    return MASK != 0 || first_key + TILE_N > args.keys || (CAUSAL == 1 && first_key + TILE_N > first_query + 1);
}

float masked(float score, uint query, uint key) {
#if MASK
    uint offset = locate(args.mask_heads, head) + min(query, args.queries - 1) * args.mask_strides[0]
        + min(key, args.keys - 1) * args.mask_strides[1];
#if MASK == 1
    score = read_mask_at(offset) ? score * score_scale : -INFINITY;
#else
    score = fma(score, score_scale, read_mask_at(offset));
#endif
#endif
    return key >= args.keys || (CAUSAL == 1 && key > query) ? -INFINITY : score;
}

// The output is [batch, query, head, V_SIZE].
uint output_pitch = args.heads.value * V_SIZE;
uint output_corner() {
    uint batch = head, own_head = fast_divmod(batch, args.heads);
    return (batch * args.queries + first_query) * output_pitch + own_head * V_SIZE;
}

// A query that may see no key gives zeros.
float normalised(float sum, float row_sum) { return row_sum == 0.0 ? 0.0 : sum / row_sum; }
