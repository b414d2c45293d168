// What decoders share: words of four codes as numbers. Eight-bit formats become fp16 by bit arithmetic, in two pairs:
// the even bytes of a word, then the odd ones.

#ifndef CODES_GLSL
#define CODES_GLSL

uvec2 e5m2_pairs(uint word) { return uvec2(word << 8, word) & 0xff00ff00u; }

// Each is 1/256 of its value. The carry out of the NaN code fills the exponent.
uvec2 e4m3_pairs(uint word) {
    uint magnitudes = word & 0x7f7f7f7fu;
    magnitudes |= magnitudes + 0x01010101u & 0x80808080u;
    return uvec2(magnitudes << 7, magnitudes >> 1) & 0x7f807f80u | uvec2(word << 8, word) & 0x80008000u;
}

// Each is 1152 more than its value.
uvec2 i8_pairs(uint word) { return uvec2(word, word >> 8) & 0x00ff00ffu ^ 0x64806480u; }

vec4 floats(uvec2 pairs) { return vec4(unpack_f16(pairs.x), unpack_f16(pairs.y)).xzyw; }

// Four unsigned bytes. AMD's cards convert one in a single instruction.
vec4 integers(uint word) { return vec4(word & 255, word >> 8 & 255, word >> 16 & 255, word >> 24); }

// The same, times `scale`, plus `offset`. As subnormals of fp16, bytes are 2^24 times too small.
vec4 scaled_integers(uint word, float scale, float offset) {
#if SLOW_INTEGER_CONVERSION
    return fma(floats(uvec2(word, word >> 8) & 0x00ff00ffu), vec4(scale * 16777216.0), vec4(offset));
#else
    return fma(integers(word), vec4(scale), vec4(offset));
#endif
}

void concatenate(vec4 first, vec4 second, out float values[8]) {
    UNROLLED(i, 4) {
        values[i] = first[i];
        values[i + 4] = second[i];
    }
}

void interleave(vec4 even, vec4 odd, out float values[8]) {
    concatenate(vec4(even.x, odd.x, even.y, odd.y), vec4(even.z, odd.z, even.w, odd.w), values);
}

// For values that the 16-bit type holds exactly, which need no rounding.
uint pack_exact(vec2 pair) {
    return HALF == DTYPE_bf16 ? floatBitsToUint(pair.x) >> 16 | floatBitsToUint(pair.y) : packHalf2x16(pair);
}
#define EXACT_HALVES(own) HALVES_BY(own, pack_exact)

#endif
