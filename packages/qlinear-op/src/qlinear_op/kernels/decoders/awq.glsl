// Four-bit codes, the low half of each byte first: (code - 8) * scale + zero. Scales and zeros are [group][row].

#include "rows.glsl"

struct OWN(Chunk) { uint word; uvec2 scale; uvec2 zero; };

OWN(Chunk) OWN(fetch)(OWN(Row) row, uint k) {
    uint at = quotient(k, args.OWN(group)) * args.OWN(rows) + row.number;
    uvec2 scale = load_element(args.OWN(scales), at, OWN(SIZE)), zero = load_element(args.OWN(zeros), at, OWN(SIZE));
    return OWN(Chunk)(load_bytes(OWN(address)(row, k / 2), 4).x, scale, zero);
}

void OWN(decode)(OWN(Chunk) chunk, out float values[8]) {
    float scale = OWN(DECODE)(chunk.scale), zero = OWN(DECODE)(chunk.zero);
    vec4 even = integers(chunk.word & 0x0f0f0f0fu) - 8.0, odd = integers(chunk.word >> 4 & 0x0f0f0f0fu) - 8.0;
    interleave(even * scale + zero, odd * scale + zero, values);
}

HALVES_BY_DECODING(OWN())
