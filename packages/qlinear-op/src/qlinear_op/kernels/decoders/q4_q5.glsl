// Q4_0, Q4_1, Q5_0 and Q5_1: an fp16 scale, an fp16 offset (_1), a word of fifth bits (Q5), then 16 bytes whose low
// halves are the first 16 elements and whose high halves are the rest.

const bool OWN(HAS_OFFSET) = OWN(BLOCK_BYTES) % 4 == 0, OWN(HAS_FIFTH) = OWN(BLOCK_BYTES) >= 22;

void OWN(load)(uint64_t block, uint run, uint at, inout OWN(Chunk) chunk) {
    chunk.scales.x = load_bytes(block, OWN(HAS_OFFSET) ? 4 : 2).x;
    chunk.scales.y = OWN(HAS_FIFTH) ? load_bytes(block + (OWN(BLOCK_BYTES) - 20 + at / 8), 1).x : 0;
    chunk.low = OWN(load_eight)(block + (OWN(BLOCK_BYTES) - 16 + at % 16));
}

OWN(Fields) OWN(fields)(uint run, uint at, OWN(Chunk) chunk) {
    // The product repeats four bits seven places apart, which brings each to the fifth place of its own byte.
    uvec2 fifths = uvec2(chunk.scales.y & 15, chunk.scales.y >> 4) * 0x02040810u & 0x10101010u;
    vec2 scales = unpack_f16(chunk.scales.x);
    float zero = OWN(HAS_OFFSET) ? 0.0 : OWN(HAS_FIFTH) ? 16.0 : 8.0;
    return OWN(Fields)(OWN(bits)(chunk.low, at / 16 * 4, 4) | fifths, zero, scales.x, scales.y);
}
