// Q6_K: 128 bytes of low four bits; 64 bytes of high two bits; a signed byte of scale for every 16 elements; then their
// fp16 unit.

void OWN(load)(uint64_t block, uint run, uint at, inout OWN(Chunk) chunk) {
    chunk.scales.xy = uvec2(load_bytes(block + 208, 2).x, load_bytes(block + (192 + run * 2 + at / 16), 1).x);
    chunk.low = OWN(load_from_run)(block, run / 4 * 64 + run % 2 * 32, at);
    chunk.high = OWN(load_from_run)(block, 128 + run / 4 * 32, at);
}

OWN(Fields) OWN(fields)(uint run, uint at, OWN(Chunk) chunk) {
    uvec2 codes = OWN(bits)(chunk.low, run / 2 % 2 * 4, 4) | OWN(bits)(chunk.high, run % 4 * 2, 2) << 4;
    return OWN(Fields)(codes, 32.0, unpack_f16(chunk.scales.x).x * float(decode_i8(chunk.scales.yy)), 0.0);
}
