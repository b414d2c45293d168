// The instruction of each engine without matrix cores: it adds the product of two words to a partial sum.
//
// A partial sum is the accumulator itself, except with PACKED_FP16. There it is two fp16 sums, of the even and of the
// odd K, which run over at most 64 products and are then flushed to fp32.

#if INT8
#extension GL_EXT_integer_dot_product : require
#define Sum int
#define Partial int
int multiply_add(uint a, uint b, int sum) { return sum + dotPacked4x8EXT(int(a), int(b)); }
int begin_partial(int accumulator) { return accumulator; }
int flush_partial(int partial, int accumulator) { return partial; }
#elif PACKED_FP16
#define Sum float
#define Partial f16vec2
f16vec2 multiply_add(uint a, uint b, f16vec2 sum) { return fma(unpackFloat2x16(a), unpackFloat2x16(b), sum); }
f16vec2 begin_partial(float accumulator) { return f16vec2(0.0); }
float flush_partial(f16vec2 partial, float accumulator) { return accumulator + float(partial.x + partial.y); }
#else
#define Sum float
#define Partial float
#if NATIVE_DOT2
spirv_instruction(extensions = ["SPV_VALVE_mixed_float_dot_product"], capabilities = [6912], id = 6916)
float dot2(f16vec2 a, f16vec2 b, float sum);
float multiply_add(uint a, uint b, float sum) { return dot2(unpackFloat2x16(a), unpackFloat2x16(b), sum); }
#elif HALF_WORDS
float multiply_add(uint a, uint b, float sum) {
    vec2 a_pair = unpack_f16(a), b_pair = unpack_f16(b);
    return fma(a_pair.y, b_pair.y, fma(a_pair.x, b_pair.x, sum));
}
#else
float multiply_add(uint a, uint b, float sum) { return fma(uintBitsToFloat(a), uintBitsToFloat(b), sum); }
#endif
float begin_partial(float accumulator) { return accumulator; }
float flush_partial(float partial, float accumulator) { return partial; }
#endif
