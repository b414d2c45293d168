// The functions of notation.py in fp32 and on integers. Vulkan bounds the error of its own only loosely, and leaves
// them undefined at infinities, NaN and negative bases, so most are computed here to a few units in the last place.

const float LOG2_E = 1.4426950408889634, LN_2 = 0.6931471805599453, HALF_PI = 1.5707963267948966;

bool f32_isnan(float x) { return is_nan(x); }
bool f32_isfinite(float x) { return is_finite(x); }
bool f32_signbit(float x) { return floatBitsToInt(x) < 0; }
float f32_copysign(float x, float y) { return uintBitsToFloat(magnitude_bits(x) | floatBitsToUint(y) & 0x80000000u); }
float f32_maximum(float x, float y) { return x > y || is_nan(x) ? x : y; }
float f32_minimum(float x, float y) { return x < y || is_nan(x) ? x : y; }
float f32_abs(float x) { return abs(x); }
float f32_floor(float x) { return floor(x); }
float f32_trunc(float x) { return trunc(x); }
float f32_round(float x) { return roundEven(x); }
float f32_sqrt(float x) { return sqrt(x); }
float f32_rsqrt(float x) { return inversesqrt(x); }

// The leading 12 bits, so that the product of two such halves is exact.
float upper_half(float x) { return uintBitsToFloat(floatBitsToUint(x) & 0xfffff000u); }

// GPUs multiply by a reciprocal, which can leave 6 / 3 below 2. One step on the exact remainder mends that.
float f32_divide(float x, float y) {
    float scale = abs(y) > 1e37 ? 0.0625 : 1.0;  // lest the reciprocal underflow
    precise float a = x * scale, b = y * scale, q = a / b, q1 = upper_half(q), b1 = upper_half(b);
    precise float mended = q + (a - q1 * b1 - q1 * (b - b1) - (q - q1) * b1 - (q - q1) * (b - b1)) / b;
    return is_finite(mended) && abs(a) > 1e-30 && q != 0.0 ? mended : q;
}

// x * 2^exponent, for exponents up to twice what one float holds.
float scaled_by_two(float x, int exponent) {
    ivec2 halves = clamp(ivec2(exponent >> 1, exponent + 1 >> 1), -126, 127);
    precise float scaled = x * intBitsToFloat(halves.x + 127 << 23) * intBitsToFloat(halves.y + 127 << 23);
    return scaled;
}

// |x| as a 24-bit integer with its top bit set, times 2^exponent.
uint significand(float x, out int exponent) {
    uint bits = magnitude_bits(x), whole = bits < 0x800000 ? bits : bits & 0x7fffff | 0x800000;
    int shift = 23 - findMSB(whole);
    exponent = max(int(bits >> 23), 1) - 150 - shift;
    return whole << shift;
}

// Exact, by long division.
float f32_fmod(float x, float y) {
    if (!is_finite(x) || is_nan(y) || magnitude_bits(y) == 0) return NAN;
    if (magnitude_bits(x) < magnitude_bits(y)) return x;
    int high, low;
    uint rest = significand(x, high), divisor = significand(y, low);
    for (; high - low > 8; high -= 8) rest = (rest << 8) % divisor;
    return f32_copysign(scaled_by_two(float((rest << high - low) % divisor), low), x);
}

// Within 3 + 2|x| units in the last place. For activations, whose tails matter little.
float f32_quick_exp(float x) { return exp(x); }
float f32_quick_divide(float x, float y) { return x / y; }

float f32_exp(float x) {
    float bounded = clamp(x, -110.0, 90.0), whole = roundEven(bounded * LOG2_E);
    precise float rest = bounded - whole * 0.693359375 + whole * 2.12194440e-4;
    return is_nan(x) ? x : scaled_by_two(exp(rest), int(whole));
}

float f32_expm1(float x) {
    float tail = 1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040 + x * (1.0 / 40320))));
    return abs(x) < 0.5 ? x + x * x * (0.5 + x * (1.0 / 6 + x * tail)) : f32_exp(x) - 1.0;
}

// log(1 + x) for 1 + x between the square roots of 1/2 and 2, as a series in x / (2 + x).
float log_near_one(float x) {
    float s = x / (2.0 + x), z = s * s;
    return x - s * (x - z * (2.0 / 3 + z * (2.0 / 5 + z * (2.0 / 7 + z * (2.0 / 9)))));
}

// log|x| = exponent * log(2) + the result, for finite x other than zero.
float log_parts(float x, out float exponent) {
    int low;
    uint whole = significand(x, low);
    bool above = whole > 0xb504f3;
    exponent = float(low + 23 + int(above));
    return log_near_one(float(whole) * (above ? 1.0 / 0x1000000 : 1.0 / 0x800000) - 1.0);
}

float log_in_base(float x, float of_two, float of_e) {
    float exponent, rest = log_parts(x, exponent);
    if (magnitude_bits(x) == 0) return -INFINITY;
    return f32_signbit(x) ? NAN : is_finite(x) ? exponent * of_two + rest * of_e : x;
}
float f32_log(float x) { return log_in_base(x, LN_2, 1.0); }
float f32_log2(float x) { return log_in_base(x, 1.0, LOG2_E); }
float f32_log1p(float x) { return x > -0.29 && x < 0.41 ? log_near_one(x) : f32_log(1.0 + x); }

float f32_pow(float x, float y) {
    if (y == 2.0) return x * x;
    bool whole = floor(y) == y;
    if (whole && abs(y) <= 16.0) {
        float product = 1.0;
        for (uint left = uint(abs(y)); left != 0; left >>= 1, x *= x) product *= (left & 1) != 0 ? x : 1.0;
        return y < 0.0 ? f32_divide(1.0, product) : product;
    }
    if (x == 1.0 || x == -1.0 && magnitude_bits(y) == INFINITY_BITS) return 1.0;
    if (is_nan(x) || is_nan(y) || x < 0.0 && is_finite(x) && !whole) return NAN;
    if (y == 0.5) return sqrt(abs(x));
    // The whole part of y * log2|x| is set aside exactly, or it would cost the fraction its low bits.
    float exponent, rest = y * LOG2_E * log_parts(x, exponent), y1 = upper_half(y);
    precise float twos = roundEven(y * exponent + rest), fraction = y1 * exponent - twos + (y - y1) * exponent + rest;
    bool extreme = magnitude_bits(x) == 0 || !is_finite(x) || !is_finite(twos) || abs(twos) > 200.0;
    float size = !extreme ? scaled_by_two(exp2(fraction), int(twos)) : abs(x) > 1.0 == y > 0.0 ? INFINITY : 0.0;
    return whole && floor(y * 0.5) != y * 0.5 ? f32_copysign(size, x) : size;
}

// The bits of 1 / (2 pi), after 64 zeros. fp32 needs the first nine words.
#define TURNS_PER_RADIAN 0u, 0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u, 0x7f9458eau

// sin(|x| + quarters * pi / 2). Whole turns are dropped in integer arithmetic, which is exact for any x.
float shifted_sine(float x, uint quarters) {
    const uint bits[] = {TURNS_PER_RADIAN};
    float angle = abs(x);
    if (angle > 0.785) {
        int exponent;
        uint whole = significand(x, exponent), word = exponent + 64 >> 5, shift = exponent & 31;
        uvec3 window, high, low;
        UNROLLED(i, 3) window[i] = bits[word + i] << shift | bits[word + i + 1] >> 1 >> 31 - shift;
        umulExtended(uvec3(whole), window, high, low);
        uint64_t turns = packUint2x32(uvec2(low.y, high.y + low.x)) + high.z;
        quarters += uint(turns + (1ul << 61) >> 62);
        uvec2 rest = unpackUint2x32(turns << 2);
        angle = (float(int(rest.y)) + float(rest.x) * exp2(-32.0)) * (HALF_PI * exp2(-32.0));
    }
    float z = angle * angle;
    float sine = angle + angle * z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z * (1.0 / 362880))));
    float cosine = 1.0 + z * (-0.5 + z * (1.0 / 24 + z * (-1.0 / 720 + z * (1.0 / 40320))));
    float size = (quarters & 1) != 0 ? cosine : sine;
    return !is_finite(x) ? NAN : (quarters & 2) != 0 ? -size : size;
}
float f32_sin(float x) { return shifted_sine(x, f32_signbit(x) ? 2 : 0); }
float f32_cos(float x) { return shifted_sine(x, 1); }

float f32_atan2(float y, float x) {
    float small = min(abs(x), abs(y)), large = max(abs(x), abs(y));
    float ratio = small == 0.0 ? 0.0 : small == large ? 1.0 : f32_divide(small, large), z = ratio * ratio;
    float angle = ratio * (1.0 + z * (-0.33333067 + z * (0.19992487 + z * (-0.14202590 + z * (0.10636812
        + z * (-0.07495539 + z * (0.04258845 + z * (-0.01600542 + z * 0.00283413))))))));
    if (abs(y) > abs(x)) angle = HALF_PI - angle;
    return is_nan(x) || is_nan(y) ? NAN : f32_copysign(f32_signbit(x) ? 2.0 * HALF_PI - angle : angle, y);
}

// To a relative 1e-6, from a Chebyshev fit.
float f32_erfc(float x) {
    float z = abs(x), t = 1.0 / fma(z, 0.5, 1.0);
    float fit = -1.26551223 + t * (1.00002368 + t * (0.37409196 + t * (0.09678418 + t * (-0.18628806
        + t * (0.27886807 + t * (-1.13520398 + t * (1.48851587 + t * (-0.82215223 + t * 0.17087277))))))));
    float tail = t * exp(fma(-z, z, fit));
    return x < 0.0 ? 2.0 - tail : tail;
}

float f32_erf(float x) {
    float z = x * x, fit = 1.12837917 + z * (-0.37612627 + z * (0.11283598 + z * (-0.02685433
        + z * (0.00518931 + z * (-0.00080189 + z * 7.882504e-5)))));
    return z < 1.0 ? x * fit : 1.0 - f32_erfc(x);
}

// Division by zero gives zero. GLSL leaves % undefined for negative operands, and shifts beyond the width.
#define DECLARE_INTEGER_FUNCTIONS(Int, BITS) \
    bool integer_isnan(Int x) { return false; } \
    bool integer_isfinite(Int x) { return true; } \
    Int integer_abs(Int x) { return abs(x); } \
    Int integer_maximum(Int x, Int y) { return max(x, y); } \
    Int integer_minimum(Int x, Int y) { return min(x, y); } \
    Int integer_divide(Int x, Int y) { return y == 0 ? Int(0) : y == -1 ? -x : x / y; } \
    Int integer_fmod(Int x, Int y) { return x - integer_divide(x, y) * y; } \
    Int integer_left_shift(Int x, Int y) { return y < 0 || y >= BITS ? Int(0) : x << y; } \
    Int integer_right_shift(Int x, Int y) { return x >> (y < 0 || y >= BITS ? Int(BITS - 1) : y); } \
    Int integer_pow(Int x, Int y) { \
        if (y < 0) return abs(x) != 1 ? Int(0) : (y & 1) != 0 ? x : Int(1); \
        Int product = 1; \
        for (; y != 0; y >>= 1, x *= x) product *= (y & 1) != 0 ? x : Int(1); \
        return product; \
    }
DECLARE_INTEGER_FUNCTIONS(int, 32)
DECLARE_INTEGER_FUNCTIONS(int64_t, 64)
