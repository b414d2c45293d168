// Adds up the parts of a product whose depth was split. Each thread takes WIDTH consecutive elements.

void main() {
    uint position = (group * THREADS + thread) * WIDTH;
    if (position >= args.count) return;
    Operands operands = load_operands(position);
    float sums[WIDTH], values[WIDTH];
    read_parts(position, sums);
    for (uint part = 1; part < args.part_count; part++) {
        read_parts(part * args.count + position, values);
        UNROLLED(lane, WIDTH) sums[lane] += values[lane];
    }
    epilogue(position, operands, sums);
}
