// Each thread computes WIDTH picked elements, which share their indices and lie side by side. A bad index gives zero.

#include "picks.glsl"

void main() {
    uint position = (group * THREADS + thread) * WIDTH, offset;
    if (position >= args.count) return;
    uvec2 bits[WIDTH];
    UNROLLED(lane, WIDTH) bits[lane] = uvec2(0);
    if (pick(position, offset)) load_adjacent(element(args.source, offset, SIZE), SIZE, bits);
    RESULT result[WIDTH];
    UNROLLED(lane, WIDTH) result[lane] = DECODE(bits[lane]);
    epilogue(position, result);
}
