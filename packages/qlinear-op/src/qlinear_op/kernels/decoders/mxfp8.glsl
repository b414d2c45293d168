// e4m3 codes, with a power of two for every 32.

#include "rows.glsl"
#include "tiled_scales.glsl"

struct OWN(Chunk) { uvec2 words; uint exponent; };

OWN(Chunk) OWN(fetch)(OWN(Row) row, uint k) {
    return OWN(Chunk)(load_bytes(OWN(address)(row, k), 8).xy, OWN(block_scale)(row, k / 32));
}

void OWN(decode)(OWN(Chunk) chunk, out float values[8]) {
    float scale = uintBitsToFloat(chunk.exponent << 23);
    precise vec4 first = floats(e4m3_pairs(chunk.words.x)) * 256.0 * scale;
    precise vec4 second = floats(e4m3_pairs(chunk.words.y)) * 256.0 * scale;
    concatenate(first, second, values);
}

#if HALF == DTYPE_bf16
EXACT_HALVES(OWN())
#else
HALVES_BY_DECODING(OWN())
#endif
