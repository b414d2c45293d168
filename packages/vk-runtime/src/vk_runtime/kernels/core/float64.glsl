// IEEE double precision on 64-bit integers, correctly rounded, so that it is the same on every card.
// Cards that have the type lend their sum and product. Their division and square root are not bound to be exact.

struct Double { uint64_t bits; };
const uint64_t SIGN_64 = 1ul << 63, INFINITY_64 = 0x7fful << 52;
const Double ZERO_64 = Double(0ul), ONE_64 = Double(0x3fful << 52), NAN_64 = Double(0xffful << 51);

Double decode_f64(uvec2 bits) { return Double(packUint2x32(bits)); }
uvec2 encode_f64(Double x) { return unpackUint2x32(x.bits); }

Double f64_abs(Double x) { return Double(x.bits & ~SIGN_64); }
Double f64_negate(Double x) { return Double(x.bits ^ SIGN_64); }
Double f64_copysign(Double x, Double y) { return Double(x.bits & ~SIGN_64 | y.bits & SIGN_64); }
bool f64_signbit(Double x) { return x.bits >= SIGN_64; }
bool f64_isnan(Double x) { return f64_abs(x).bits > INFINITY_64; }
bool f64_isfinite(Double x) { return f64_abs(x).bits < INFINITY_64; }
bool is_zero(Double x) { return f64_abs(x).bits == 0; }

int64_t ordinal(Double x) { return f64_signbit(x) ? -int64_t(f64_abs(x).bits) : int64_t(x.bits); }
bool f64_equal(Double x, Double y) { return !f64_isnan(x) && ordinal(x) == ordinal(y); }
bool f64_unequal(Double x, Double y) { return !f64_equal(x, y); }
bool f64_less(Double x, Double y) { return !f64_isnan(x) && !f64_isnan(y) && ordinal(x) < ordinal(y); }
bool f64_at_most(Double x, Double y) { return f64_less(x, y) || f64_equal(x, y); }
bool f64_greater(Double x, Double y) { return f64_less(y, x); }
bool f64_at_least(Double x, Double y) { return f64_at_most(y, x); }
Double f64_maximum(Double x, Double y) { return f64_less(y, x) || f64_isnan(x) ? x : y; }
Double f64_minimum(Double x, Double y) { return f64_less(x, y) || f64_isnan(x) ? x : y; }

int top_bit(uint64_t x) {
    ivec2 halves = findMSB(unpackUint2x32(x));
    return halves.y >= 0 ? halves.y + 32 : max(halves.x, 0);
}

// |x| as a 53-bit integer with its top bit set, times 2^exponent.
uint64_t significand(Double x, out int exponent) {
    int biased = int(x.bits >> 52) & 0x7ff;
    uint64_t whole = x.bits & (1ul << 52) - 1 | uint64_t(biased != 0) << 52;
    int shift = 52 - top_bit(whole);
    exponent = max(biased, 1) - 1075 - shift;
    return whole << shift;
}

// The unsigned code of the number nearest to whole * 2^exponent. A caller that dropped bits sets the lowest one.
uint64_t nearest_code(uint64_t whole, int exponent, int mantissa, int bias) {
    int top = top_bit(whole), biased = exponent + top + bias, dropped = 63 - mantissa + max(1 - biased, 0);
    if (whole == 0 || dropped > 64) return 0;
    if (biased > 2 * bias) return uint64_t(2 * bias + 1) << mantissa;
    whole <<= 63 - top;
    uint64_t kept = whole >> 1 >> dropped - 1, rest = whole << 64 - dropped;
    return (uint64_t(max(biased - 1, 0)) << mantissa) + kept + uint64_t((rest | kept & 1) > SIGN_64);
}

Double nearest_double(bool negative, uint64_t whole, int exponent) {
    return Double(uint64_t(negative) << 63 | nearest_code(whole, exponent, 52, 1023));
}

Double scaled_by_two(Double x, int twos) {
    int exponent;
    uint64_t whole = significand(x, exponent);
    return nearest_double(f64_signbit(x), whole, exponent + twos);
}

Double to_Double(Double x) { return x; }
Double to_Double(bool x) { return x ? ONE_64 : ZERO_64; }
Double to_Double(int64_t x) { return nearest_double(x < 0, uint64_t(abs(x)), 0); }
Double to_Double(int x) { return to_Double(int64_t(x)); }
Double to_Double(float x) {
    int exponent = 0;
    uint whole = magnitude_bits(x) == 0 ? 0 : significand(x, exponent);
    return is_nan(x) ? NAN_64 : nearest_double(f32_signbit(x), whole, is_finite(x) ? exponent : 2048);
}
Double to_Double(vec2 x) { return to_Double(x.x); }

bool to_bool(Double x) { return !is_zero(x); }
float to_float(Double x) {
    int exponent;
    uint64_t whole = significand(x, exponent);
    return f64_isnan(x) ? NAN : uintBitsToFloat(uint(x.bits >> 63) << 31 | uint(nearest_code(whole, exponent, 23, 127)));
}
int64_t to_int64_t(Double x) {
    int exponent;
    uint64_t whole = significand(x, exponent);
    int64_t size = int64_t(exponent > 10 ? SIGN_64 : exponent >= 0 ? whole << exponent : whole >> min(-exponent, 63));
    return f64_signbit(x) ? -size : size;
}
int to_int(Double x) { return int(to_int64_t(x)); }
vec2 to_vec2(Double x) { return vec2(to_float(x), 0.0); }

#if FLOAT64
#define NATIVE(x) packDouble2x32(encode_f64(x))
Double f64_add(Double x, Double y) {
    precise double sum = NATIVE(x) + NATIVE(y);
    return decode_f64(unpackDouble2x32(sum));
}
Double f64_multiply(Double x, Double y) {
    precise double product = NATIVE(x) * NATIVE(y);
    return decode_f64(unpackDouble2x32(product));
}
#else
Double f64_add(Double x, Double y) {
    bool swap = f64_abs(x).bits < f64_abs(y).bits, opposed = f64_signbit(x) != f64_signbit(y);
    Double large = swap ? y : x, small = swap ? x : y;
    int high, low;
    uint64_t a = significand(large, high) << 10, b = significand(small, low) << 10;
    int gap = min(high - low, 63);
    b = b >> gap | uint64_t(b << 1 << 63 - gap != 0);
    Double sum = nearest_double(f64_signbit(large), opposed ? a - b : a + b, high - 10);
    if (large.bits == (small.bits ^ SIGN_64)) return f64_isfinite(large) ? ZERO_64 : NAN_64;
    return f64_isfinite(large) ? sum : large;
}
Double f64_multiply(Double x, Double y) {
    int first, second;
    uvec2 a = unpackUint2x32(significand(x, first)), b = unpackUint2x32(significand(y, second));
    uint64_t low = uint64_t(a.x) * b.x, middle = uint64_t(a.x) * b.y + uint64_t(a.y) * b.x + (low >> 32);
    uint64_t whole = (uint64_t(a.y) * b.y << 20) + (middle >> 12) | uint64_t((uint(low) | uint(middle) << 20) != 0);
    bool finite = f64_isfinite(x) && f64_isfinite(y);
    if (f64_isnan(x) || f64_isnan(y) || !finite && whole == 0) return NAN_64;
    return nearest_double(f64_signbit(x) != f64_signbit(y), whole, finite ? first + second + 44 : 2048);
}
#endif
Double f64_subtract(Double x, Double y) { return f64_add(x, f64_negate(y)); }

// rest * 2^steps / divisor, modulo 2^64. It leaves twice the remainder in `rest`.
uint64_t long_division(inout uint64_t rest, uint64_t divisor, int steps) {
    uint64_t digits = 0;
    [[dont_unroll]] for (; steps >= 0; steps--) {
        bool fits = rest >= divisor;
        digits = digits << 1 | uint64_t(fits);
        rest = (fits ? rest - divisor : rest) << 1;
    }
    return digits;
}

Double f64_divide(Double x, Double y) {
    int high, low;
    uint64_t rest = significand(x, high), divisor = significand(y, low), digits = long_division(rest, divisor, 56);
    bool infinite = !f64_isfinite(x) || is_zero(y), zero = is_zero(x) || !f64_isfinite(y);
    if (f64_isnan(x) || f64_isnan(y) || infinite && zero) return NAN_64;
    int exponent = infinite ? 2048 : zero ? -2048 : high - low - 56;
    return nearest_double(f64_signbit(x) != f64_signbit(y), digits | uint64_t(rest != 0), exponent);
}

Double f64_fmod(Double x, Double y) {
    if (!f64_isfinite(x) || f64_isnan(y) || is_zero(y)) return NAN_64;
    if (f64_abs(x).bits < f64_abs(y).bits) return x;
    int high, low;
    uint64_t rest = significand(x, high), divisor = significand(y, low);
    long_division(rest, divisor, high - low);
    return nearest_double(f64_signbit(x), rest, low - 1);
}

Double f64_sqrt(Double x) {
    int exponent;
    uint64_t rest = significand(x, exponent), root = 0;
    rest <<= 4 + (exponent & 1);
    [[dont_unroll]] for (uint64_t bit = 1ul << 56; bit != 0; bit >>= 1, rest <<= 1) {
        if (rest < 2 * root + bit) continue;
        rest -= 2 * root + bit;
        root += bit;
    }
    if (is_zero(x) || x.bits == INFINITY_64) return x;
    return x.bits > INFINITY_64 ? NAN_64 : nearest_double(false, root | uint64_t(rest != 0), (exponent >> 1) - 30);
}

Double f64_trunc(Double x) {
    int places = (int(x.bits >> 52) & 0x7ff) - 1023;
    return Double(x.bits & (places < 0 ? SIGN_64 : ~0ul << max(52 - places, 0)));
}
Double f64_floor(Double x) {
    Double whole = f64_trunc(x);
    return f64_less(x, whole) ? f64_subtract(whole, ONE_64) : whole;
}
Double f64_round(Double x) {
    const Double integral = Double(0x433ul << 52);  // 2^52, whose last place is 1
    return f64_less(f64_abs(x), integral) ? f64_copysign(f64_subtract(f64_add(f64_abs(x), integral), integral), x) : x;
}
