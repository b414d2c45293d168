// Each thread stores one value in the element that it picks or, with COMBINE, merges it in atomically.

#include "picks.glsl"

#ifdef COMBINE
layout(buffer_reference, std430, buffer_reference_align = 4) coherent buffer Contested { uint words[]; };

void merge(uint64_t address, Total b) {
    Contested memory = Contested(address & ~3ul);
#if SIZE == 8
    // An integer sum, which can be carried from word to word.
    uvec2 halves = unpackUint2x32(uint64_t(b));
    uint low = atomicAdd(memory.words[0], halves.x);
    atomicAdd(memory.words[1], halves.y + uint(low + halves.x < low));
#else
    uint shift = uint(address) % 4 * 8, mask = ~0u >> 32 - 8 * SIZE, found = memory.words[0], expected;
    do {
        expected = found;
        Total a = TO_TOTAL(DECODE(uvec2(expected >> shift & mask, 0)));
        found = atomicCompSwap(memory.words[0], expected, expected & ~(mask << shift) | ENCODE(COMBINE).x << shift);
    } while (found != expected);
#endif
}
#endif

void main() {
    uint position = group * THREADS + thread, offset;
    if (position >= args.count || !pick(position, offset)) return;
#ifdef COMBINE
    merge(element(args.target, offset, SIZE), TO_TOTAL(read_values(position)));
#else
    write_target_at(offset, read_values(position));
#endif
}
