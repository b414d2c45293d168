// The part of a loader that does not depend on where its elements lie: chunks of a plain dtype.

struct OWN(Chunk) { uvec4 words[(OWN(SIZE) + 1) / 2]; };

OWN(Chunk) OWN(zeros)() {
    OWN(Chunk) chunk;
    UNROLLED(i, (OWN(SIZE) + 1) / 2) chunk.words[i] = uvec4(0);
    return chunk;
}

OWN(Chunk) OWN(load_aligned)(uint offset) {
    uint64_t address = element(args.OWN(base), offset, OWN(SIZE));
    OWN(Chunk) chunk;
    UNROLLED(i, (OWN(SIZE) + 1) / 2) chunk.words[i] = load_bytes(address + 16 * i, min(16, 8 * OWN(SIZE)));
    return chunk;
}

void OWN(load_one)(inout OWN(Chunk) chunk, uint lane, uint offset) {
    uint byte = lane * OWN(SIZE);
    chunk.words[byte / 16][byte / 4 % 4] |= load_element(args.OWN(base), offset, OWN(SIZE)).x << byte % 4 * 8;
}

void OWN(decode)(OWN(Chunk) chunk, out float values[8]) {
    UNROLLED(lane, 8) {
        uint byte = lane * OWN(SIZE), word = chunk.words[byte / 16][byte / 4 % 4];
        if (OWN(DTYPE) == DTYPE_f16) values[lane] = unpack_f16(word)[lane % 2];
        else if (OWN(DTYPE) == DTYPE_bf16) values[lane] = unpack_bf16(word)[lane % 2];
        else values[lane] = float(OWN(DECODE)(uvec2(bitfieldExtract(word, int(byte % 4 * 8), 8 * OWN(SIZE)), 0)));
    }
}

#if OWN(DTYPE) == HALF
uvec4 OWN(halves)(OWN(Chunk) chunk) { return chunk.words[0]; }
#else
HALVES_BY_DECODING(OWN())
#endif
