// Multiplies each group of 4^STAGES elements of a row by the regular Hadamard matrix, and quantises the row to int8.
// The codes are written as words, and the scales go to the epilogue.
//
// LANES threads share a row and hold all of it in registers, as ROUNDS segments of four vec4 each. The matrix is a
// Kronecker power of a 4x4 one, so each stage mixes the elements whose positions differ in one base-4 digit. The first
// two stages stay inside a segment. Before each later one, threads exchange their vec4s through shared memory.

#include "../core/int8_codes.glsl"
#include HALVES
#include SOURCE_LOADER as source
#include MEAN_LOADER as mean

const uint ROWS = THREADS / LANES, LAST_DIGIT = max(STAGES, 2) - 2;
// Values are shrunk by this first, so that neither their sums nor the reciprocal of the largest can leave fp32's range.
const float HEADROOM = float(4 << 2 * STAGES);

shared vec4 exchanged[STAGES > 2 ? THREADS * 4 : 1];
shared uint maxima[ROWS / ROWS_PER_SCALE];

// Which of the workgroup's vec4s is a thread's i-th, when the four that it holds differ in this digit.
uint place_of(uint digit, uint i) {
    uint low = thread & (1u << 2 * digit) - 1;
    return thread - low << 2 | i << 2 * digit | low;
}

// Keeps each of those patterns free of bank conflicts.
uint swizzled(uint place) { return place ^ place >> 3 & 1 ^ (place >> 4 & 1) * 6; }

// The 4x4 matrix, unnormalised: each element becomes the sum of the four, less twice its mirror image.
vec4 mix_within(vec4 x, float factor) {
    precise float sum = fma(x.x, factor, fma(x.y, factor, fma(x.z, factor, x.w * factor)));
    precise vec4 mixed = fma(x.wzyx, vec4(-2.0 * factor), vec4(sum));  // or a compiler may shrink the sums instead
    return mixed;
}
vec4[4] mix_between(vec4 x[4]) {
    vec4 sum = (x[0] + x[1]) + (x[2] + x[3]), mixed[4];
    UNROLLED(i, 4) mixed[i] = fma(x[3 - i], vec4(-2.0), sum);
    return mixed;
}

// With its first stage done.
vec4[4] load_segment(uint batch, source_Row row, uint first) {
    vec4 segment[4];
    UNROLLED(chunk, 2) {
        uint k = first | 8 * chunk, inside = PADDED == 1 ? min(k, args.k - 1 & ~7u) : k;
        float values[8];
        source_decode(source_fetch(row, inside), values);
#if CENTRED
        float means[8];
        mean_decode(mean_fetch(mean_row(batch, 0), inside), means);
        UNROLLED(e, 8) values[e] -= means[e];
#endif
        float factor = k == inside ? 1.0 / HEADROOM : 0.0;
        UNROLLED(e, 8) segment[2 * chunk + e / 4][e % 4] = values[e];
        UNROLLED(i, 2) segment[2 * chunk + i] = mix_within(segment[2 * chunk + i], factor);
    }
    return segment;
}

void main() {
    uint batch = group, own_row = thread / LANES, lane = thread % LANES;
    uint row = fast_divmod(batch, args.groups) * ROWS + own_row;
    source_Row source = source_row(batch, min(row, args.rows - 1));
    if (thread < ROWS / ROWS_PER_SCALE) maxima[thread] = floatBitsToUint(SMALLEST_MAXIMUM);

    vec4 held[ROUNDS][4];
    UNROLLED(round, ROUNDS) {
        held[round] = load_segment(batch, source, (round * LANES + lane) * 16);
        if (STAGES > 1) held[round] = mix_between(held[round]);
    }

    float largest = 0.0;
    uint non_finite = 0;  // max() may drop a NaN, but rotation has spread any over its whole group
    UNROLLED(round, ROUNDS) {
        if (round > 0 && STAGES > 2) barrier();
        UNROLLED(digit, LAST_DIGIT) {
            UNROLLED(i, 4) exchanged[swizzled(place_of(digit, i))] = held[round][i];
            barrier();
            UNROLLED(i, 4) held[round][i] = exchanged[swizzled(place_of(digit + 1, i))];
            // What groups of 256 leave over skips the last stage. Doubling gives it the same gain.
            bool is_tail = SHORT_TAIL == 1 && digit == 1 && (round * LANES + lane | 15) * 4 >= args.row_words;
            vec4 mixed[4] = mix_between(held[round]);
            UNROLLED(i, 4) held[round][i] = is_tail ? 2.0 * held[round][i] : mixed[i];
        }
        UNROLLED(i, 4) UNROLLED(e, 4) largest = max(largest, abs(held[round][i][e]));
        UNROLLED(i, STAGES > 1 ? 1 : 4) non_finite = max(non_finite, magnitude_bits(held[round][i].x));
    }
    if (STAGES <= 2) barrier();
    uint own_scale = ROWS == ROWS_PER_SCALE ? 0 : own_row / ROWS_PER_SCALE;
    atomicMax(maxima[own_scale], max(floatBitsToUint(largest), non_finite));
    barrier();
    if (row >= args.rows) return;

    largest = uintBitsToFloat(maxima[own_scale]);
    uint first_word = (batch * args.rows + row) * args.row_words;
    const uint ADJACENT = LAST_DIGIT == 0 ? 4 : 1;  // of a thread's four words
    UNROLLED(round, ROUNDS) UNROLLED(store, 4 / ADJACENT) {
        uint word = (round - own_row) * LANES * 4 + place_of(LAST_DIGIT, store);
        uvec4 words;
        UNROLLED(i, ADJACENT) words[i] = pack_codes(held[round][store + i], 127.0 / largest);
        uint64_t address = element(args.codes, first_word + word, 4);
        if (PADDED == 0 || word < args.row_words) store_bytes(address, 4 * ADJACENT, words);
    }
    if (lane == 0 && own_row % ROWS_PER_SCALE == 0) {
        uint scales = (args.rows + ROWS_PER_SCALE - 1) / ROWS_PER_SCALE;
        epilogue(batch * scales + row / ROWS_PER_SCALE, float[](largest * (HEADROOM / float(127 << STAGES))));
    }
}
