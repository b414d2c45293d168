// Attention for one query without a mask. A workgroup takes one head, and walks its keys THREADS at a time.
// Each thread scores one key. Then ACROSS threads cover a value's runs of WIDTH elements, and the rest share the keys.

#define LANES THREADS
#define LANE_VALUE float
#include "../core/lanes.glsl"

const uint DOWN = THREADS / ACROSS;
shared float query[DEPTH];
shared float weights[THREADS];
shared float partial[WIDTH][THREADS];

void main() {
    for (uint i = thread; i < DEPTH; i += THREADS) query[i] = read_query(group * DEPTH + i) * args.scale;
    barrier();

    uint first_key = group * args.keys, column = min(thread % ACROSS * WIDTH, VALUES - WIDTH);
    float largest = -LARGEST_FLOAT, total = 0.0, sums[WIDTH], x[WIDTH];
    UNROLLED(e, WIDTH) sums[e] = 0.0;
    for (uint block = 0; block < args.keys; block += THREADS) {
        uint count = min(THREADS, args.keys - block);
        float score = 0.0;
        for (uint i = 0; i < DEPTH; i += WIDTH) {
            read_key((first_key + block + min(thread, count - 1)) * DEPTH + i, x);
            UNROLLED(e, WIDTH) score += query[i + e] * x[e];
        }
        float before = largest;
        largest = max(largest, max_over_lanes(score));
        float fade = exp(before - largest), weight = thread < count ? exp(score - largest) : 0.0;
        total = total * fade + weight;
        weights[thread] = weight;
        barrier();

        UNROLLED(e, WIDTH) sums[e] *= fade;
        for (uint key = thread / ACROSS; key < count; key += 4 * DOWN) UNROLLED(i, 4) {
            uint place = key + i * DOWN;  // past `count` its weight is zero
            read_value((first_key + block + min(place, count - 1)) * VALUES + column, x);
            UNROLLED(e, WIDTH) sums[e] += weights[place] * x[e];
        }
    }

    UNROLLED(e, WIDTH) partial[e][thread] = sums[e];
    total = sum_over_lanes(total);
    if (thread >= VALUES / WIDTH) return;
    for (uint i = 1; i < DOWN; i++) UNROLLED(e, WIDTH) sums[e] += partial[e][thread + i * ACROSS];
    UNROLLED(e, WIDTH) sums[e] /= total;
    epilogue(group * VALUES + column, sums);
}
