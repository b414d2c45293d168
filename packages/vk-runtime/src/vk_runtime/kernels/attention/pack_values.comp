// Quantises V to int8 for flash attention on dot4. A thread takes one column of a group of GROUP_KEYS keys.
//
// A group becomes GROUP_ROWS rows of words. In the first ones a word holds the codes of four keys. Then comes 128 times
// the sum of the codes, which makes good that P is stored 128 too small, and last the scale.

#include "../core/int8_codes.glsl"

void main() {
    uint key_group = group * THREADS + thread, column = fast_divmod(key_group, args.columns), head = key_group;
    if (key_group >= args.groups) return;
    uint first_key = fast_divmod(head, args.head_groups) * GROUP_KEYS;
    uint start = locate(args.heads, head) + min(column, args.size - 1) * args.strides[1];

    vec4 held[GROUP_KEYS / 4];
    uint largest = floatBitsToUint(SMALLEST_MAXIMUM);  // by bits, so that a NaN stays
    UNROLLED(word, GROUP_KEYS / 4) UNROLLED(e, 4) {
        held[word][e] = read_values_at(start + min(first_key + 4 * word + e, args.keys - 1) * args.strides[0]);
        largest = max(largest, magnitude_bits(held[word][e]));
    }

    uint first = key_group * GROUP_ROWS * args.columns.value + column;
    int sum = 0;
    UNROLLED(word, GROUP_KEYS / 4) {
        int codes = int(pack_codes(held[word], 127.0 / uintBitsToFloat(largest)));
        UNROLLED(e, 4) sum += bitfieldExtract(codes, 8 * int(e), 8);
        write_packed_at(first + word * args.columns.value, codes);
    }
    write_packed_at(first + (GROUP_ROWS - 2) * args.columns.value, 128 * sum);
    write_packed_at(first + (GROUP_ROWS - 1) * args.columns.value, floatBitsToInt(uintBitsToFloat(largest) / 127.0));
}
