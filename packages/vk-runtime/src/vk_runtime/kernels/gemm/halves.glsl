// The 16-bit type that matrix cores and dot2 take, as the definition HALF names it.

#define DTYPE_f16 1
#define DTYPE_bf16 2
#define DTYPE_f32 3
#define DTYPE_e4m3 4
#define DTYPE_e5m2 5
#define DTYPE_i8 6

// A fetched chunk as the words that such an engine, or an int8 one, multiplies.
#if INT8
#define OPERAND_WORDS(loader, fetched) loader##_bytes(fetched)
#else
#define OPERAND_WORDS(loader, fetched) loader##_halves(fetched)
#endif

uint pack_half(vec2 pair) { return HALF == DTYPE_bf16 ? pack_bf16(pair) : pack_f16(pair); }

#define HALVES_BY(own, pack) \
    uvec4 own##halves(own##Chunk chunk) { \
        float values[8]; \
        own##decode(chunk, values); \
        uvec4 pairs; \
        UNROLLED(i, 4) pairs[i] = pack(vec2(values[2 * i], values[2 * i + 1])); \
        return pairs; \
    }
#define HALVES_BY_DECODING(own) HALVES_BY(own, pack_half)
