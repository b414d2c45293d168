// Joins the moments of one group's channels and slabs, and gives each channel the scale and shift that normalise it.
// A workgroup takes one group of one image.

#define LANES THREADS
#define LANE_VALUE float
#include "../core/lanes.glsl"

float share(uint entry) {
    return float(min(args.slab_positions, args.positions - fast_divmod(entry, args.slabs) * args.slab_positions));
}

void main() {
    uint entries = args.group_channels * args.slabs.value, first = group * entries;
    float count = float(args.group_channels) * float(args.positions), mean = 0.0, squares = 0.0;
    for (uint entry = thread; entry < entries; entry += THREADS) mean += read_moments(first + entry).x * share(entry);
    mean = sum_over_lanes(mean) / count;
    for (uint entry = thread; entry < entries; entry += THREADS) {
        vec2 moments = read_moments(first + entry);
        squares += moments.y + share(entry) * (moments.x - mean) * (moments.x - mean);
    }
    float inverse_deviation = inversesqrt(sum_over_lanes(squares) / count + args.epsilon);

    for (uint channel = thread; channel < args.group_channels; channel += THREADS) {
        uint position = group * args.group_channels + channel;
        float scale = inverse_deviation * read_weight(position);
        write_factors(position, scale);
        write_factors(args.all_channels + position, read_bias(position) - mean * scale);
    }
}
