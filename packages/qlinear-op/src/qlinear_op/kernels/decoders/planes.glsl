// W3A8 to W6A8. A row is a plane with the LOW_BITS of every code, then one with its HIGH_BITS, each from the low end of
// a byte up. A value is the code's level times its group's scale, rounded to an int8.

#include "rows.glsl"

// A chunk is eight fields, so it takes as many bytes of a plane as a field has bits.
struct OWN(Chunk) { uint low; uint high; uvec2 scale; };

OWN(Chunk) OWN(fetch)(OWN(Row) row, uint k) {
    uint high_plane = args.OWN(depth) / 8 * OWN(LOW_BITS);
    uint group = row.number * quotient(args.OWN(depth), args.OWN(group)) + quotient(k, args.OWN(group));
    return OWN(Chunk)(
        load_bytes(OWN(address)(row, k / 8 * OWN(LOW_BITS)), OWN(LOW_BITS)).x,
        OWN(HIGH_BITS) == 0 ? 0 : load_bytes(OWN(address)(row, high_plane + k / 8 * OWN(HIGH_BITS)), OWN(HIGH_BITS)).x,
        load_element(args.OWN(scales), group, OWN(SIZE)));
}

float OWN(level)(uint code) {
#if OWN(CODEBOOK)
    return uintBitsToFloat(load_element(args.OWN(codebook), code, 4).x);
#else
    return float(code) - float(1 << OWN(LOW_BITS) + OWN(HIGH_BITS) - 1);
#endif
}

void OWN(decode)(OWN(Chunk) chunk, out float values[8]) {
    float scale = OWN(DECODE)(chunk.scale);
    UNROLLED(i, 8) {
        uint low = bitfieldExtract(chunk.low, int(i) * OWN(LOW_BITS), OWN(LOW_BITS));
        uint high = bitfieldExtract(chunk.high, int(i) * OWN(HIGH_BITS), OWN(HIGH_BITS));
        precise float unrounded = OWN(level)(low | high << OWN(LOW_BITS)) * scale;
        values[i] = clamp(roundEven(unrounded), -127.0, 127.0);
    }
}

EXACT_HALVES(OWN())
