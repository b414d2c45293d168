// e2m1 codes, the high half of each byte first, with an e4m3 scale for every 16.

#include "rows.glsl"
#include "tiled_scales.glsl"

struct OWN(Chunk) { uint word; uint scale; };

OWN(Chunk) OWN(fetch)(OWN(Row) row, uint k) {
    return OWN(Chunk)(load_bytes(OWN(address)(row, k / 2), 4).x, OWN(block_scale)(row, k / 16));
}

// The high half of each byte, moved to where e5m2 has the same fields. That leaves it 2^14 times too small.
vec4 OWN(high_codes)(uint word) { return floats(e5m2_pairs(word & 0x80808080u | word >> 3 & 0x0e0e0e0eu)); }

void OWN(decode)(OWN(Chunk) chunk, out float values[8]) {
    float scale = unpack_f16(e4m3_pairs(chunk.scale).x).x * (256.0 * 16384.0);
    interleave(OWN(high_codes)(chunk.word) * scale, OWN(high_codes)(chunk.word << 4) * scale, values);
}

EXACT_HALVES(OWN())
