// GGUF's rows are runs of blocks, each BLOCK elements in BLOCK_BYTES with its scales inside. The file LAYOUT says where:
// load() reads a chunk's bytes, and fields() turns them into codes, whose values are (code - zero) * scale + offset.

#include "rows.glsl"

// Eight bytes. Where blocks are only two-byte aligned, they come in the three words that they touch.
struct OWN(Eight) { uvec3 words; bool astride; };

OWN(Eight) OWN(eight)(uint64_t address) {
    if (OWN(BLOCK_BYTES) % 16 == 0) return OWN(Eight)(load_bytes(address, 8).xyz, false);
    bool astride = OWN(BLOCK_BYTES) % 4 != 0 && (uint(address) & 2) != 0;
    Words words = Words(address & ~3ul);
    return OWN(Eight)(uvec3(words.at[0], words.at[1], astride ? words.at[2] : 0), astride);
}

uvec2 OWN(bytes)(OWN(Eight) eight) { return eight.astride ? eight.words.xy >> 16 | eight.words.yz << 16 : eight.words.xy; }

// The same field of each byte.
uvec2 OWN(bits)(OWN(Eight) eight, uint first, uint count) {
    return OWN(bytes)(eight) >> first & 0x01010101u * ((1u << count) - 1);
}

// `at` is its first element's place in the block. A layout leaves alone what it does not need.
struct OWN(Chunk) { uint at; uvec4 scales; OWN(Eight) low; OWN(Eight) high; };
struct OWN(Fields) { uvec2 codes; float zero; float scale; float offset; };

#include b_LAYOUT

OWN(Chunk) OWN(fetch)(OWN(Row) row, uint k) {
    OWN(Chunk) chunk;
    chunk.at = k % OWN(BLOCK);
    OWN(load)(OWN(address)(row, k / OWN(BLOCK) * OWN(BLOCK_BYTES)), chunk.at, chunk);
    return chunk;
}

void OWN(decode)(OWN(Chunk) chunk, out float values[8]) {
    OWN(Fields) fields = OWN(fields)(chunk.at, chunk);
    vec4 first = integers(fields.codes.x, fields.zero), second = integers(fields.codes.y, fields.zero);
    concatenate(first * fields.scale + fields.offset, second * fields.scale + fields.offset, values);
}

HALVES_BY_DECODING(OWN())
