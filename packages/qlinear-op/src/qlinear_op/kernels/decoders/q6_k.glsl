// Q6_K: 128 bytes of low four bits; 64 bytes of high two bits; a signed byte of scale for every 16 elements; then their
// fp16 unit.

void OWN(load)(uint64_t block, uint at, inout OWN(Chunk) chunk) {
    chunk.scales.xy = uvec2(load_bytes(block + 208, 2).x, load_bytes(block + (192 + at / 16), 1).x);
    chunk.low = OWN(eight)(block + (at / 128 * 64 + at % 64));
    chunk.high = OWN(eight)(block + (128 + at / 128 * 32 + at % 32));
}

OWN(Fields) OWN(fields)(uint at, OWN(Chunk) chunk) {
    uvec2 codes = OWN(bits)(chunk.low, at / 64 % 2 * 4, 4) | OWN(bits)(chunk.high, at / 32 % 4 * 2, 2) << 4;
    return OWN(Fields)(codes, 32.0, unpack_f16(chunk.scales.x).x * float(decode_i8(chunk.scales.yy)), 0.0);
}
