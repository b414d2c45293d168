// Each thread computes its own position.

void main() {
    uint position = group * THREADS + thread;
    if (position < args.count) epilogue(position, int[](int(position)));
}
