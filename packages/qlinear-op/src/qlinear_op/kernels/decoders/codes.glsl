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

void concatenate(vec4 first, vec4 second, out float values[8]) {
    UNROLLED(i, 4) {
        values[i] = first[i];
        values[i + 4] = second[i];
    }
}

void interleave(vec4 even, vec4 odd, out float values[8]) {
    concatenate(vec4(even.x, odd.x, even.y, odd.y), vec4(even.z, odd.z, even.w, odd.w), values);
}

// For values that bf16 holds exactly, which need no rounding.
uvec4 exact_bf16(float values[8]) {
    uvec4 pairs;
    UNROLLED(i, 4) pairs[i] = floatBitsToUint(values[2 * i]) >> 16 | floatBitsToUint(values[2 * i + 1]);
    return pairs;
}

// The same for either 16-bit type, as a loader's halves().
#define EXACT_HALVES(own) \
    uvec4 own##halves(own##Chunk chunk) { \
        float values[8]; \
        own##decode(chunk, values); \
        uvec4 pairs; \
        UNROLLED(i, 4) pairs[i] = packHalf2x16(vec2(values[2 * i], values[2 * i + 1])); \
        return HALF == DTYPE_bf16 ? exact_bf16(values) : pairs; \
    }

#endif
