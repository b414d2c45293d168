// What both attention kernels share: the loaders q_*, k_* and v_*, a workgroup's place, and the mask.

#include "../gemm/halves.glsl"
#include Q_LOADER as q
#include K_LOADER as k
#include V_LOADER as v

// Shares out a tile of `rows` by `chunks` among the threads.
#define EACH_CHUNK(i, rows, chunks, action) UNROLLED(i, (rows * chunks + THREADS - 1) / THREADS) { \
    uint row = (i * THREADS + thread) / chunks, chunk = (i * THREADS + thread) % chunks; \
    if ((i + 1) * THREADS <= rows * chunks || row < rows) { action; } \
}

// The same chunk of two keys' values, as a word for each value.
uint[8] interleaved(v_Chunk first, v_Chunk second) {
    uvec4 low = v_halves(first), high = v_halves(second);
    uint words[8];
    UNROLLED(e, 4) {
        words[2 * e] = low[e] & 0xffff | high[e] << 16;
        words[2 * e + 1] = low[e] >> 16 | high[e] & 0xffff0000u;
    }
    return words;
}

// A workgroup takes ROWS queries of one head. Neighbours take the same head, and so find its keys in the cache.
uint head = quotient(group, args.blocks);
uint top = (group - head * args.blocks.value) * ROWS;
uint key_end = CAUSAL == 1 ? min(args.keys, top + ROWS) : args.keys;

#if RESCALED
float score_scale = args.scale * read_score_units(head);
#else
float score_scale = args.scale;
#endif

// Scores stay as the product gave them unless a mask is added. This takes their differences to powers of two.
float exponent_scale = MASK == 0 ? score_scale * LOG2_E : LOG2_E;

// Whether a block of keys has any score that masked() would change.
bool needs_masking(uint first_key, uint count) {
    return MASK != 0 || first_key + count > args.keys || (CAUSAL == 1 && first_key + count > top + 1);
}

float masked(float score, uint row, uint key) {
#if MASK
    uint offset = locate(args.mask_heads, head) + min(row, args.queries - 1) * args.mask_strides[0]
        + min(key, args.keys - 1) * args.mask_strides[1];
#if MASK == 1
    score = read_mask_at(offset) ? score * score_scale : -INFINITY;
#else
    score = fma(score, score_scale, read_mask_at(offset));
#endif
#endif
    return key >= args.keys || (CAUSAL == 1 && key > row) ? -INFINITY : score;
}

// The output is [batch, query, head, value].
uint pitch = args.heads.value * VALUES;
uint output_corner() {
    uint batch = head, own_head = fast_divmod(batch, args.heads);
    return (batch * args.queries + top) * pitch + own_head * VALUES;
}

// A query that may see no key gives zeros.
float normalised(float sum, float weight) { return weight == 0.0 ? 0.0 : sum / weight; }
