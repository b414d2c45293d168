// Computes 1 if each thread holds the same elements of an accumulator as of an A fragment, in the same order.
// It runs as one subgroup.

#extension GL_KHR_shader_subgroup_vote : require
#include "../gemm/coopmat.glsl"

shared float coordinates[MMA_M * MMA_N];
shared Half half_coordinates[MMA_M * MMA_N];

void main() {
    for (uint place = thread; place < MMA_M * MMA_N; place += THREADS) {
        coordinates[place] = float(place);
        half_coordinates[place] = Half(float(place));
    }
    barrier();
    Accumulator accumulator;
    FragmentA a;
    coopMatLoad(accumulator, coordinates, 0, MMA_N, ROW_MAJOR);
    coopMatLoad(a, half_coordinates, 0, MMA_N, ROW_MAJOR);
    bool same = accumulator.length() == a.length();
    UNROLLED(e, min(accumulator.length(), a.length())) same = same && accumulator[e] == float(a[e]);
    same = subgroupAll(same);
    if (thread == 0) epilogue(0, float[](float(same)));
}
