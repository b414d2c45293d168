// One byte an element: e4m3, e5m2 or int8. PAIRS makes fp16 of them, and a value is that times FACTOR, plus OFFSET.

#include "rows.glsl"

struct OWN(Chunk) { uvec2 words; };

OWN(Chunk) OWN(fetch)(OWN(Row) row, uint k) { return OWN(Chunk)(load_bytes(OWN(address)(row, k), 8).xy); }

#if OWN(OFFSET) != 0
#define OWN(ADJUSTED)(x, Type) (x + Type(OWN(OFFSET)))
#elif OWN(FACTOR) != 1
#define OWN(ADJUSTED)(x, Type) (x * Type(OWN(FACTOR)))
#else
#define OWN(ADJUSTED)(x, Type) x
#endif

void OWN(decode)(OWN(Chunk) chunk, out float values[8]) {
    precise vec4 first = OWN(ADJUSTED)(floats(OWN(PAIRS)(chunk.words.x)), float);
    precise vec4 second = OWN(ADJUSTED)(floats(OWN(PAIRS)(chunk.words.y)), float);
    concatenate(first, second, values);
}

#if HALF == DTYPE_f16 && FP16_ARITHMETIC && FP16_SUBNORMALS
uvec4 OWN(halves)(OWN(Chunk) chunk) {
    uvec4 apart = uvec4(OWN(PAIRS)(chunk.words.x), OWN(PAIRS)(chunk.words.y));
    UNROLLED(i, 4) {
        precise f16vec2 pair = OWN(ADJUSTED)(unpackFloat2x16(apart[i]), float16_t);
        apart[i] = packFloat2x16(pair);
    }
    uvec2 even = apart.xz, odd = apart.yw;
    return uvec4(even & 0xffffu | odd << 16, even >> 16 | odd & 0xffff0000u).xzyw;
}
#else
EXACT_HALVES(OWN())
#endif
