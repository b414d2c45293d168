// Tells whether each thread holds the same elements of a sum as of a left operand, in the same order.
// One subgroup computes 1 if it does.

#extension GL_KHR_shader_subgroup_vote : require
#include "../gemm/cooperative.glsl"

shared float wide[MATRIX_ROWS * MATRIX_SIDE];
shared Half narrow_places[MATRIX_ROWS * MATRIX_SIDE];

void main() {
    for (uint place = thread; place < MATRIX_ROWS * MATRIX_SIDE; place += THREADS) {
        wide[place] = float(place);
        narrow_places[place] = Half(float(place));
    }
    barrier();
    Sum sum;
    Left left;
    coopMatLoad(sum, wide, 0, MATRIX_SIDE, BY_ROWS);
    coopMatLoad(left, narrow_places, 0, MATRIX_SIDE, BY_ROWS);
    bool same = sum.length() == left.length();
    UNROLLED(e, min(sum.length(), left.length())) same = same && sum[e] == float(left[e]);
    same = subgroupAll(same);
    if (thread == 0) epilogue(0, float[](float(same)));
}
