// Flash attention on matrix cores. Each subgroup keeps OWN_M fragments of queries in registers, and the workgroup walks
// the keys and values through shared memory, TILE_N at a time.
//
// Vulkan does not say which rows a thread's elements belong to, so the usual path does nothing across a row. The row
// sum is one more multiplication, by ones. The row max is updated lazily, through shared memory, and only when some
// element of P would pass 2^HEADROOM.

#extension GL_KHR_shader_subgroup_vote : require
#include "../gemm/coopmat.glsl"
#include "problem.glsl"

const float HEADROOM = 8.0;
const uint SUBGROUPS = THREADS / SUBGROUP_SIZE, OWN_M = TILE_M / SUBGROUPS / MMA_M;
const uint KEY_FRAGMENTS = TILE_N / MMA_N, QK_STEPS = K_CHUNKS * CHUNK / MMA_K, V_FRAGMENTS = V_CHUNKS * 8 / MMA_N;

shared float coordinates[COORDINATES];
#if !P_IN_REGISTERS
shared Half staged_p[SUBGROUPS][STAGED_P_HALVES];
#endif

uint scratch = SCRATCH_START + gl_SubgroupID * STRIP_QUADS;
k_Chunk k_chunks[(TILE_N * K_CHUNKS + THREADS - 1) / THREADS];
FragmentA queries[OWN_M][QK_STEPS];
Accumulator scores[OWN_M][KEY_FRAGMENTS], outputs[OWN_M][V_FRAGMENTS], row_max[OWN_M], row_sum[OWN_M];

#define EACH_ELEMENT(e) UNROLLED(e, Accumulator(0.0).length())

// Each element holds its own row * MMA_N + column.
Accumulator load_coordinates() {
    Accumulator found;
    coopMatLoad(found, coordinates, 0, MMA_N, ROW_MAJOR);
    return found;
}

uint first_row(uint i) { return (i * SUBGROUPS + gl_SubgroupID) * MMA_M; }

void load_queries() {
    const uint AT_ONCE = SUBGROUPS * MMA_M;
    UNROLLED(i, OWN_M) {
        EACH_CHUNK(load, AT_ONCE, K_CHUNKS,
            q_Row source = q_row(head, min(first_query + i * AT_ONCE + row, args.queries - 1));
            uvec4 words = q_halves(q_fetch(source, min(chunk * CHUNK, QK_SIZE - CHUNK)));
            tiles[row * K_PITCH + chunk] = chunk * CHUNK < QK_SIZE ? words : uvec4(0))
        barrier();
        uint start = first_row(0) * K_PITCH;
        UNROLLED(k, QK_STEPS) coopMatLoad(queries[i][k], tiles, start + k * MMA_K / CHUNK, K_PITCH, ROW_MAJOR);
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
        tiles[row * K_PITCH + chunk] = in_range ? k_halves(k_chunks[i]) : uvec4(0))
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
void load_values(out FragmentB values, uint j, uint v) {
    coopMatLoad(values, tiles, V_START + j * MMA_N * V_PITCH + v * MMA_N / 8, V_PITCH, ROW_MAJOR);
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
        UNROLLED(e, 8) tiles[V_START + (row * 8 + e) * V_PITCH + chunk / 4][chunk % 4] = words[e])
}
void load_values(out FragmentB values, uint j, uint v) {
    coopMatLoad(values, tiles, V_START + v * MMA_N * V_PITCH + j * MMA_N / 8, V_PITCH, COLUMN_MAJOR);
}
#endif

void multiply_qk() {
    UNROLLED(i, OWN_M) UNROLLED(j, KEY_FRAGMENTS) scores[i][j] = Accumulator(0.0);
    UNROLLED(k, QK_STEPS) UNROLLED(j, KEY_FRAGMENTS) {
        FragmentB keys;
        coopMatLoad(keys, tiles, j * MMA_N * K_PITCH + k * MMA_K / CHUNK, K_PITCH, COLUMN_MAJOR);
        UNROLLED(i, OWN_M) scores[i][j] = coopMatMulAdd(queries[i][k], keys, scores[i][j]);
    }
}

void apply_mask(uint first_key) {
    Accumulator place = load_coordinates();
    EACH_ELEMENT(e) {
        uint query = first_query + uint(place[e]) / MMA_N, key = first_key + uint(place[e]) % MMA_N;
        UNROLLED(i, OWN_M) UNROLLED(j, KEY_FRAGMENTS) {
            scores[i][j][e] = masked(scores[i][j][e], query + first_row(i), key + j * MMA_N);
        }
    }
}

// Each row's result is left in the spare quad that ends it in the scratch.
void raise_row_max(uint i, Accumulator tile_max) {
    coopMatStore(tile_max, tiles, scratch, STRIP_PITCH, ROW_MAJOR);
    subgroupBarrier();
    if (gl_SubgroupInvocationID < MMA_M) {
        vec4 most = vec4(-INFINITY);
        uint row = scratch + gl_SubgroupInvocationID * STRIP_PITCH;
        UNROLLED(quad, MMA_N / 4) most = max(most, uintBitsToFloat(tiles[row + quad]));
        tiles[row + MMA_N / 4].x = floatBitsToUint(max(max(most.x, most.y), max(most.z, most.w)));
    }
    subgroupBarrier();
    Accumulator place = load_coordinates();
    EACH_ELEMENT(e) {
        uint row = scratch + uint(place[e]) / MMA_N * STRIP_PITCH;
        float raised = max(row_max[i][e], uintBitsToFloat(tiles[row + MMA_N / 4].x));
        float correction = exp2((row_max[i][e] - raised) * exponent_scale);
        row_max[i][e] = raised;
        row_sum[i][e] *= correction;
        UNROLLED(v, V_FRAGMENTS) outputs[i][v][e] *= correction;
    }
    subgroupBarrier();
}

void update_row_max() {
    Accumulator tile_max[OWN_M];
    float excess = -INFINITY;
    UNROLLED(i, OWN_M) {
        tile_max[i] = scores[i][0];
        EACH_ELEMENT(e) {
            UNROLLED(j, KEY_FRAGMENTS - 1) tile_max[i][e] = max(tile_max[i][e], scores[i][j + 1][e]);
            excess = max(excess, tile_max[i][e] - row_max[i][e]);
        }
    }
    if (subgroupAny(excess * exponent_scale > HEADROOM)) UNROLLED(i, OWN_M) raise_row_max(i, tile_max[i]);
}

Half p_element(uint i, uint j, uint e) { return Half(exp2((scores[i][j][e] - row_max[i][e]) * exponent_scale)); }

FragmentA p_fragment(uint i, uint j) {
    FragmentA p;
#if P_IN_REGISTERS
    EACH_ELEMENT(e) p[e] = p_element(i, j, e);
#else
    Accumulator place = load_coordinates();
    subgroupBarrier();
    EACH_ELEMENT(e) {
        staged_p[gl_SubgroupID][uint(place[e]) / MMA_N * P_PITCH + uint(place[e]) % MMA_N] = p_element(i, j, e);
    }
    subgroupBarrier();
    coopMatLoad(p, staged_p[gl_SubgroupID], 0, P_PITCH, ROW_MAJOR);
#endif
    return p;
}

void multiply_pv() {
    UNROLLED(j, KEY_FRAGMENTS) {
        FragmentA p[OWN_M];
        UNROLLED(i, OWN_M) {
            p[i] = p_fragment(i, j);
            row_sum[i] = coopMatMulAdd(p[i], FragmentB(Half(1.0)), row_sum[i]);
        }
        UNROLLED(v, V_FRAGMENTS) {
            FragmentB values;
            load_values(values, j, v);
            UNROLLED(i, OWN_M) outputs[i][v] = coopMatMulAdd(p[i], values, outputs[i][v]);
        }
    }
}

void main() {
    for (uint place = thread; place < COORDINATES; place += THREADS) coordinates[place] = float(place);
    prefetch_keys(0);
    load_queries();
    UNROLLED(i, OWN_M) {
        row_max[i] = Accumulator(-LARGEST_FLOAT);
        row_sum[i] = Accumulator(0.0);
        UNROLLED(v, V_FRAGMENTS) outputs[i][v] = Accumulator(0.0);
    }

    // Values load while keys are multiplied, and the next keys while values are, so the two share their registers.
    for (uint first_key = 0; first_key < end_key; first_key += TILE_N) {
        store_keys();
        prefetch_values(first_key);
        barrier();
        multiply_qk();
        if (needs_masking(first_key)) apply_mask(first_key);
        update_row_max();
        store_values();
        if (first_key + TILE_N < end_key) prefetch_keys(first_key + TILE_N);
        barrier();
        multiply_pv();
    }

    uvec2 end = uvec2(V_SIZE, args.queries - first_query);
    UNROLLED(i, OWN_M) UNROLLED(v, V_FRAGMENTS) {
        Accumulator strip[1];
        strip[0] = outputs[i][v];
        EACH_ELEMENT(e) strip[0][e] = normalised(strip[0][e], row_sum[i][e]);
        stage_strip(strip, scratch);
        store_strip(scratch, output_corner(), uvec2(v * MMA_N, first_row(i)), end, output_pitch);
    }
}
