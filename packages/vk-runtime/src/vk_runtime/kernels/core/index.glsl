// Fast divmod, by a multiplier that the host worked out, and the offsets of strided views.

struct Divisor { uint value; uint multiplier; };

// Exact below 2^31.
uint quotient(uint dividend, Divisor by) {
    uint high, low;
    umulExtended(dividend, by.multiplier, high, low);
    return (high + dividend) >> uint(findMSB(by.value - 1) + 1);
}

// Leaves the quotient in `position` and returns the remainder, which is its innermost coordinate.
uint fast_divmod(inout uint position, Divisor size) {
    uint outer = quotient(position, size), coordinate = position - outer * size.value;
    position = outer;
    return coordinate;
}

struct Index0 { uint outer; };
uint locate(Index0 index, uint position) { return position * index.outer; }

#define DECLARE_INDEX(rank) \
    struct Index##rank { Divisor sizes[rank]; uint strides[rank]; uint outer; }; \
    uint locate(Index##rank index, uint position) { \
        uint offset = 0; \
        UNROLLED(axis, rank) offset += fast_divmod(position, index.sizes[axis]) * index.strides[axis]; \
        return offset + position * index.outer; \
    }
