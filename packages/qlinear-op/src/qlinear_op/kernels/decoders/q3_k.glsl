// Q3_K: 32 bytes of third bits; 64 bytes of two-bit codes; the low four bits (8 bytes) and high two bits (4 bytes) of
// a scale for every 16 elements; then their fp16 unit.

void OWN(load)(uint64_t block, uint run, uint at, inout OWN(Chunk) chunk) {
    chunk.scales.x = load_bytes(block + 108, 2).x;
    chunk.scales.y = load_bytes(block + (96 + run % 4 * 2 + at / 16), 1).x;
    chunk.scales.z = load_bytes(block + (104 + run % 2 * 2 + at / 16), 1).x;
    chunk.low = OWN(load_from_run)(block, 32 + run / 4 * 32, at);
    chunk.high = OWN(load_from_run)(block, 0, at);
}

OWN(Fields) OWN(fields)(uint run, uint at, OWN(Chunk) chunk) {
    uint scale = chunk.scales.y >> run / 4 * 4 & 15 | (chunk.scales.z >> run / 2 * 2 & 3) << 4;
    uvec2 codes = OWN(bits)(chunk.low, run % 4 * 2, 2) | OWN(bits)(chunk.high, run, 1) << 2;
    return OWN(Fields)(codes, 4.0, unpack_f16(chunk.scales.x).x * float(int(scale) - 32), 0.0);
}
