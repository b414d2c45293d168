// Flash attention on matrix cores. Each subgroup owns OWN_M fragments of queries, and the workgroup walks
// the keys and values through shared memory, TILE_N at a time. Where a whole head's outputs would not fit in registers,
// V_PARTS subgroups compute the same scores, and each multiplies them by its own columns of V.
//
// A thread's elements lie in ROW_SLOTS rows, and SLOT_OF says which lie in the same. Vulkan does not say which other
// threads share a row, so the usual path does nothing across threads: the row max is updated lazily, through shared
// memory, and only when some element of P would pass 2^HEADROOM. INT8 is for Q and K alone.

#extension GL_KHR_shader_subgroup_vote : require
#include "../gemm/coopmat.glsl"
#include "problem.glsl"

#define FragmentP coopmat<Half, gl_ScopeSubgroup, MMA_M, MMA_N, gl_MatrixUseA>
#define FragmentV coopmat<Half, gl_ScopeSubgroup, MMA_N, MMA_N, gl_MatrixUseB>

const uint SLOT_OF[] = uint[](SLOT_OF_ELEMENTS), FIRST_IN_SLOT[] = uint[](FIRST_IN_SLOTS);
const uint ROW_SLOTS = FIRST_IN_SLOT.length();
const float HEADROOM = 8.0;
const uint SUBGROUPS = THREADS / SUBGROUP_SIZE, SUBGROUPS_M = SUBGROUPS / V_PARTS, OWN_M = TILE_M / SUBGROUPS_M / MMA_M;
const uint KEY_FRAGMENTS = TILE_N / MMA_N, QK_STEPS = K_CHUNKS * CHUNK / MMA_K;
const uint V_FRAGMENTS = V_CHUNKS * 8 / MMA_N / V_PARTS;

shared float coordinates[COORDINATES];
#if !P_IN_REGISTERS
shared Half staged_p[SUBGROUPS][STAGED_P_HALVES];
#endif

uint scratch = SCRATCH_START + gl_SubgroupID * STRIP_QUADS;
k_Chunk k_chunks[(TILE_N * K_CHUNKS + THREADS - 1) / THREADS];
FragmentA queries[OWN_M][QK_STEPS];
float query_scales[OWN_M];
FloatAccumulator scores[OWN_M][KEY_FRAGMENTS], outputs[OWN_M][V_FRAGMENTS];
float descale[OWN_M][KEY_FRAGMENTS];  // what scores from int8 must still be multiplied by
float row_max[OWN_M][ROW_SLOTS], row_sum[OWN_M][ROW_SLOTS];

#define EACH_ELEMENT(e) UNROLLED(e, SLOT_OF.length())

// Each element holds its own row * MMA_N + column.
FloatAccumulator load_coordinates() {
    FloatAccumulator found;
    coopMatLoad(found, coordinates, 0, MMA_N, ROW_MAJOR);
    return found;
}

uint first_row(uint i) { return (i * SUBGROUPS_M + gl_SubgroupID / V_PARTS) * MMA_M; }
uint first_column(uint v) { return (gl_SubgroupID % V_PARTS * V_FRAGMENTS + v) * MMA_N; }

// Each subgroup's i-th fragment passes through shared memory at this quad, or stays there.
uint queries_start(uint i) { return first_row(SHARED_QUERIES * i) * K_PITCH; }

void load_queries() {
    const uint AT_ONCE = SUBGROUPS_M * MMA_M;
    UNROLLED(i, OWN_M) {
        query_scales[i] = query_scale(first_query + first_row(i));
        EACH_CHUNK(load, AT_ONCE, K_CHUNKS,
            q_Row source = q_row(head, min(first_query + i * AT_ONCE + row, args.queries - 1));
            uvec4 words = OPERAND_WORDS(q, q_fetch(source, min(chunk * CHUNK, QK_SIZE - CHUNK)));
            uint line = SHARED_QUERIES * i * AT_ONCE + row;
            store_quad(0, K_PITCH, line, chunk, chunk * CHUNK < QK_SIZE ? words : uvec4(0)))
        if (SHARED_QUERIES == 1) continue;
        barrier();
        UNROLLED(k, QK_STEPS) load_a(queries[i][k], queries_start(i), K_PITCH, k);
        barrier();
    }
}

// Keys past the end repeat the last, and are masked.
void prefetch_keys(uint first_key) {
    EACH_CHUNK(i, TILE_N, K_CHUNKS,
        k_chunks[i] = k_fetch(k_row(head, min(first_key + row, args.keys - 1)), min(chunk * CHUNK, QK_SIZE - CHUNK)))
}

void store_keys() {
    EACH_CHUNK(i, TILE_N, K_CHUNKS,
        bool in_range = QK_SIZE == K_CHUNKS * CHUNK || chunk * CHUNK < QK_SIZE;
        store_quad(K_START, K_PITCH, row, chunk, in_range ? OPERAND_WORDS(k, k_chunks[i]) : uvec4(0)))
}

v_Chunk fetch_value(uint key, uint chunk) {
    return v_fetch(v_row(head, min(key, args.keys - 1)), min(chunk * 8, V_SIZE - 8));
}

#if TRANSPOSING_LOADS
v_Chunk v_chunks[(TILE_N * V_CHUNKS + THREADS - 1) / THREADS];

void prefetch_values(uint first_key) {
    EACH_CHUNK(i, TILE_N, V_CHUNKS, v_chunks[i] = fetch_value(first_key + row, chunk))
}
void store_values() { EACH_CHUNK(i, TILE_N, V_CHUNKS, tiles[V_START + row * V_PITCH + chunk] = v_halves(v_chunks[i])) }
void load_values(out FragmentV values, uint j, uint v) {
    coopMatLoad(values, tiles, V_START + j * MMA_N * V_PITCH + first_column(v) / 8, V_PITCH, ROW_MAJOR);
}
#else
// A row-major B would be loaded an element at a time, so values are transposed as they are stored.
// Here `row` counts a key's chunks, and `chunk` pairs of keys.
const uint KEY_PAIRS = TILE_N / 2;
v_Chunk v_chunks[(KEY_PAIRS * V_CHUNKS + THREADS - 1) / THREADS][2];

void prefetch_values(uint first_key) {
    EACH_CHUNK(i, V_CHUNKS, KEY_PAIRS, UNROLLED(n, 2) v_chunks[i][n] = fetch_value(first_key + 2 * chunk + n, row))
}
void store_values() {
    EACH_CHUNK(i, V_CHUNKS, KEY_PAIRS,
        uint words[8] = interleaved(v_chunks[i][0], v_chunks[i][1]);
        uint word = swizzled_word(row * 8, chunk % 4);
        UNROLLED(e, 8) tiles[V_START + (row * 8 + e) * V_PITCH + chunk / 4][word] = words[e])
}
void load_values(out FragmentV values, uint j, uint v) {
    uint first = V_START + first_column(v) * V_PITCH;
#if LOADS_BY_LANE
    LOAD_BY_LANE(values, half_of, 2, first, V_PITCH, j)
#else
    coopMatLoad(values, tiles, first + j * MMA_N / 8, V_PITCH, COLUMN_MAJOR);
#endif
}
#endif

void multiply_qk(uint first_key) {
    UNROLLED(i, OWN_M) UNROLLED(j, KEY_FRAGMENTS) descale[i][j] = query_scales[i] * key_scale(first_key + j * MMA_N);
    Accumulator sums[OWN_M][KEY_FRAGMENTS];
    UNROLLED(i, OWN_M) UNROLLED(j, KEY_FRAGMENTS) sums[i][j] = Accumulator(Sum(0));
    UNROLLED(k, QK_STEPS) {
        if (SHARED_QUERIES == 1) UNROLLED(i, OWN_M) load_a(queries[i][k], queries_start(i), K_PITCH, k);
        UNROLLED(j, KEY_FRAGMENTS) {
            FragmentB keys;
            load_b(keys, K_START + j * MMA_N * K_PITCH, K_PITCH, k);
            UNROLLED(i, OWN_M) sums[i][j] = coopMatMulAdd(queries[i][k], keys, sums[i][j]);
        }
    }
    UNROLLED(i, OWN_M) UNROLLED(j, KEY_FRAGMENTS) scores[i][j] = FloatAccumulator(sums[i][j]);
}

void apply_mask(uint first_key) {
    FloatAccumulator place = load_coordinates();
    EACH_ELEMENT(e) {
        uint query = first_query + uint(place[e]) / MMA_N, key = first_key + uint(place[e]) % MMA_N;
        UNROLLED(i, OWN_M) UNROLLED(j, KEY_FRAGMENTS) {
            scores[i][j][e] = masked(scores[i][j][e] * descale[i][j], query + first_row(i), key + j * MMA_N);
        }
    }
    UNROLLED(i, OWN_M) UNROLLED(j, KEY_FRAGMENTS) descale[i][j] = 1.0;
}

// Replaces each of a thread's values by the sum or the maximum over the threads that share its row. A row's result
// passes through the spare quad that ends it in the scratch.
void reduce_rows(inout float values[ROW_SLOTS], bool sum) {
    FloatAccumulator spread;
    EACH_ELEMENT(e) spread[e] = sum && e != FIRST_IN_SLOT[SLOT_OF[e]] ? 0.0 : values[SLOT_OF[e]];
    subgroupBarrier();
    coopMatStore(spread, tiles, scratch, STRIP_PITCH, ROW_MAJOR);
    subgroupBarrier();
    if (gl_SubgroupInvocationID < MMA_M) {
        uint row = scratch + gl_SubgroupInvocationID * STRIP_PITCH;
        float reduced = sum ? 0.0 : -INFINITY;
        UNROLLED(quad, MMA_N / 4) {
            vec4 four = uintBitsToFloat(tiles[row + quad]);
            UNROLLED(e, 4) reduced = sum ? reduced + four[e] : max(reduced, four[e]);
        }
        tiles[row + MMA_N / 4].x = floatBitsToUint(reduced);
    }
    subgroupBarrier();
    FloatAccumulator place = load_coordinates();
    EACH_ELEMENT(e) if (e == FIRST_IN_SLOT[SLOT_OF[e]]) {
        values[SLOT_OF[e]] = uintBitsToFloat(tiles[scratch + uint(place[e]) / MMA_N * STRIP_PITCH + MMA_N / 4].x);
    }
}

void update_row_max() {
    float raised[OWN_M][ROW_SLOTS] = row_max, excess = 0.0;
    UNROLLED(i, OWN_M) {
        UNROLLED(j, KEY_FRAGMENTS) UNROLLED(slot, ROW_SLOTS) {
            float most = scores[i][j][FIRST_IN_SLOT[slot]];
            EACH_ELEMENT(e) if (SLOT_OF[e] == slot && e != FIRST_IN_SLOT[slot]) most = max(most, scores[i][j][e]);
            raised[i][slot] = max(raised[i][slot], most * descale[i][j]);
        }
        UNROLLED(slot, ROW_SLOTS) excess = max(excess, raised[i][slot] - row_max[i][slot]);
    }
    if (!subgroupAny(excess * exponent_scale > HEADROOM)) return;
    UNROLLED(i, OWN_M) {
        reduce_rows(raised[i], false);
        float correction[ROW_SLOTS];
        UNROLLED(slot, ROW_SLOTS) {
            correction[slot] = exp2((row_max[i][slot] - raised[i][slot]) * exponent_scale);
            row_sum[i][slot] *= correction[slot];
        }
        row_max[i] = raised[i];
        UNROLLED(v, V_FRAGMENTS) EACH_ELEMENT(e) outputs[i][v][e] *= correction[SLOT_OF[e]];
    }
}

// Each thread keeps its own share of the row sum until the end.
Half p_element(uint i, uint j, uint e) {
    float score = scores[i][j][e], most = row_max[i][SLOT_OF[e]];
    // The shorter form loses digits where scores are large, though far fewer than int8 has lost there.
    float p = exp2(INT8 == 1 && MASK == 0
        ? fma(score, descale[i][j] * exponent_scale, -most * exponent_scale)
        : (score * descale[i][j] - most) * exponent_scale);
#if BF16_MATRIX && !ROUNDS_TO_BF16
    p = uintBitsToFloat(floatBitsToUint(p) & 0xffff0000u);  // the conversion may truncate, so the sum must too
#endif
    row_sum[i][SLOT_OF[e]] += p;
    return Half(p);
}

FragmentP p_fragment(uint i, uint j) {
    FragmentP p;
#if P_IN_REGISTERS
    EACH_ELEMENT(e) p[e] = p_element(i, j, e);
#else
    FloatAccumulator place = load_coordinates();
    subgroupBarrier();
    EACH_ELEMENT(e) {
        staged_p[gl_SubgroupID][uint(place[e]) / MMA_N * P_PITCH + uint(place[e]) % MMA_N] = p_element(i, j, e);
    }
    subgroupBarrier();
    coopMatLoad(p, staged_p[gl_SubgroupID], 0, P_PITCH, ROW_MAJOR);
#endif
    return p;
}

#if COPIES_CARRIED_MATRICES
// Each product starts from zero and is then added, so that no matrix instruction reads what the loop carries.
void multiply_pv() {
    UNROLLED(i, OWN_M) {
        FragmentP p[KEY_FRAGMENTS];
        UNROLLED(j, KEY_FRAGMENTS) p[j] = p_fragment(i, j);
        UNROLLED(v, V_FRAGMENTS) {
            FloatAccumulator product = FloatAccumulator(0.0);
            UNROLLED(j, KEY_FRAGMENTS) {
                FragmentV values;
                load_values(values, j, v);
                product = coopMatMulAdd(p[j], values, product);
            }
            outputs[i][v] += product;
        }
    }
}
#else
void multiply_pv() {
    UNROLLED(j, KEY_FRAGMENTS) {
        FragmentP p[OWN_M];
        UNROLLED(i, OWN_M) p[i] = p_fragment(i, j);
        UNROLLED(v, V_FRAGMENTS) {
            FragmentV values;
            load_values(values, j, v);
            UNROLLED(i, OWN_M) outputs[i][v] = coopMatMulAdd(p[i], values, outputs[i][v]);
        }
    }
}
#endif

void score_tile(uint first_key, bool may_mask) {
    multiply_qk(first_key);
    if (may_mask && needs_masking(first_key)) apply_mask(first_key);
    update_row_max();
}

#if PREFETCHES_BOTH
// The next keys and values have a whole tile's time to load, and no barrier parts the two products.
void attend_to_tile(uint first_key, bool may_mask) {
    barrier();
    store_keys();
    store_values();
    barrier();
    prefetch_keys(first_key + TILE_N);
    prefetch_values(first_key + TILE_N);
    score_tile(first_key, may_mask);
    multiply_pv();
}
#else
// Values load while keys are multiplied, and the next keys while values are, so the two share their registers.
void attend_to_tile(uint first_key, bool may_mask) {
    if (LEAN == 1) prefetch_keys(first_key);
    store_keys();
    if (LEAN == 0) prefetch_values(first_key);
    barrier();
    score_tile(first_key, may_mask);
    if (LEAN == 1) prefetch_values(first_key);
    store_values();
    if (LEAN == 0 && first_key + TILE_N < end_key) prefetch_keys(first_key + TILE_N);
    barrier();
    multiply_pv();
}
#endif

void main() {
    for (uint place = thread; place < COORDINATES; place += THREADS) coordinates[place] = float(place);
    if (LEAN == 0) prefetch_keys(0);
    if (PREFETCHES_BOTH == 1) prefetch_values(0);
    load_queries();
    UNROLLED(i, OWN_M) {
        UNROLLED(slot, ROW_SLOTS) row_max[i][slot] = -LARGEST_FLOAT;
        UNROLLED(slot, ROW_SLOTS) row_sum[i][slot] = 0.0;
        UNROLLED(v, V_FRAGMENTS) outputs[i][v] = FloatAccumulator(0.0);
    }

    // Tiles that need no masking get a loop of their own, as that code takes registers even where it is skipped.
    uint first_key = 0;
#if SPLITS_LOOP && !MASK
    for (; first_key < end_key && !needs_masking(first_key); first_key += TILE_N) attend_to_tile(first_key, false);
#endif
    for (; first_key < end_key; first_key += TILE_N) attend_to_tile(first_key, true);

    uvec2 end = uvec2(V_SIZE, args.queries - first_query);
    UNROLLED(i, OWN_M) reduce_rows(row_sum[i], true);
    UNROLLED(i, OWN_M) UNROLLED(v, V_FRAGMENTS) {
        FloatAccumulator strip[1];
        strip[0] = outputs[i][v];
        EACH_ELEMENT(e) strip[0][e] = normalised(strip[0][e], row_sum[i][SLOT_OF[e]]);
        stage_strip(strip, scratch);
        store_strip(scratch, output_corner(), uvec2(first_column(v), first_row(i)), end, output_pitch);
    }
}
