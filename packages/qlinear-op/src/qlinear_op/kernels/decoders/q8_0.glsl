// Q8_0: an fp16 scale, then 32 signed bytes.

void OWN(load)(uint64_t block, uint run, uint at, inout OWN(Chunk) chunk) {
    chunk.scales.x = load_bytes(block, 2).x;
    chunk.low = OWN(load_eight)(block + 2 + at);
}

OWN(Fields) OWN(fields)(uint run, uint at, OWN(Chunk) chunk) {
    return OWN(Fields)(OWN(bytes)(chunk.low) ^ 0x80808080u, 128.0, unpack_f16(chunk.scales.x).x, 0.0);
}
