// The two loaders of a GEMM, as a_* and b_*.

#include "halves.glsl"
#include A_LOADER as a
#include B_LOADER as b
