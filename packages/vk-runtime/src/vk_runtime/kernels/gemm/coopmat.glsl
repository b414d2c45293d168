// The device's cooperative matrices, MMA_M x MMA_N x MMA_K, and the way from an accumulator to the epilogue.

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#if !SUBGROUP_BARRIERS
#define subgroupBarrier subgroupMemoryBarrierShared
#endif
#if BF16_MATRIX
#extension GL_EXT_bfloat16 : require
#define Half bfloat16_t
#else
#define Half float16_t
#endif
#if INT8
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#define Operand int8_t
#define Sum int
#else
#define Operand Half
#define Sum float
#endif

#define FragmentA coopmat<Operand, gl_ScopeSubgroup, MMA_M, MMA_K, gl_MatrixUseA>
#define FragmentB coopmat<Operand, gl_ScopeSubgroup, MMA_K, MMA_N, gl_MatrixUseB>
#define Accumulator coopmat<Sum, gl_ScopeSubgroup, MMA_M, MMA_N, gl_MatrixUseAccumulator>
#define FloatAccumulator coopmat<float, gl_ScopeSubgroup, MMA_M, MMA_N, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor

shared uvec4 tiles[SHARED_QUADS];

// An operand lies in lines: A by rows, and B by columns. With LOADS_BY_LANE, 16 lines are read at once and 8 bytes at a
// time. So that these reach all the banks, the second 8 lines hold each quad with its halves swapped.
uint swizzled_word(uint line, uint word) {
    return LOADS_BY_LANE == 1 ? (word / 2 ^ line / 8 & 1) * 2 + word % 2 : word;
}

void store_quad(uint first, uint pitch, uint line, uint quad, uvec4 words) {
    if (LOADS_BY_LANE == 0) tiles[first + line * pitch + quad] = words;
    else UNROLLED(word, 4) tiles[first + line * pitch + quad][swizzled_word(line, word)] = words[word];
}

// Loads the `step`-th fragment along K. Its lines start at quad `first`, and are `pitch` apart.
#if LOADS_BY_LANE
// On AMD's matrix cores, lanes n and n + 16 hold line n: all 16 elements on RDNA3, and 8 each on RDNA4.
uint lane_word(uint first, uint pitch, uint step, uint length, uint per_word, uint word) {
    uint line = gl_SubgroupInvocationID % 16, upper = length == 8 ? gl_SubgroupInvocationID / 16 : 0;
    uint quad = first + line * pitch + step * 4 / per_word + (per_word == 2 ? upper + word / 4 : 0);
    return tiles[quad][swizzled_word(line + (per_word == 4 ? 8 * upper : 0), word % 4)];
}
#if BF16_MATRIX
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require
Half half_of(uint word, uint e) { return uintBitsToBFloat16EXT(unpackUint2x16(word)[e]); }
#else
Half half_of(uint word, uint e) { return unpackFloat2x16(word)[e]; }
#endif
#if INT8
#define operand_of(word, e) unpack8(int(word))[e]
#else
#define operand_of half_of
#endif
#define LOAD_BY_LANE(fragment, element_of, per_word, first, pitch, step) UNROLLED(e, fragment.length()) { \
    fragment[e] = element_of(lane_word(first, pitch, step, fragment.length(), per_word, e / per_word), e % per_word); \
}
#define LOAD_FRAGMENT(fragment, order) LOAD_BY_LANE(fragment, operand_of, (2 + 2 * INT8), first, pitch, step)
#else
#define LOAD_FRAGMENT(fragment, order) coopMatLoad(fragment, tiles, first + step * MMA_K / CHUNK, pitch, order);
#endif
void load_a(out FragmentA a, uint first, uint pitch, uint step) { LOAD_FRAGMENT(a, ROW_MAJOR) }
void load_b(out FragmentB b, uint first, uint pitch, uint step) { LOAD_FRAGMENT(b, COLUMN_MAJOR) }

// A strip is STRIP_FRAGMENTS accumulators side by side. Vulkan does not say which thread holds which of their elements,
// so they are staged in shared memory, at a `scratch` that only this subgroup uses, and read back in runs of WIDTH.
const uint STRIP_COLUMNS = STRIP_FRAGMENTS * MMA_N;

void stage_strip(FloatAccumulator strip[STRIP_FRAGMENTS], uint scratch) {
    subgroupBarrier();
    UNROLLED(j, STRIP_FRAGMENTS) coopMatStore(strip[j], tiles, scratch + j * MMA_N / 4, STRIP_PITCH, ROW_MAJOR);
    subgroupBarrier();
}

const uint ROW_RUNS = STRIP_COLUMNS / WIDTH, RUNS = MMA_M * ROW_RUNS;
const uint OWN_RUNS = (RUNS + SUBGROUP_SIZE - 1) / SUBGROUP_SIZE;
// The epilogue's operands are loaded for several runs together, as far as registers reach beside the accumulators.
const uint AT_ONCE = WIDTH == 1 ? 1 : clamp(8 / OPERANDS, 1, OWN_RUNS);

void store_runs(uint first, uint scratch, uint corner, uvec2 start, uvec2 end, uint pitch) {
    Operands operands[AT_ONCE];
    UNROLLED(i, AT_ONCE) {
        uint run = (first + i) * SUBGROUP_SIZE + gl_SubgroupInvocationID;
        uvec2 place = min(start + uvec2(run % ROW_RUNS * WIDTH, run / ROW_RUNS), end - uvec2(WIDTH, 1));
        operands[i] = load_operands(corner + place.y * pitch + place.x);
    }
    UNROLLED(i, AT_ONCE) {
        uint run = (first + i) * SUBGROUP_SIZE + gl_SubgroupInvocationID;
        uint row = run / ROW_RUNS, column = run % ROW_RUNS * WIDTH;
        if (run >= RUNS || start.y + row >= end.y || start.x + column >= end.x) continue;
        float values[WIDTH];
        uvec4 quad;
        UNROLLED(lane, WIDTH) {
            if (lane % 4 == 0) quad = tiles[scratch + row * STRIP_PITCH + column / 4 + lane / 4];
            values[lane] = uintBitsToFloat(quad[WIDTH >= 4 ? lane % 4 : (column + lane) % 4]);
        }
        epilogue(corner + (start.y + row) * pitch + start.x + column, operands[i], values);
    }
}

// `start` is the strip's (column, row) from the position `corner`, and `end` is where the output ends.
void store_strip(uint scratch, uint corner, uvec2 start, uvec2 end, uint pitch) {
    // Even a loop of one iteration can keep Mesa from unrolling the caller's.
    if (AT_ONCE == OWN_RUNS) store_runs(0, scratch, corner, start, end, pitch);
    else [[dont_unroll]] for (uint first = 0; first < OWN_RUNS; first += AT_ONCE) {
        store_runs(first, scratch, corner, start, end, pitch);
    }
}
