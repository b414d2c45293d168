// The epilogue: a kernel's results pass through the step's formulas, which hold whatever was fused into it, to memory.
// Their other inputs, such as a bias or a residual, are its operands.

struct Operands { uvec2 bits[OPERANDS][WIDTH]; };

#define LOAD_OPERAND(number, name, size, access) LOAD_##access(name, size, operands.bits[number])
#define STORE_TARGET(name, size, access) STORE_##access(name, size)

// Separate from epilogue(), so that a kernel can have several loads in flight at once.
Operands load_operands(uint position) {
    Operands operands;
    LOAD_OPERANDS
    return operands;
}

void epilogue(uint position, Operands operands, RESULT result[WIDTH]) {
    uvec2 bits[WIDTH];
    UNROLLED(lane, WIDTH) { COMPUTE }
    STORE_RESULT
}

void epilogue(uint position, RESULT result[WIDTH]) { epilogue(position, load_operands(position), result); }
