// Attention for one query without a mask. A workgroup takes one head, and walks its keys THREADS at a time.
// Each thread scores one key. Then V_LANES threads cover a value's runs of WIDTH elements, and the rest share the keys.

#define LANES THREADS
#define LANE_VALUE float
#include "../core/lanes.glsl"

const uint KEY_LANES = THREADS / V_LANES;
shared float query[QK_SIZE];
shared float p[THREADS];
shared float partial[WIDTH][THREADS];

void main() {
    for (uint i = thread; i < QK_SIZE; i += THREADS) query[i] = read_query(group * QK_SIZE + i) * args.scale;
    barrier();

    uint first_key = group * args.keys, column = min(thread % V_LANES * WIDTH, V_SIZE - WIDTH);
    float row_max = -LARGEST_FLOAT, row_sum = 0.0, sums[WIDTH], x[WIDTH];
    UNROLLED(e, WIDTH) sums[e] = 0.0;
    for (uint block = 0; block < args.keys; block += THREADS) {
        uint count = min(THREADS, args.keys - block);
        float score = 0.0;
        QK_LOOP for (uint i = 0; i < QK_SIZE; i += WIDTH) {
            read_key((first_key + block + min(thread, count - 1)) * QK_SIZE + i, x);
            UNROLLED(e, WIDTH) score += query[i + e] * x[e];
        }
        float before = row_max;
        row_max = max(row_max, max_over_lanes(score));
        float correction = exp(before - row_max), own_p = thread < count ? exp(score - row_max) : 0.0;
        row_sum = row_sum * correction + own_p;
        p[thread] = own_p;
        barrier();

        UNROLLED(e, WIDTH) sums[e] *= correction;
        for (uint key = thread / V_LANES; key < count; key += 4 * KEY_LANES) UNROLLED(i, 4) {
            uint place = key + i * KEY_LANES;  // past `count` its P is zero
            read_value((first_key + block + min(place, count - 1)) * V_SIZE + column, x);
            UNROLLED(e, WIDTH) sums[e] += p[place] * x[e];
        }
    }

    UNROLLED(e, WIDTH) partial[e][thread] = sums[e];
    row_sum = sum_over_lanes(row_sum);
    if (thread >= V_SIZE / WIDTH) return;
    for (uint i = 1; i < KEY_LANES; i++) UNROLLED(e, WIDTH) sums[e] += partial[e][thread + i * V_LANES];
    UNROLLED(e, WIDTH) sums[e] /= row_sum;
    epilogue(group * V_SIZE + column, sums);
}
