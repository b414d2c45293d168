// Flash attention in plain fp32. For each block of COLUMNS keys, the portable product gives the scores in registers.
// They become weights there, then pass through the same shared memory, SLICE keys at a time, to meet the values.
//
// With PAIRS, a row of a slice holds two keys, and weights are rounded to fp16 as they are on matrix units.
// A thread owns OWN_ROWS queries, and of each OWN_COLUMNS scores and OWN_VALUES outputs, the last in runs of WIDTH.

#include "../gemm/portable.glsl"
#include "problem.glsl"

const uint CHUNKS = DEPTH / 8, V_CHUNKS = VALUES / 8;
const uint OWN_RUNS = (VALUES + ACROSS * WIDTH - 1) / (ACROSS * WIDTH), OWN_VALUES = OWN_RUNS * WIDTH;
const uint PACKED = PAIRS + 1, PER_SLICE = SLICE / ACROSS * PACKED, SLICES = OWN_COLUMNS / PER_SLICE;
const uint W_PITCH = ROWS / 4 + 1, V_START = SLICE * W_PITCH, V_PITCH = (OWN_VALUES * ACROSS + 3) / 4;
const float LIFT = PAIRS * 14;  // keeps small weights out of fp16's subnormal range

q_Chunk q_chunks[(ROWS * CHUNKS + THREADS - 1) / THREADS];
k_Chunk k_chunks[(COLUMNS * CHUNKS + THREADS - 1) / THREADS];
v_Chunk v_chunks[(SLICE * V_CHUNKS + THREADS - 1) / THREADS][PACKED];
float outputs[OWN_ROWS][OWN_VALUES], peaks[OWN_ROWS], totals[OWN_ROWS];

void fetch_operands(uint first, uint k) {
    EACH_CHUNK(i, ROWS, CHUNKS,
        q_chunks[i] = q_fetch(q_row(head, min(top + row, args.queries - 1)), min(k + chunk * 8, HEAD - 8)))
    EACH_CHUNK(i, COLUMNS, CHUNKS,
        k_chunks[i] = k_fetch(k_row(head, min(first + row, args.keys - 1)), min(k + chunk * 8, HEAD - 8)))
}

void stash_operands(uint k) {
    EACH_CHUNK(i, ROWS, CHUNKS, STASH_AS(q, a, row, chunk, q_chunks[i], (HEAD % DEPTH == 0 || k + chunk * 8 < HEAD)))
    EACH_CHUNK(i, COLUMNS, CHUNKS, STASH_AS(k, b, row, chunk, k_chunks[i], (HEAD % DEPTH == 0 || k + chunk * 8 < HEAD)))
}

// A slice holds the same PER_SLICE scores of every thread, so its keys are not consecutive.
void fetch_values(uint first, uint slice) {
    EACH_CHUNK(i, SLICE, V_CHUNKS,
        uint j = slice * PER_SLICE + row / ACROSS * PACKED;
        uint key = first + (j / 4 * ACROSS + row % ACROSS) * 4 + j % 4;
        UNROLLED(n, PACKED) v_chunks[i][n] = v_fetch(v_row(head, min(key + n, args.keys - 1)), chunk * 8))
}

uint[8] value_words(v_Chunk chunks[PACKED]) {
#if PAIRS
    return interleaved(chunks[0], chunks[1]);
#else
    float values[8];
    uint words[8];
    v_decode(chunks[0], values);
    UNROLLED(e, 8) words[e] = floatBitsToUint(values[e]);
    return words;
#endif
}

void stash_slice(uint slice) {
    EACH_CHUNK(i, SLICE, V_CHUNKS,
        uint words[8] = value_words(v_chunks[i]);
        UNROLLED(quad, 2) tiles[V_START + row * V_PITCH + chunk * 2 + quad] =
            uvec4(words[quad * 4], words[quad * 4 + 1], words[quad * 4 + 2], words[quad * 4 + 3]))
    UNROLLED(j, OWN_COLUMNS) if (j % PACKED == 0 && j / PER_SLICE == slice) UNROLLED(run, OWN_ROWS / 4) {
        uvec4 weights;
        UNROLLED(i, 4) {
            vec2 pair = vec2(sums[run * 4 + i][j], sums[run * 4 + i][j | PAIRS]);
            weights[i] = PAIRS == 1 ? pack_f16(pair) : floatBitsToUint(pair.x);
        }
        tiles[(j % PER_SLICE / PACKED * ACROSS + across) * W_PITCH + run * DOWN + down] = weights;
    }
}

void add_slice() {
    CHUNK_LOOP for (uint eight = 0; eight < SLICE; eight += 8) UNROLLED(step, 8) {
        uint key = eight + step;
        uvec4 weights[OWN_ROWS / 4];
        UNROLLED(run, OWN_ROWS / 4) weights[run] = tiles[key * W_PITCH + run * DOWN + down];
        UNROLLED(run, OWN_RUNS) {
            uint start = V_START + key * V_PITCH + run * ACROSS * WIDTH / 4;
            uvec4 values = WIDTH == 4 ? tiles[start + across] : uvec4(tiles[start + across / 4][across % 4]);
            UNROLLED(i, OWN_ROWS) UNROLLED(lane, WIDTH) {
                uint v = run * WIDTH + lane;
                outputs[i][v] = multiply_add(weights[i / 4][i % 4], values[lane], outputs[i][v]);
            }
        }
    }
}

// Replaces each of a thread's values by the sum or the maximum over the threads that share its row.
void join_across(inout float values[OWN_ROWS], bool sum) {
    UNROLLED(run, OWN_ROWS / 4) {
        vec4 own = vec4(values[run * 4], values[run * 4 + 1], values[run * 4 + 2], values[run * 4 + 3]);
        tiles[across * W_PITCH + run * DOWN + down] = floatBitsToUint(own);
    }
    barrier();
    UNROLLED(run, OWN_ROWS / 4) {
        vec4 joined = vec4(sum ? 0.0 : -INFINITY);
        UNROLLED(other, ACROSS) {
            vec4 theirs = uintBitsToFloat(tiles[other * W_PITCH + run * DOWN + down]);
            joined = sum ? joined + theirs : max(joined, theirs);
        }
        UNROLLED(i, 4) values[run * 4 + i] = joined[i];
    }
    barrier();
}

void weigh(uint first) {
    if (needs_masking(first, COLUMNS)) {
        UNROLLED(i, OWN_ROWS) UNROLLED(j, OWN_COLUMNS) {
            sums[i][j] = masked(sums[i][j], top + row_of(i), first + column_of(j));
        }
    }
    float highest[OWN_ROWS] = peaks;
    UNROLLED(i, OWN_ROWS) UNROLLED(j, OWN_COLUMNS) highest[i] = max(highest[i], sums[i][j]);
    join_across(highest, false);
    UNROLLED(i, OWN_ROWS) {
        float fade = exp2((peaks[i] - highest[i]) * exponent_scale);
        peaks[i] = highest[i];
        totals[i] *= fade;
        UNROLLED(v, OWN_VALUES) outputs[i][v] *= fade;
        UNROLLED(j, OWN_COLUMNS) {
            sums[i][j] = exp2(fma(sums[i][j] - peaks[i], exponent_scale, LIFT));
            totals[i] += sums[i][j];
        }
    }
}

void main() {
    UNROLLED(i, OWN_ROWS) {
        peaks[i] = -LARGEST_FLOAT;
        totals[i] = 0.0;
        UNROLLED(v, OWN_VALUES) outputs[i][v] = 0.0;
    }

    for (uint first = 0; first < key_end; first += COLUMNS) {
        clear_sums();
        fetch_operands(first, 0);
        [[dont_unroll]] for (uint k = 0; k < HEAD; k += DEPTH) {
            stash_operands(k);
            barrier();
            if (k + DEPTH < HEAD) fetch_operands(first, k + DEPTH);
            multiply();
            barrier();
        }
        fetch_values(first, 0);
        weigh(first);
        [[dont_unroll]] for (uint slice = 0; slice < SLICES; slice++) {
            stash_slice(slice);
            barrier();
            if (slice + 1 < SLICES) fetch_values(first, slice + 1);
            add_slice();
            barrier();
        }
    }

    join_across(totals, true);
    UNROLLED(i, OWN_ROWS) UNROLLED(run, OWN_RUNS) {
        uint column = (run * ACROSS + across) * WIDTH;
        float values[WIDTH];
        UNROLLED(lane, WIDTH) values[lane] = normalised(outputs[i][run * WIDTH + lane], totals[i]);
        uint row = row_of(i);
        if (top + row < args.queries && column < VALUES) epilogue(output_corner() + row * pitch + column, values);
    }
}
