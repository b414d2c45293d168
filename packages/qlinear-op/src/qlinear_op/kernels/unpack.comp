// Writes a packed weight out. Each thread decodes one chunk of a row.

#include HALVES
#include B_LOADER as b

void main() {
    uint row = group * THREADS + thread, k = fast_divmod(row, args.chunks) * 8;
    if (row >= args.rows) return;
    float values[8], run[WIDTH];
    b_decode(b_fetch(b_row(0, row), k), values);
    UNROLLED(i, 8 / WIDTH) {
        UNROLLED(lane, WIDTH) run[lane] = values[i * WIDTH + lane];
        if (k + i * WIDTH < args.depth) epilogue(row * args.depth + k + i * WIDTH, run);
    }
}
