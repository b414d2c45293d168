// Flash attention on matrix units. Each subgroup keeps OWN_ROWS matrices of queries in registers, and the workgroup
// walks the keys and values through shared memory, KEYS at a time.
//
// No thread knows which rows its elements belong to, so the usual path needs nothing across a row. The weights' sums
// are one more product, with ones. The number subtracted from a row's scores is not its running maximum but an earlier
// one, raised through shared memory only when some weight would pass 2^HEADROOM.

#extension GL_KHR_shader_subgroup_vote : require
#define STRIP_TILES 1
#include "../gemm/cooperative.glsl"
#include "problem.glsl"

const float HEADROOM = 8.0;
const uint SUBGROUPS = THREADS / SUBGROUP_SIZE, OWN_ROWS = ROWS / SUBGROUPS / MATRIX_ROWS;
const uint KEY_TILES = KEYS / MATRIX_SIDE, SIDE_QUADS = MATRIX_SIDE / 8;
const uint DEPTH_TILES = (DEPTH + MATRIX_SIDE - 1) / MATRIX_SIDE;
const uint VALUE_TILES = (VALUES + MATRIX_SIDE - 1) / MATRIX_SIDE;
const uint K_CHUNKS = DEPTH_TILES * SIDE_QUADS, V_CHUNKS = VALUE_TILES * SIDE_QUADS;
const uint K_PITCH = K_CHUNKS + 1, V_START = KEYS * K_PITCH;
const uint K_LOADS = (KEYS * K_CHUNKS + THREADS - 1) / THREADS;

shared float places[MATRIX_ROWS * MATRIX_SIDE];
shared float row_peaks[SUBGROUPS][MATRIX_ROWS];
#if !SUM_IS_LEFT
shared Half weights_in_transit[SUBGROUPS * MATRIX_ROWS * (MATRIX_SIDE + 8)];
#endif

uint scratch = SHARED_QUADS - (gl_SubgroupID + 1) * STRIP_QUADS;
k_Chunk k_chunks[K_LOADS];
Left queries[OWN_ROWS][DEPTH_TILES];
Sum scores[OWN_ROWS][KEY_TILES], outputs[OWN_ROWS][VALUE_TILES], peaks[OWN_ROWS], totals[OWN_ROWS];

#define EACH_ELEMENT(e) UNROLLED(e, Sum(0.0).length())

// Each element holds its own row * MATRIX_SIDE + column.
Sum load_places() {
    Sum place;
    coopMatLoad(place, places, 0, MATRIX_SIDE, BY_ROWS);
    return place;
}

uint own_top(uint i) { return (i * SUBGROUPS + gl_SubgroupID) * MATRIX_ROWS; }

void load_queries() {
    const uint AT_ONCE = SUBGROUPS * MATRIX_ROWS;
    UNROLLED(i, OWN_ROWS) {
        EACH_CHUNK(load, AT_ONCE, K_CHUNKS,
            q_Row source = q_row(head, min(top + i * AT_ONCE + row, args.queries - 1));
            uvec4 halves = q_halves(q_fetch(source, min(chunk * 8, DEPTH - 8)));
            tiles[row * K_PITCH + chunk] = chunk * 8 < DEPTH ? halves : uvec4(0))
        barrier();
        uint start = own_top(0) * K_PITCH;
        UNROLLED(d, DEPTH_TILES) coopMatLoad(queries[i][d], tiles, start + d * SIDE_QUADS, K_PITCH, BY_ROWS);
        barrier();
    }
}

// Keys past the end repeat the last, and get no weight.
void fetch_keys(uint first) {
    EACH_CHUNK(i, KEYS, K_CHUNKS,
        k_chunks[i] = k_fetch(k_row(head, min(first + row, args.keys - 1)), min(chunk * 8, DEPTH - 8)))
}

void stash_keys() {
    EACH_CHUNK(i, KEYS, K_CHUNKS,
        tiles[row * K_PITCH + chunk] = DEPTH == K_CHUNKS * 8 || chunk * 8 < DEPTH ? k_halves(k_chunks[i]) : uvec4(0))
}

v_Chunk fetch_value(uint key, uint chunk) {
    return v_fetch(v_row(head, min(key, args.keys - 1)), min(chunk * 8, VALUES - 8));
}

#if TRANSPOSING_LOADS
const uint V_PITCH = V_CHUNKS + 1;
v_Chunk v_chunks[(KEYS * V_CHUNKS + THREADS - 1) / THREADS];

void fetch_values(uint first) { EACH_CHUNK(i, KEYS, V_CHUNKS, v_chunks[i] = fetch_value(first + row, chunk)) }
void stash_values() { EACH_CHUNK(i, KEYS, V_CHUNKS, tiles[V_START + row * V_PITCH + chunk] = v_halves(v_chunks[i])) }
void load_values(out Right values, uint j, uint v) {
    coopMatLoad(values, tiles, V_START + j * MATRIX_SIDE * V_PITCH + v * SIDE_QUADS, V_PITCH, BY_ROWS);
}
#else
// A right operand that lies by rows would be loaded an element at a time, so values are transposed as they are stored.
// Here `row` counts a key's chunks, and `chunk` pairs of keys.
const uint V_PITCH = KEYS / 8 + 1, KEY_PAIRS = KEYS / 2;
v_Chunk v_chunks[(KEY_PAIRS * V_CHUNKS + THREADS - 1) / THREADS][2];

void fetch_values(uint first) {
    EACH_CHUNK(i, V_CHUNKS, KEY_PAIRS, UNROLLED(n, 2) v_chunks[i][n] = fetch_value(first + 2 * chunk + n, row))
}
void stash_values() {
    EACH_CHUNK(i, V_CHUNKS, KEY_PAIRS,
        uint words[8] = interleaved(v_chunks[i][0], v_chunks[i][1]);
        UNROLLED(e, 8) tiles[V_START + (row * 8 + e) * V_PITCH + chunk / 4][chunk % 4] = words[e])
}
void load_values(out Right values, uint j, uint v) {
    coopMatLoad(values, tiles, V_START + v * MATRIX_SIDE * V_PITCH + j * SIDE_QUADS, V_PITCH, BY_COLUMNS);
}
#endif

void score(uint first) {
    UNROLLED(i, OWN_ROWS) UNROLLED(j, KEY_TILES) scores[i][j] = Sum(0.0);
    UNROLLED(d, DEPTH_TILES) UNROLLED(j, KEY_TILES) {
        Right keys;
        coopMatLoad(keys, tiles, j * MATRIX_SIDE * K_PITCH + d * SIDE_QUADS, K_PITCH, BY_COLUMNS);
        UNROLLED(i, OWN_ROWS) scores[i][j] = coopMatMulAdd(queries[i][d], keys, scores[i][j]);
    }
    if (!needs_masking(first, KEYS)) return;
    Sum place = load_places();
    EACH_ELEMENT(e) {
        uint row = uint(place[e]) / MATRIX_SIDE, column = uint(place[e]) % MATRIX_SIDE;
        UNROLLED(i, OWN_ROWS) UNROLLED(j, KEY_TILES) {
            scores[i][j][e] = masked(scores[i][j][e], top + own_top(i) + row, first + j * MATRIX_SIDE + column);
        }
    }
}

void raise_peaks(uint i, Sum highest) {
    coopMatStore(highest, tiles, scratch, STRIP_PITCH, BY_ROWS);
    subgroupBarrier();
    if (gl_SubgroupInvocationID < MATRIX_ROWS) {
        vec4 most = vec4(-INFINITY);
        uint row = scratch + gl_SubgroupInvocationID * STRIP_PITCH;
        UNROLLED(quad, MATRIX_SIDE / 4) most = max(most, uintBitsToFloat(tiles[row + quad]));
        row_peaks[gl_SubgroupID][gl_SubgroupInvocationID] = max(max(most.x, most.y), max(most.z, most.w));
    }
    subgroupBarrier();
    Sum place = load_places();
    EACH_ELEMENT(e) {
        float peak = max(peaks[i][e], row_peaks[gl_SubgroupID][uint(place[e]) / MATRIX_SIDE]);
        float fade = exp2((peaks[i][e] - peak) * exponent_scale);
        peaks[i][e] = peak;
        totals[i][e] *= fade;
        UNROLLED(j, VALUE_TILES) outputs[i][j][e] *= fade;
    }
    subgroupBarrier();
}

void keep_weights_in_range() {
    Sum highest[OWN_ROWS];
    float excess = -INFINITY;
    UNROLLED(i, OWN_ROWS) {
        highest[i] = scores[i][0];
        EACH_ELEMENT(e) {
            UNROLLED(j, KEY_TILES - 1) highest[i][e] = max(highest[i][e], scores[i][j + 1][e]);
            excess = max(excess, highest[i][e] - peaks[i][e]);
        }
    }
    if (subgroupAny(excess * exponent_scale > HEADROOM)) UNROLLED(i, OWN_ROWS) raise_peaks(i, highest[i]);
}

Left weights_of(uint i, uint j) {
    Left weights;
#if SUM_IS_LEFT
    EACH_ELEMENT(e) weights[e] = Half(exp2((scores[i][j][e] - peaks[i][e]) * exponent_scale));
#else
    const uint PITCH = MATRIX_SIDE + 8;
    uint start = gl_SubgroupID * MATRIX_ROWS * PITCH;
    Sum place = load_places();
    subgroupBarrier();
    EACH_ELEMENT(e) {
        uint offset = uint(place[e]) / MATRIX_SIDE * PITCH + uint(place[e]) % MATRIX_SIDE;
        weights_in_transit[start + offset] = Half(exp2((scores[i][j][e] - peaks[i][e]) * exponent_scale));
    }
    subgroupBarrier();
    coopMatLoad(weights, weights_in_transit, start, PITCH, BY_ROWS);
#endif
    return weights;
}

void add_values() {
    UNROLLED(j, KEY_TILES) {
        Left weights[OWN_ROWS];
        UNROLLED(i, OWN_ROWS) {
            weights[i] = weights_of(i, j);
            totals[i] = coopMatMulAdd(weights[i], Right(Half(1.0)), totals[i]);
        }
        UNROLLED(v, VALUE_TILES) {
            Right values;
            load_values(values, j, v);
            UNROLLED(i, OWN_ROWS) outputs[i][v] = coopMatMulAdd(weights[i], values, outputs[i][v]);
        }
    }
}

void main() {
    for (uint place = thread; place < MATRIX_ROWS * MATRIX_SIDE; place += THREADS) places[place] = float(place);
    fetch_keys(0);
    load_queries();
    UNROLLED(i, OWN_ROWS) {
        peaks[i] = Sum(-LARGEST_FLOAT);
        totals[i] = Sum(0.0);
        UNROLLED(v, VALUE_TILES) outputs[i][v] = Sum(0.0);
    }

    // Values load while keys are multiplied, and the next keys while values are, so the two share their registers.
    for (uint first = 0; first < key_end; first += KEYS) {
        stash_keys();
        fetch_values(first);
        barrier();
        score(first);
        keep_weights_in_range();
        stash_values();
        if (first + KEYS < key_end) fetch_keys(first + KEYS);
        barrier();
        add_values();
    }

    UNROLLED(i, OWN_ROWS) UNROLLED(v, VALUE_TILES) {
        Sum strip[1];
        strip[0] = outputs[i][v];
        EACH_ELEMENT(e) strip[0][e] = normalised(strip[0][e], totals[i][e]);
        stash_strip(strip, scratch);
        emit_strip(scratch, output_corner(), own_top(i), v * MATRIX_SIDE, args.queries - top, VALUES, pitch);
    }
}
