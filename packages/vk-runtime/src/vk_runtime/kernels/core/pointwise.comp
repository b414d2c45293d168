// An epilogue alone. Each thread computes WIDTH consecutive elements.

void main() {
    uint position = (group * THREADS + thread) * WIDTH;
    RESULT nothing[WIDTH];
    if (position < args.count) epilogue(position, nothing);
}
