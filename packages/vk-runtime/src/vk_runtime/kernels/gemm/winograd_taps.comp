// Transforms filters, [filter and tap in time][3][3][channel], to [36][filter and tap in time][channel].
// A thread takes two channels of one.

#include "winograd.glsl"

void main() {
    uint position = (group * THREADS + thread) * WIDTH;
    if (position >= args.count) return;
    uint plane = position, channel = fast_divmod(plane, args.channels);
    Run taps[3][3];
    UNROLLED(y, 3) UNROLLED(x, 3) {
        float pair[WIDTH];
        read_filters((plane * 9 + y * 3 + x) * args.channels.value + channel, pair);
        taps[y][x] = as_run(pair);
    }
    BOTH_WAYS(transform_taps, taps, 3, 6, store_run((y * 6 + x) * args.count + position, value))
}
