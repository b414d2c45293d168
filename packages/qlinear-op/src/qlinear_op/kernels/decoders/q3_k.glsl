// Q3_K: 32 bytes of third bits; 64 bytes of two-bit codes; the low four bits (8 bytes) and high two bits (4 bytes) of
// a scale for every 16 elements; then their fp16 unit.

void OWN(load)(uint64_t block, uint at, inout OWN(Chunk) chunk) {
    chunk.scales.x = load_bytes(block + 108, 2).x;
    chunk.scales.y = load_bytes(block + (96 + at / 16 % 8), 1).x;
    chunk.scales.z = load_bytes(block + (104 + at / 16 % 4), 1).x;
    chunk.low = OWN(eight)(block + (32 + at / 128 * 32 + at % 32));
    chunk.high = OWN(eight)(block + at % 32);
}

OWN(Fields) OWN(fields)(uint at, OWN(Chunk) chunk) {
    uint scale = chunk.scales.y >> at / 128 * 4 & 15 | (chunk.scales.z >> at / 64 * 2 & 3) << 4;
    uvec2 codes = OWN(bits)(chunk.low, at / 32 % 4 * 2, 2) | OWN(bits)(chunk.high, at / 32, 1) << 2;
    return OWN(Fields)(codes, 4.0, unpack_f16(chunk.scales.x).x * float(int(scale) - 32), 0.0);
}
