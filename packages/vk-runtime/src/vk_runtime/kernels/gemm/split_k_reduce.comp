// Adds up the partial results of a split-K GEMM. Each thread takes WIDTH consecutive elements.

void main() {
    uint position = (group * THREADS + thread) * WIDTH;
    if (position >= args.count) return;
    Operands operands = load_operands(position);
    float sums[WIDTH], values[WIDTH];
    read_partials(position, sums);
    for (uint split = 1; split < args.splits; split++) {
        read_partials(split * args.count + position, values);
        UNROLLED(lane, WIDTH) sums[lane] += values[lane];
    }
    epilogue(position, operands, sums);
}
