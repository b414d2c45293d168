// Turns a slice of the GEMMs' results, [36][tile][channel], into 4x4 tiles of the output, [batch and frame][y][x][channel].
// A thread takes two channels of one tile.

#include "winograd.glsl"

void main() {
    uint position = (group * THREADS + thread) * WIDTH;
    if (position >= args.count) return;
    Run products[6][6];
    UNROLLED(y, 6) UNROLLED(x, 6) {
        float pair[WIDTH];
        read_products((y * 6 + x) * args.count + position, pair);
        products[y][x] = as_run(pair);
    }
    uint tile = position, channel = fast_divmod(tile, args.channels);
    tile += args.first_tile;
    uint left = fast_divmod(tile, args.tiles[0]) * 4, top = fast_divmod(tile, args.tiles[1]) * 4;
    uint width = args.sizes[0], height = args.sizes[1], corner = (tile * height + top) * width + left;
    BOTH_WAYS(transform_products, products, 6, 4,
        uint pixel = corner + y * width + x;
        if (top + y < height && left + x < width) store_run(pixel * args.channels.value + channel, value))
}
