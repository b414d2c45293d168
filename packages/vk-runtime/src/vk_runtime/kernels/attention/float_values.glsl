// P and V of simt.comp in fp32, or with HALF_WORDS in fp16, to which P is rounded as it is on matrix cores.

const uint V_CHUNKS = V_SIZE / 8;
// P is scaled by 2 to this, which keeps its small elements out of fp16's subnormal range, and fp16 sums finite.
const float P_EXPONENT = PACKED_FP16 == 1 ? 5 : HALF_WORDS * 14;

v_Chunk v_chunks[(SLICE * V_CHUNKS + THREADS - 1) / THREADS][WORD_KEYS];

void exponentiate(uint i, float tile_max) {
    UNROLLED(j, OWN_N) {
        scores[i][j] = exp2(fma(scores[i][j] - row_max[i], exponent_scale, P_EXPONENT));
        row_sum[i] += scores[i][j];
    }
}

uint p_word(uint i, uint j) {
    return HALF_WORDS == 1 ? pack_f16(vec2(scores[i][j], scores[i][j | HALF_WORDS])) : floatBitsToUint(scores[i][j]);
}

// A slice holds the same OWN_PER_SLICE scores of every thread, so its keys are not consecutive.
void prefetch_values(uint first_key, uint slice) {
    EACH_CHUNK(i, SLICE, V_CHUNKS,
        uint j = slice * OWN_PER_SLICE + row / WORKERS_N * WORD_KEYS;
        uint key = first_key + (j / 4 * WORKERS_N + row % WORKERS_N) * 4 + j % 4;
        UNROLLED(n, WORD_KEYS) v_chunks[i][n] = v_fetch(v_row(head, min(key + n, args.keys - 1)), chunk * 8))
}

uint[8] value_words(v_Chunk chunks[WORD_KEYS]) {
#if HALF_WORDS
    return interleaved(chunks[0], chunks[1]);
#else
    float values[8];
    uint words[8];
    v_decode(chunks[0], values);
    UNROLLED(e, 8) words[e] = floatBitsToUint(values[e]);
    return words;
#endif
}

void store_values() {
    EACH_CHUNK(i, SLICE, V_CHUNKS,
        uint words[8] = value_words(v_chunks[i]);
        UNROLLED(quad, 2) tiles[V_START + row * V_PITCH + chunk * 2 + quad] =
            uvec4(words[quad * 4], words[quad * 4 + 1], words[quad * 4 + 2], words[quad * 4 + 3]))
}

void multiply_slice(uint first_run) {
    Partial partials[OWN_M][COLUMNS_AT_ONCE];
    UNROLLED(i, OWN_M) UNROLLED(v, COLUMNS_AT_ONCE) partials[i][v] = begin_partial(outputs[i][first_run * WIDTH + v]);
    multiply_words(partials, 0, 0, first_run);
    UNROLLED(i, OWN_M) UNROLLED(v, COLUMNS_AT_ONCE) {
        outputs[i][first_run * WIDTH + v] = flush_partial(partials[i][v], outputs[i][first_run * WIDTH + v]);
    }
}
