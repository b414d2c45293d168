// Multiplies each run of 4^STAGES elements by the regular Hadamard matrix of that size, unnormalised. That matrix is a
// Kronecker power of a 4x4 one, which takes each element to the sum of the four less twice its mirror image.
// A thread holds four adjacent elements; the later stages exchange them through shared memory.

shared vec4 held[2][THREADS];

void main() {
    uint position = (group * THREADS + thread) * 4;
    float values[4];
    read_source(min(position, args.count - 4), values);
    vec4 own = vec4(values[0], values[1], values[2], values[3]);
    own = (own.x + own.y) + (own.z + own.w) - 2.0 * own.wzyx;
    UNROLLED(stage, STAGES - 1) {
        uint side = stage % 2, step = 1 << 2 * stage;
        held[side][thread] = own;
        barrier();
        own += held[side][thread ^ step] + held[side][thread ^ 2 * step] - held[side][thread ^ 3 * step];
    }
    if (position < args.count) epilogue(position, float[](own.x, own.y, own.z, own.w));
}
