// Loads and stores by address. Nothing checks them, so callers keep within their tensors.
// An element travels as its bits in a uvec2. `size` is always a literal, so each branch on it folds away.

#define DECLARE_ARRAY(Name, Element, alignment) \
    layout(buffer_reference, std430, buffer_reference_align = alignment) readonly buffer Name { Element at[]; }; \
    layout(buffer_reference, std430, buffer_reference_align = alignment) writeonly buffer Name##Out { Element at[]; };
DECLARE_ARRAY(Bytes, uint8_t, 1)
DECLARE_ARRAY(Shorts, uint16_t, 2)
DECLARE_ARRAY(Words, uint, 4)
DECLARE_ARRAY(WordPairs, uvec2, 8)
DECLARE_ARRAY(WordQuads, uvec4, 16)

// Drivers may compute an array's offset in 32 bits, which a tensor of 4 GiB would wrap.
uint64_t element(uint64_t base, uint offset, uint size) { return base + uint64_t(offset) * uint64_t(size); }

// `bytes` is a power of two up to 16, and divides the address.
uvec4 load_bytes(uint64_t address, uint bytes) {
    if (bytes == 16) return WordQuads(address).at[0];
    if (bytes == 8) return uvec4(WordPairs(address).at[0], 0, 0);
    if (bytes == 4) return uvec4(Words(address).at[0], 0, 0, 0);
    return uvec4(bytes == 2 ? uint(Shorts(address).at[0]) : uint(Bytes(address).at[0]), 0, 0, 0);
}

void store_bytes(uint64_t address, uint bytes, uvec4 words) {
    if (bytes == 16) WordQuadsOut(address).at[0] = words;
    else if (bytes == 8) WordPairsOut(address).at[0] = words.xy;
    else if (bytes == 4) WordsOut(address).at[0] = words.x;
    else if (bytes == 2) ShortsOut(address).at[0] = uint16_t(words.x);
    else BytesOut(address).at[0] = uint8_t(words.x);
}

uvec2 load_element(uint64_t base, uint offset, uint size) { return load_bytes(element(base, offset, size), size).xy; }

void store_element(uint64_t base, uint offset, uint size, uvec2 bits) {
    store_bytes(element(base, offset, size), size, uvec4(bits, 0, 0));
}

void load_adjacent(uint64_t address, uint size, out uvec2 bits[WIDTH]) {
    uvec4 words;
    UNROLLED(lane, WIDTH) {
        uint byte = lane * size % 16;
        if (byte == 0) words = load_bytes(address + lane * size, min(16, WIDTH * size));
        uint low = words[byte / 4] >> byte % 4 * 8;
        bits[lane] = size >= 4 ? uvec2(low, words[byte / 4 | 1]) : uvec2(low & (1u << size % 4 * 8) - 1, 0);
    }
}

// Bits beyond an element's size must be clear.
void store_adjacent(uint64_t address, uint size, uvec2 bits[WIDTH]) {
    uvec4 words;
    UNROLLED(lane, WIDTH) {
        uint byte = lane * size % 16;
        if (byte == 0) words = uvec4(0);
        words[byte / 4] |= bits[lane].x << byte % 4 * 8;
        if (size == 8) words[byte / 4 | 1] = bits[lane].y;
        if (byte + size == min(16, WIDTH * size)) store_bytes(address + (lane * size - byte), byte + size, words);
    }
}

// How the WIDTH elements from `position` lie in the argument `name`.
#define LOAD_ADJACENT(name, size, bits) \
    load_adjacent(element(args.name, locate(args.name##_index, position), size), size, bits);
#define LOAD_REPEATED(name, size, bits) \
    bits[0] = load_element(args.name, locate(args.name##_index, position), size); \
    UNROLLED(lane, WIDTH) bits[lane] = bits[0];
#define LOAD_SCATTERED(name, size, bits) \
    UNROLLED(lane, WIDTH) bits[lane] = load_element(args.name, locate(args.name##_index, position + lane), size);
#define STORE_ADJACENT(name, size) \
    store_adjacent(element(args.name, locate(args.name##_index, position), size), size, bits);
#define STORE_SCATTERED(name, size) \
    UNROLLED(lane, WIDTH) store_element(args.name, locate(args.name##_index, position + lane), size, bits[lane]);
#define STORE_REPEATED STORE_SCATTERED

#define DECLARE_READ(name, size, access, dtype, Value) \
    Value read_##name##_at(uint offset) { return decode_##dtype(load_element(args.name, offset, size)); } \
    Value read_##name(uint position) { return read_##name##_at(locate(args.name##_index, position)); } \
    void read_##name(uint position, out Value values[WIDTH]) { \
        uvec2 bits[WIDTH]; \
        LOAD_##access(name, size, bits) \
        UNROLLED(lane, WIDTH) values[lane] = decode_##dtype(bits[lane]); \
    }
#define DECLARE_WRITE(name, size, access, dtype, Value) \
    void write_##name##_at(uint offset, Value value) { \
        store_element(args.name, offset, size, encode_##dtype(value)); \
    } \
    void write_##name(uint position, Value value) { write_##name##_at(locate(args.name##_index, position), value); }

// The host raises IndexError at its next read.
void report_fault(uint64_t fault) { WordsOut(fault).at[0] = 1; }
