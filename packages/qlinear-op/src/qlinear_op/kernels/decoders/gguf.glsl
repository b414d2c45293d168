// GGUF's rows are runs of blocks, each BLOCK elements in BLOCK_BYTES with its scales inside. The file LAYOUT says where:
// load() reads a chunk's bytes, and fields() turns them into codes, whose values are (code - zero) * scale + offset.

#include "rows.glsl"

// Eight bytes. Where blocks are only two-byte aligned, they come in the three words that they touch.
struct OWN(Bytes) { uvec3 words; bool misaligned; };

OWN(Bytes) OWN(load_eight)(uint64_t address) {
    if (OWN(BLOCK_BYTES) % 16 == 0) return OWN(Bytes)(load_bytes(address, 8).xyz, false);
    bool misaligned = OWN(BLOCK_BYTES) % 4 != 0 && (uint(address) & 2) != 0;
    Words words = Words(address & ~3ul);
    return OWN(Bytes)(uvec3(words.at[0], words.at[1], words.at[misaligned ? 2 : 1]), misaligned);
}

// The same for a run of 32 bytes that does not end its block. A thread's neighbouring chunks then share their loads.
OWN(Bytes) OWN(load_from_run)(uint64_t block, uint start, uint at) {
    Words words = Words((block & ~3ul) + (start + (at & 16)));
    uint first = at / 4 & 2;
    return OWN(Bytes)(uvec3(words.at[first], words.at[first + 1], words.at[first + 2]), (uint(block) & 2) != 0);
}

uvec2 OWN(bytes)(OWN(Bytes) loaded) { return loaded.misaligned ? loaded.words.xy >> 16 | loaded.words.yz << 16 : loaded.words.xy; }

// The same field of each byte.
uvec2 OWN(bits)(OWN(Bytes) loaded, uint first, uint count) {
    return OWN(bytes)(loaded) >> first & 0x01010101u * ((1u << count) - 1);
}

// A chunk starts `at` elements into one of its block's runs of 32. A layout leaves alone what it does not need.
struct OWN(Chunk) { uint run; uint at; uvec4 scales; OWN(Bytes) low; OWN(Bytes) high; };
struct OWN(Fields) { uvec2 codes; float zero; float scale; float offset; };

#include OWN(LAYOUT)

OWN(Chunk) OWN(fetch)(OWN(Row) row, uint k) {
    OWN(Chunk) chunk;
    chunk.run = k % OWN(BLOCK) / 32;
    chunk.at = k % 32;
    OWN(load)(OWN(address)(row, k / OWN(BLOCK) * OWN(BLOCK_BYTES)), chunk.run, chunk.at, chunk);
    return chunk;
}

void OWN(decode)(OWN(Chunk) chunk, out float values[8]) {
    OWN(Fields) fields = OWN(fields)(chunk.run, chunk.at, chunk);
    float scale = fields.scale, least = fields.offset - fields.zero * scale;  // no product here has more than 24 bits
    concatenate(scaled_integers(fields.codes.x, scale, least), scaled_integers(fields.codes.y, scale, least), values);
}

HALVES_BY_DECODING(OWN())
