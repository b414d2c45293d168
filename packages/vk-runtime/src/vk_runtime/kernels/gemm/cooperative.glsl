// The device's cooperative matrices, MATRIX_ROWS x MATRIX_SIDE, with MATRIX_SIDE also their depth.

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

#define Left coopmat<Half, gl_ScopeSubgroup, MATRIX_ROWS, MATRIX_SIDE, gl_MatrixUseA>
#define Right coopmat<Half, gl_ScopeSubgroup, MATRIX_SIDE, MATRIX_SIDE, gl_MatrixUseB>
#define Sum coopmat<float, gl_ScopeSubgroup, MATRIX_ROWS, MATRIX_SIDE, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

shared uvec4 tiles[SHARED_QUADS];

// A strip is STRIP_TILES matrices that stand side by side. Which thread holds which element is the driver's secret, so
// they pass through a patch of shared memory, at `scratch`, that only this subgroup uses.
const uint STRIP_COLUMNS = STRIP_TILES * MATRIX_SIDE, STRIP_PITCH = STRIP_COLUMNS / 4 + 1;
const uint STRIP_QUADS = MATRIX_ROWS * STRIP_PITCH;

void stash_strip(Sum strip[STRIP_TILES], uint scratch) {
    subgroupBarrier();
    UNROLLED(j, STRIP_TILES) coopMatStore(strip[j], tiles, scratch + j * MATRIX_SIDE / 4, STRIP_PITCH, BY_ROWS);
    subgroupBarrier();
}

const uint RUNS = STRIP_COLUMNS / WIDTH, ALL_RUNS = MATRIX_ROWS * RUNS;
const uint TURNS = (ALL_RUNS + SUBGROUP_SIZE - 1) / SUBGROUP_SIZE;
// Several turns load their operands together, as far as registers reach. Sums that spill cost tenfold.
const uint AT_ONCE = WIDTH == 1 ? 1 : clamp(8 / OPERANDS, 1, TURNS);

void emit_turns(uint turn, uint scratch, uint corner, uvec2 start, uvec2 end, uint pitch) {
    Operands operands[AT_ONCE];
    UNROLLED(i, AT_ONCE) {
        uint run = (turn + i) * SUBGROUP_SIZE + gl_SubgroupInvocationID;
        uvec2 place = min(start + uvec2(run % RUNS * WIDTH, run / RUNS), end - uvec2(WIDTH, 1));
        operands[i] = load_operands(corner + place.y * pitch + place.x);
    }
    UNROLLED(i, AT_ONCE) {
        uint run = (turn + i) * SUBGROUP_SIZE + gl_SubgroupInvocationID;
        uint row = run / RUNS, column = run % RUNS * WIDTH;
        if (run >= ALL_RUNS || start.y + row >= end.y || start.x + column >= end.x) continue;
        float values[WIDTH];
        uvec4 quad;
        UNROLLED(lane, WIDTH) {
            if (lane % 4 == 0) quad = tiles[scratch + row * STRIP_PITCH + column / 4 + lane / 4];
            values[lane] = uintBitsToFloat(quad[WIDTH >= 4 ? lane % 4 : (column + lane) % 4]);
        }
        epilogue(corner + (start.y + row) * pitch + start.x + column, operands[i], values);
    }
}

void emit_strip(uint scratch, uint corner, uint top, uint left, uint rows, uint columns, uint pitch) {
    uvec2 start = uvec2(left, top), end = uvec2(columns, rows);
    // Even a loop of one turn can keep Mesa from unrolling the caller's.
    if (AT_ONCE == TURNS) emit_turns(0, scratch, corner, start, end, pitch);
    else [[dont_unroll]] for (uint turn = 0; turn < TURNS; turn += AT_ONCE) {
        emit_turns(turn, scratch, corner, start, end, pitch);
    }
}
