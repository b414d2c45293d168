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
