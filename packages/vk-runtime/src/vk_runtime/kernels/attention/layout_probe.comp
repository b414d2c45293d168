// Reports which elements of an accumulator, and of an A fragment, each thread of one subgroup holds, in its own order.
// The output is [thread][2][MMA_M * MMA_N]: 1 + row * MMA_N + column for each element, and then zeros.

#include "../gemm/coopmat.glsl"

shared float coordinates[MMA_M * MMA_N];
shared Half half_coordinates[MMA_M * MMA_N];

void main() {
    const uint COUNT = MMA_M * MMA_N;
    for (uint place = thread; place < COUNT; place += THREADS) {
        coordinates[place] = float(place);
        half_coordinates[place] = Half(float(place));
    }
    barrier();
    Accumulator accumulator;
    FragmentA a;
    coopMatLoad(accumulator, coordinates, 0, MMA_N, ROW_MAJOR);
    coopMatLoad(a, half_coordinates, 0, MMA_N, ROW_MAJOR);
    uint first = 2 * COUNT * thread;
    UNROLLED(e, accumulator.length()) epilogue(first + e, float[](1.0 + accumulator[e]));
    UNROLLED(e, a.length()) epilogue(first + COUNT + e, float[](1.0 + float(a[e])));
    for (uint e = accumulator.length(); e < COUNT; e++) epilogue(first + e, float[](0.0));
    for (uint e = a.length(); e < COUNT; e++) epilogue(first + COUNT + e, float[](0.0));
}
