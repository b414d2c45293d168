// Flash attention without matrix cores. For each tile of TILE_N keys, the GEMM's engine leaves the scores in registers.
// They become P there, which then passes through the same shared memory, SLICE words at a time, to be multiplied by V.
//
// A word holds one key, two with HALF_WORDS, or four with INT8. The file VALUES says how P and V become such words.
// A thread owns OWN_M queries, and of each OWN_N scores and OWN_OUTPUTS outputs, the last in runs of WIDTH.

#include "../gemm/simt.glsl"
#include "problem.glsl"

const uint CHUNKS = TILE_K / CHUNK, OWN_RUNS = OWN_OUTPUTS / WIDTH;
const uint WORD_KEYS = INT8 == 1 ? 4 : HALF_WORDS + 1;
const uint OWN_PER_SLICE = SLICE / WORKERS_N * WORD_KEYS, SLICES = OWN_N / OWN_PER_SLICE;
// Partial sums that are not fp32 take registers of their own, so there the outputs are multiplied a few runs at a time.
const uint RUNS_AT_ONCE = PACKED_FP16 + INT8 == 1 && WIDTH == 4 && OWN_RUNS % 2 == 0 ? 2 : OWN_RUNS;
const uint COLUMNS_AT_ONCE = RUNS_AT_ONCE * WIDTH;

q_Chunk q_chunks[(TILE_M * CHUNKS + THREADS - 1) / THREADS];
k_Chunk k_chunks[(TILE_N * CHUNKS + THREADS - 1) / THREADS];
float scores[OWN_M][OWN_N], outputs[OWN_M][OWN_OUTPUTS], row_max[OWN_M], row_sum[OWN_M];

void prefetch_qk(uint first_key, uint k) {
    EACH_CHUNK(i, TILE_M, CHUNKS,
        q_Row source = q_row(head, min(first_query + row, args.queries - 1));
        q_chunks[i] = q_fetch(source, min(k + chunk * CHUNK, QK_SIZE - CHUNK)))
    EACH_CHUNK(i, TILE_N, CHUNKS,
        k_Row source = k_row(head, min(first_key + row, args.keys - 1));
        k_chunks[i] = k_fetch(source, min(k + chunk * CHUNK, QK_SIZE - CHUNK)))
}

bool in_head(uint k, uint chunk) { return QK_SIZE % TILE_K == 0 || k + chunk * CHUNK < QK_SIZE; }

void multiply_qk(uint first_key) {
    clear_accumulators();
    if (LEAN == 0) prefetch_qk(first_key, 0);
    [[dont_unroll]] for (uint k = 0; k < QK_SIZE; k += TILE_K) {
        if (LEAN == 1) prefetch_qk(first_key, k);
        EACH_CHUNK(i, TILE_M, CHUNKS, STORE_CHUNK(q, a, row, chunk, q_chunks[i], in_head(k, chunk)))
        EACH_CHUNK(i, TILE_N, CHUNKS, STORE_CHUNK(k, b, row, chunk, k_chunks[i], in_head(k, chunk)))
        barrier();
        if (LEAN == 0 && k + TILE_K < QK_SIZE) prefetch_qk(first_key, k + TILE_K);
        multiply_tiles();
        barrier();
    }
    UNROLLED(i, OWN_M) UNROLLED(j, OWN_N) {
        float sum = float(accumulators[i][j]);
        scores[i][j] = sum * query_scale(first_query + row_of(i)) * key_scale(first_key + column_of(j));
    }
}

// A thread's words in one row of the slice of V.
uvec4 load_run(uint row, uint run) {
    uint start = V_START + row * V_PITCH + run * WORKERS_N * WIDTH / 4;
    return WIDTH == 4 ? tiles[start + thread_n] : uvec4(tiles[start + thread_n / 4][thread_n % 4]);
}

// Adds the products of WORDS_AT_ONCE words of P and as many rows of V.
void multiply_words(inout Partial partials[OWN_M][COLUMNS_AT_ONCE], uint first_word, uint first_row, uint first_run) {
    K_LOOP for (uint first = 0; first < WORDS_AT_ONCE; first += 8) UNROLLED(step, 8) {
        uvec4 p[OWN_M / 4];
        UNROLLED(run, OWN_M / 4) p[run] = tiles[(first_word + first + step) * P_PITCH + run * WORKERS_M + thread_m];
        UNROLLED(run, RUNS_AT_ONCE) {
            uvec4 values = load_run(first_row + first + step, first_run + run);
            UNROLLED(i, OWN_M) UNROLLED(lane, WIDTH) {
                uint v = run * WIDTH + lane;
                partials[i][v] = multiply_add(p[i / 4][i % 4], values[lane], partials[i][v]);
            }
        }
    }
}

#include VALUES

void store_p(uint slice) {
    UNROLLED(j, OWN_N) if (j % WORD_KEYS == 0 && j / OWN_PER_SLICE == slice) UNROLLED(run, OWN_M / 4) {
        uvec4 p;
        UNROLLED(i, 4) p[i] = p_word(run * 4 + i, j);
        tiles[(j % OWN_PER_SLICE / WORD_KEYS * WORKERS_N + thread_n) * P_PITCH + run * WORKERS_M + thread_m] = p;
    }
}

// Replaces each of a thread's values by the sum or the maximum over the threads that share its row.
void reduce_rows(inout float values[OWN_M], bool sum) {
    UNROLLED(run, OWN_M / 4) {
        vec4 own = vec4(values[run * 4], values[run * 4 + 1], values[run * 4 + 2], values[run * 4 + 3]);
        tiles[thread_n * P_PITCH + run * WORKERS_M + thread_m] = floatBitsToUint(own);
    }
    barrier();
    UNROLLED(run, OWN_M / 4) {
        vec4 reduced = vec4(sum ? 0.0 : -INFINITY);
#if LEAN
        [[dont_unroll]]  // or the compiler keeps each of these addresses in a register, for multiply_slice()
#else
        [[unroll]]
#endif
        for (uint other = 0; other < WORKERS_N; other++) {
            vec4 theirs = uintBitsToFloat(tiles[other * P_PITCH + run * WORKERS_M + thread_m]);
            reduced = sum ? reduced + theirs : max(reduced, theirs);
        }
        UNROLLED(i, 4) values[run * 4 + i] = reduced[i];
    }
    barrier();
}

// The online softmax, which leaves P for p_word(). Each thread keeps its own share of the row sum until the end.
void softmax(uint first_key) {
    if (needs_masking(first_key)) UNROLLED(i, OWN_M) UNROLLED(j, OWN_N) {
        scores[i][j] = masked(scores[i][j], first_query + row_of(i), first_key + column_of(j));
    }
    float tile_max[OWN_M];
    UNROLLED(i, OWN_M) {
        tile_max[i] = -LARGEST_FLOAT;
        UNROLLED(j, OWN_N) tile_max[i] = max(tile_max[i], scores[i][j]);
    }
    reduce_rows(tile_max, false);
    UNROLLED(i, OWN_M) {
        float raised = max(row_max[i], tile_max[i]), correction = exp2((row_max[i] - raised) * exponent_scale);
        row_max[i] = raised;
        row_sum[i] *= correction;
        UNROLLED(v, OWN_OUTPUTS) outputs[i][v] *= correction;
        exponentiate(i, tile_max[i]);
    }
}

void main() {
    UNROLLED(i, OWN_M) {
        row_max[i] = -LARGEST_FLOAT;
        row_sum[i] = 0.0;
        UNROLLED(v, OWN_OUTPUTS) outputs[i][v] = 0.0;
    }

    for (uint first_key = 0; first_key < end_key; first_key += TILE_N) {
        multiply_qk(first_key);
        if (LEAN == 0) prefetch_values(first_key, 0);
        softmax(first_key);
        [[dont_unroll]] for (uint slice = 0; slice < SLICES; slice++) {
            if (LEAN == 1) prefetch_values(first_key, slice);
            store_values();
            store_p(slice);
            barrier();
            if (LEAN == 0 && slice + 1 < SLICES) prefetch_values(first_key, slice + 1);
            UNROLLED(pass, OWN_RUNS / RUNS_AT_ONCE) multiply_slice(pass * RUNS_AT_ONCE);
            barrier();
        }
    }

    reduce_rows(row_sum, true);
    UNROLLED(i, OWN_M) UNROLLED(run, OWN_RUNS) {
        uint row = row_of(i), column = (run * WORKERS_N + thread_n) * WIDTH;
        float values[WIDTH];
        UNROLLED(lane, WIDTH) values[lane] = normalised(outputs[i][run * WIDTH + lane], row_sum[i]);
        if (first_query + row < args.queries && column < V_SIZE) {
            epilogue(output_corner() + row * output_pitch + column, values);
        }
    }
}
