// Rounding to int8 without a conversion instruction, which many cards run at a fraction of their speed.

const float SMALLEST_MAXIMUM = 1e-36;  // the least that a scale is made for: 127 over it is still finite
const float ROUNDER = 12582912.0;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits

uint low_bytes(vec4 rounded) {
    uvec4 bits = floatBitsToUint(rounded);
    return bitfieldInsert(bitfieldInsert(bits.x, bits.y, 8, 8), bitfieldInsert(bits.z, bits.w, 8, 8), 16, 16);
}

uint pack_codes(vec4 x, float inverse) {
    precise vec4 rounded = fma(x, vec4(inverse), vec4(ROUNDER));
    return low_bytes(rounded);
}
