// What every kernel starts with: its arguments, memory access, dtypes, mathematics and epilogue().

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_spirv_intrinsics : require
#if FP16_ARITHMETIC
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif

layout(local_size_x = THREADS) in;

// Left alone, a driver may assume that no value is infinite or NaN, and may round to fp16 as it likes.
#if KEEPS_NON_FINITE
spirv_execution_mode(capabilities = [4466], 4461, 32);  // SignedZeroInfNanPreserve
#endif
#if FP16_ARITHMETIC && FP16_SUBNORMALS
spirv_execution_mode(capabilities = [4464], 4459, 16);  // DenormPreserve
#endif
#if FP16_ROUNDING
spirv_execution_mode(capabilities = [4467], 4462, 16);  // RoundingModeRTE
#endif

#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); i++)

#include "access.glsl"
#include "index.glsl"
#include "storage.glsl"
#include "math.glsl"
#if USES_DOUBLE
#include "float64.glsl"
#include "math64.glsl"
#endif

layout(push_constant) uniform Pushed { PUSHED } pushed;
INDEX_TYPES
struct Arguments { ARGUMENT_MEMBERS };
Arguments args = Arguments(ARGUMENT_VALUES);

// A launch may be recorded in several parts, so kernels number their workgroups by this and not by gl_WorkGroupID.
uint group = pushed.first_group + gl_WorkGroupID.x;
uint thread = gl_LocalInvocationID.x;

ACCESSORS

#if HAS_EPILOGUE
#include "epilogue.glsl"
#endif
