// The end of a kernel: its results pass through the step's formulas, which hold whatever was fused into it, to memory.

struct Operands { uvec2 bits[OPERANDS][WIDTH]; };

#define GATHER_ONE(number, name, size, access) LOAD_##access(name, size, operands.bits[number])
#define SCATTER_ONE(name, size, access) STORE_##access(name, size)

// Apart from emit(), so that a kernel can have several loads under way at once.
Operands gather(uint position) {
    Operands operands;
    GATHER
    return operands;
}

void emit(uint position, Operands operands, RESULT result[WIDTH]) {
    uvec2 bits[WIDTH];
    UNROLLED(lane, WIDTH) { COMPUTE }
    SCATTER
}

void emit(uint position, RESULT result[WIDTH]) { emit(position, gather(position), result); }
