// P and V of simt.comp in int8. V comes in groups of keys, as pack_values.comp leaves it.
//
// A row of P gets a scale for each tile of keys, so that a tile far below the row max keeps its eight bits. Its codes
// run from 0 to 255 and are stored 128 too small, as not every dot4 takes unsigned bytes.

#include "../core/int8_codes.glsl"

const uint GROUPS = SLICE / WORDS_AT_ONCE, V_ROWS = GROUPS * GROUP_ROWS, V_CHUNKS = V_SIZE / 4;

v_Chunk v_chunks[(V_ROWS * V_CHUNKS + THREADS - 1) / THREADS];
uint p_words[OWN_M][OWN_N / 4];
float p_scales[OWN_M];

// The row sum is that of the codes, so that the weights still add up to one.
void exponentiate(uint i, float tile_max) {
    float sum = 0.0;
    UNROLLED(word, OWN_N / 4) {
        vec4 p;
        UNROLLED(e, 4) p[e] = exp2((scores[i][4 * word + e] - tile_max) * exponent_scale);
        precise vec4 rounded = fma(p, vec4(255.0), vec4(ROUNDER - 128.0)), codes = rounded - (ROUNDER - 128.0);
        p_words[i][word] = low_bytes(rounded);
        sum += codes.x + codes.y + codes.z + codes.w;
    }
    p_scales[i] = exp2((tile_max - row_max[i]) * exponent_scale);
    row_sum[i] = fma(sum, p_scales[i], row_sum[i]);
}

uint p_word(uint i, uint j) { return p_words[i][j / 4]; }

// A slice's rows are adjacent, and V is padded to whole tiles.
void prefetch_values(uint first_key, uint slice) {
    v_Row first = v_row(head, (first_key / GROUP_KEYS + slice * GROUPS) * GROUP_ROWS);
    EACH_CHUNK(i, V_ROWS, V_CHUNKS, v_chunks[i] = v_fetch(first, (i * THREADS + thread) * CHUNK))
}

void store_values() {
    EACH_CHUNK(i, V_ROWS, V_CHUNKS,
        tiles[V_START + (V_PITCH == V_CHUNKS ? i * THREADS + thread : row * V_PITCH + chunk)] = v_bytes(v_chunks[i]))
}

void multiply_slice(uint first_run) {
    UNROLLED(number, GROUPS) {
        Partial partials[OWN_M][COLUMNS_AT_ONCE];
        UNROLLED(run, RUNS_AT_ONCE) {
            uvec4 offsets = load_run((number + 1) * GROUP_ROWS - 2, first_run + run);
            UNROLLED(i, OWN_M) UNROLLED(lane, WIDTH) partials[i][run * WIDTH + lane] = int(offsets[lane]);
        }
        multiply_words(partials, number * WORDS_AT_ONCE, number * GROUP_ROWS, first_run);
        UNROLLED(run, RUNS_AT_ONCE) {
            vec4 scales = uintBitsToFloat(load_run((number + 1) * GROUP_ROWS - 1, first_run + run));
            UNROLLED(i, OWN_M) UNROLLED(lane, WIDTH) {
                uint v = (first_run + run) * WIDTH + lane;
                outputs[i][v] = fma(float(partials[i][run * WIDTH + lane]) * p_scales[i], scales[lane], outputs[i][v]);
            }
        }
    }
}
