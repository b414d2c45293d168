// Q4_K and Q5_K: the fp16 units of the scales and of the minima; 12 bytes with six bits of each for every 32 elements;
// 32 bytes of fifth bits (Q5_K); then 128 bytes of four-bit codes.

const bool OWN(HAS_FIFTH) = OWN(BLOCK_BYTES) == 176;

void OWN(load)(uint64_t block, uint run, uint at, inout OWN(Chunk) chunk) {
    chunk.scales = load_bytes(block, 16);
    chunk.low = OWN(load_eight)(block + (OWN(BLOCK_BYTES) - 128 + run / 2 * 32 + at));
    if (OWN(HAS_FIFTH)) chunk.high = OWN(load_eight)(block + (16 + at));
}

OWN(Fields) OWN(fields)(uint run, uint at, OWN(Chunk) chunk) {
    // The first four groups have the low six bits of a byte each. The others have the spare two and a half byte.
    uvec3 bytes = chunk.scales.yzw >> run % 4 * 8;
    uvec2 steps = run < 4 ? bytes.xy & 63 : uvec2(bytes.z, bytes.z >> 4) & 15 | bytes.xy >> 2 & 48;
    vec2 scales = unpack_f16(chunk.scales.x) * vec2(steps);
    uvec2 codes = OWN(bits)(chunk.low, run % 2 * 4, 4);
    if (OWN(HAS_FIFTH)) codes |= OWN(bits)(chunk.high, run, 1) << 4;
    return OWN(Fields)(codes, 0.0, scales.x, -scales.y);
}
