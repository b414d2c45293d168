// Q2_K: 16 bytes of four-bit scales and minima, one for every 16 elements; 64 bytes of two-bit codes; then the fp16
// units of the scales and of the minima.

void OWN(load)(uint64_t block, uint run, uint at, inout OWN(Chunk) chunk) {
    chunk.scales.xy = uvec2(load_bytes(block + 80, 4).x, load_bytes(block + (run * 2 + at / 16), 1).x);
    chunk.low = OWN(load_eight)(block + (16 + run / 4 * 32 + at));
}

OWN(Fields) OWN(fields)(uint run, uint at, OWN(Chunk) chunk) {
    vec2 scales = unpack_f16(chunk.scales.x) * vec2(chunk.scales.y & 15, chunk.scales.y >> 4);
    return OWN(Fields)(OWN(bits)(chunk.low, run % 4 * 2, 2), 0.0, scales.x, -scales.y);
}
