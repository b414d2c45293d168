// Each thread emits its own position.

void main() {
    uint position = group * THREADS + thread;
    if (position < args.count) emit(position, int[](int(position)));
}
