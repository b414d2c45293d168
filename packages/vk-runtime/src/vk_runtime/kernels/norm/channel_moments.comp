// The mean and the sum of squared deviations of each channel over one slab of an image's positions.
// ACROSS threads cover runs of WIDTH channels, and the rest share the positions.

const uint DOWN = THREADS / ACROSS;
shared vec2 partial[DOWN][ACROSS * WIDTH + 1];

void main() {
    uint image = group, first_channel = fast_divmod(image, args.strips) * ACROSS * WIDTH, slab = fast_divmod(image, args.slabs);
    uint first = slab * args.slab_positions, count = min(args.slab_positions, args.positions - first);
    uint corner = (image * args.positions + first) * args.channels;
    uint start = corner + min(first_channel + thread % ACROSS * WIDTH, args.channels - WIDTH);

    // Sums are taken around the slab's first value, so that a large mean cancels no digits of the variance.
    float pivot[WIDTH];
    vec2 sums[WIDTH];
    read_source(start, pivot);
    UNROLLED(e, WIDTH) sums[e] = vec2(0.0);
    for (uint position = thread / ACROSS; position < count; position += 4 * DOWN) {
        float x[4][WIDTH];
        UNROLLED(i, 4) {
            uint own = position + i * DOWN;
            read_source(start + (own < count ? own : 0) * args.channels, x[i]);
        }
        UNROLLED(i, 4) UNROLLED(e, WIDTH) {
            float deviation = x[i][e] - pivot[e];
            sums[e] += vec2(deviation, deviation * deviation);
        }
    }
    UNROLLED(e, WIDTH) partial[thread / ACROSS][thread % ACROSS * WIDTH + e] = sums[e];
    barrier();

    uint channel = first_channel + thread;
    if (thread >= ACROSS * WIDTH || channel >= args.channels) return;
    vec2 total = vec2(0.0);
    UNROLLED(i, DOWN) total += partial[i][thread];
    float shift = total.x / float(count);
    vec2 moments = vec2(read_source(corner + channel) + shift, max(total.y - total.x * shift, 0.0));
    write_moments((image * args.channels + channel) * args.slabs.value + slab, moments);
}
