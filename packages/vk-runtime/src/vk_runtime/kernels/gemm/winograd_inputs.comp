// Transforms the 6x6 patches under a slice of the 4x4 output tiles, to [36][tile][tap in time][channel].
// A thread takes two channels of one patch. The image is [batch][frame][y][x][channel], and sizes list x first.

#include "winograd.glsl"

void main() {
    uint position = (group * THREADS + thread) * WIDTH;
    if (position >= args.count) return;
    uint tile = position, channel = fast_divmod(tile, args.channels), tap = fast_divmod(tile, args.time_taps);
    tile += args.first_tile;
    // Coordinates wrap below zero, so that one unsigned comparison tests both ends.
    uint left = fast_divmod(tile, args.tiles[0]) * 4 - args.padding[0], top = fast_divmod(tile, args.tiles[1]) * 4 - args.padding[1];
    uint frame = fast_divmod(tile, args.tiles[2]) * args.time_step + tap * args.time_gap - args.padding[2];
    uint corner = tile * args.strides[3] + frame * args.strides[2] + top * args.strides[1] + left * args.strides[0];

    Run patch_[6][6];
    UNROLLED(y, 6) UNROLLED(x, 6) {
        bool inside = left + x < args.sizes[0] && top + y < args.sizes[1] && frame < args.sizes[2];
        uint offset = inside ? corner + y * args.strides[1] + x * args.strides[0] + channel : 0;
        Run pair = UNPACK(load_bytes(element(args.image, offset, 2), 4).x);
        patch_[y][x] = inside ? pair : Run(0.0);
    }
    BOTH_WAYS(transform_inputs, patch_, 6, 6, store_run((y * 6 + x) * args.count + position, value))
}
