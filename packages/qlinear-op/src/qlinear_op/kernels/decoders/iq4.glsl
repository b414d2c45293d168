// IQ4_NL and IQ4_XS: an fp16 scale; for IQ4_XS the high two bits (2 bytes) and low four bits (4 bytes) of a factor for
// each run; then 16 bytes for each run, whose low halves are its first 16 codes. A code picks one of 16 uneven levels.

const bool OWN(HAS_FACTORS) = OWN(BLOCK) == 256;

void OWN(load)(uint64_t block, uint run, uint at, inout OWN(Chunk) chunk) {
    chunk.scales = load_bytes(block, OWN(HAS_FACTORS) ? 8 : 2);
    chunk.low = OWN(load_eight)(block + ((OWN(HAS_FACTORS) ? 8 : 2) + run * 16 + at % 16));
}

// Looks up four codes at once, a byte each: every bit of the code chooses between the halves of what is left of the
// table. The levels come out 128 too large.
uint OWN(levels)(uint codes) {
    const int LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    uint left[16];
    UNROLLED(i, 16) left[i] = uint(LEVELS[i] + 128) * 0x01010101u;
    UNROLLED(bit, 4) {
        uint is_set = (codes >> bit & 0x01010101u) * 255;
        UNROLLED(i, 8) if (i < 8 >> bit) left[i] = left[2 * i] & ~is_set | left[2 * i + 1] & is_set;
    }
    return left[0];
}

OWN(Fields) OWN(fields)(uint run, uint at, OWN(Chunk) chunk) {
    uvec2 codes = OWN(bits)(chunk.low, at / 16 * 4, 4);
    uint factor = chunk.scales.y >> run * 4 & 15 | (chunk.scales.x >> 16 + run * 2 & 3) << 4;
    float scale = unpack_f16(chunk.scales.x).x * (OWN(HAS_FACTORS) ? float(int(factor) - 32) : 1.0);
    return OWN(Fields)(uvec2(OWN(levels)(codes.x), OWN(levels)(codes.y)), 128.0, scale, 0.0);
}
