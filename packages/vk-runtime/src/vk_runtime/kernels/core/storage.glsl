// Each dtype's bits to and from the type in which it is computed. Narrowing rounds to nearest even, as PyTorch does.

const uint INFINITY_BITS = 0x7f800000u;
#define INFINITY uintBitsToFloat(INFINITY_BITS)
#define NAN uintBitsToFloat(0x7fc00000u)
const float LARGEST_FLOAT = 3.402823466e38;

// By bits, as a driver may fold isnan() and isinf() to false.
uint magnitude_bits(float x) { return floatBitsToUint(x) & 0x7fffffffu; }
bool is_nan(float x) { return magnitude_bits(x) > INFINITY_BITS; }
bool is_finite(float x) { return magnitude_bits(x) < INFINITY_BITS; }

// Branch-free: both values are computed first. glslang would turn `?:` around a function call into a branch.
uint select(bool condition, uint chosen, uint otherwise) { return condition ? chosen : otherwise; }

// The unsigned code of |x| in a narrower float, not yet limited to its range.
uint narrow(float x, uint mantissa, uint bias) {
    uint bits = magnitude_bits(x), dropped = 23 - mantissa;
    // Below the normal range, adding a number whose last place is the smallest subnormal does the rounding.
    uint magic = 128 - bias + dropped << 23;
    precise float sum = uintBitsToFloat(bits) + uintBitsToFloat(magic);
    uint normal = bits - (127 - bias << 23) + (1u << dropped - 1) - 1 + (bits >> dropped & 1) >> dropped;
    return select(bits < 128 - bias << 23, floatBitsToUint(sum) - magic, normal);
}

// Compilers drop a conversion that is undone at once, rounding and all. To stop them, this ORs in gl_WorkGroupID.y,
// which is zero in every dispatch of ours but which they cannot know.
uvec2 opaque(uvec2 bits) { return uvec2(bits.x | gl_WorkGroupID.y, bits.y); }

vec2 unpack_f16(uint pair) { return unpackHalf2x16(pair); }
vec2 unpack_bf16(uint pair) { return uintBitsToFloat(uvec2(pair << 16, pair & 0xffff0000u)); }

float decode_f32(uvec2 bits) { return uintBitsToFloat(bits.x); }
float decode_f16(uvec2 bits) { return unpack_f16(bits.x).x; }
float decode_bf16(uvec2 bits) { return unpack_bf16(bits.x).x; }
float decode_e5m2(uvec2 bits) { return unpack_f16(bits.x << 8).x; }
float decode_e4m3(uvec2 bits) {
    return (bits.x & 0x7f) == 0x7f ? NAN : 256.0 * unpack_f16((bits.x & 0x80) << 8 | (bits.x & 0x7f) << 7).x;
}

uvec2 encode_f32(float x) { return uvec2(floatBitsToUint(x), 0); }
uvec2 encode_bf16(float x) {
    uint bits = floatBitsToUint(x);
    return uvec2(select(is_nan(x), 0x7fc0, bits + 0x7fff + (bits >> 16 & 1) >> 16), 0);
}
uvec2 encode_e5m2(float x) {
    return uvec2(floatBitsToUint(x) >> 24 & 0x80 | select(is_nan(x), 0x7f, min(narrow(x, 2, 15), 0x7c)), 0);
}
uvec2 encode_e4m3(float x) {
    return uvec2(floatBitsToUint(x) >> 24 & 0x80 | select(is_nan(x), 0x7f, min(narrow(x, 3, 7), E4M3_OVERFLOW)), 0);
}
#if FP16_ROUNDING
uint pack_f16(vec2 pair) { return packFloat2x16(f16vec2(pair)); }
uvec2 encode_f16(float x) { return uvec2(pack_f16(vec2(x, 0.0)), 0); }
#else
uvec2 encode_f16(float x) {
    return uvec2(floatBitsToUint(x) >> 16 & 0x8000 | select(is_nan(x), 0x7e00, min(narrow(x, 10, 15), 0x7c00)), 0);
}
uint pack_f16(vec2 pair) { return encode_f16(pair.x).x | encode_f16(pair.y).x << 16; }
#endif
uint pack_bf16(vec2 pair) { return encode_bf16(pair.x).x | encode_bf16(pair.y).x << 16; }

bool decode_bool(uvec2 bits) { return bits.x != 0; }
int decode_u8(uvec2 bits) { return int(bits.x); }
int decode_u16(uvec2 bits) { return int(bits.x); }
int decode_i8(uvec2 bits) { return int(bits.x << 24) >> 24; }
int decode_i16(uvec2 bits) { return int(bits.x << 16) >> 16; }
int decode_i32(uvec2 bits) { return int(bits.x); }
int64_t decode_u32(uvec2 bits) { return int64_t(bits.x); }
int64_t decode_i64(uvec2 bits) { return int64_t(packUint2x32(bits)); }
vec2 decode_c64(uvec2 bits) { return uintBitsToFloat(bits); }

uvec2 encode_bool(bool x) { return uvec2(x, 0); }
uvec2 encode_u8(int x) { return uvec2(x & 0xff, 0); }
uvec2 encode_u16(int x) { return uvec2(x & 0xffff, 0); }
uvec2 encode_i8(int x) { return encode_u8(x); }
uvec2 encode_i16(int x) { return encode_u16(x); }
uvec2 encode_i32(int x) { return uvec2(x, 0); }
uvec2 encode_u32(int64_t x) { return uvec2(uint(x), 0); }
uvec2 encode_i64(int64_t x) { return unpackUint2x32(uint64_t(x)); }
uvec2 encode_c64(vec2 x) { return floatBitsToUint(x); }

#define DECLARE_CONVERSIONS(From) \
    bool to_bool(From x) { return x != From(0); } \
    int to_int(From x) { return int(x); } \
    int64_t to_int64_t(From x) { return int64_t(x); } \
    float to_float(From x) { return float(x); } \
    vec2 to_vec2(From x) { return vec2(float(x), 0.0); }
DECLARE_CONVERSIONS(bool)
DECLARE_CONVERSIONS(int)
DECLARE_CONVERSIONS(int64_t)
DECLARE_CONVERSIONS(float)
bool to_bool(vec2 x) { return x != vec2(0.0); }
int to_int(vec2 x) { return int(x.x); }
int64_t to_int64_t(vec2 x) { return int64_t(x.x); }
float to_float(vec2 x) { return x.x; }
vec2 to_vec2(vec2 x) { return x; }
