// Reduces a window along one dimension: to its weighted sum or, if MAX_POOL, to its largest element.
// Tables give each window's start and size. Each thread computes WIDTH elements that lie side by side across the window.

void main() {
    uint position = (group * THREADS + thread) * WIDTH;
    if (position >= args.count) return;
    uint window = locate(args.window, position), base = locate(args.base, position);
    uint start = uint(read_spans_at(2 * window)), size = uint(read_spans_at(2 * window + 1)), argmax[WIDTH];
    RESULT total[WIDTH];
    UNROLLED(lane, WIDTH) total[lane] = IDENTITY, argmax[lane] = start;

    for (uint tap = 0; tap < size; tap++) {
        uint place = start + tap * args.dilation;
        uvec2 bits[WIDTH];
        load_adjacent(element(args.source, base + place * args.stride, SIZE), SIZE, bits);
#if !MAX_POOL
        RESULT weight = read_weights_at(window * args.weight_strides[0] + tap * args.weight_strides[1]);
#endif
        UNROLLED(lane, WIDTH) {
            RESULT a = total[lane], x = DECODE(bits[lane]);
#if MAX_POOL
            if (UPDATE) total[lane] = x, argmax[lane] = place;
#else
            total[lane] = UPDATE;
#endif
        }
    }
#if HAS_ARGMAX
    UNROLLED(lane, WIDTH) write_argmax(position + lane, int(argmax[lane]));
#endif
    epilogue(position, total);
}
