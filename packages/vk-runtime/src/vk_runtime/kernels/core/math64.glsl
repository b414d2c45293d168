// Elementary functions in double precision, by the methods of math.glsl and with plain Taylor series.

#define PLUS f64_add
#define MINUS f64_subtract
#define TIMES f64_multiply

const Double TWO_64 = Double(0x400ul << 52), HALF_64 = Double(0x3feul << 52), HALF_PI_64 = Double(0x3ff921fb54442d18ul);
const Double LOG2_E_64 = Double(0x3ff71547652b82feul), LN_2_64 = Double(0x3fe62e42fefa39eful);

// 1 / n! for n from 0 to 17, then 1 / (2n + 3) for n from 0 to 10.
const uint64_t COEFFICIENTS_64[] = {
    0x3ff0000000000000ul, 0x3ff0000000000000ul, 0x3fe0000000000000ul, 0x3fc5555555555555ul, 0x3fa5555555555555ul,
    0x3f81111111111111ul, 0x3f56c16c16c16c17ul, 0x3f2a01a01a01a01aul, 0x3efa01a01a01a01aul, 0x3ec71de3a556c734ul,
    0x3e927e4fb7789f5cul, 0x3e5ae64567f544e4ul, 0x3e21eed8eff8d898ul, 0x3de6124613a86d09ul, 0x3da93974a8c07c9dul,
    0x3d6ae7f3e733b81ful, 0x3d2ae7f3e733b81ful, 0x3ce952c77030ad4aul, 0x3fd5555555555555ul, 0x3fc999999999999aul,
    0x3fc2492492492492ul, 0x3fbc71c71c71c71cul, 0x3fb745d1745d1746ul, 0x3fb3b13b13b13b14ul, 0x3fb1111111111111ul,
    0x3fae1e1e1e1e1e1eul, 0x3faaf286bca1af28ul, 0x3fa8618618618618ul, 0x3fa642c8590b2164ul
};

// The polynomial with every `step`-th coefficient from `first` to `last`. A loop keeps the kernel quick to compile.
Double series(Double z, int first, int last, int step) {
    Double sum = ZERO_64;
    [[dont_unroll]] for (int n = last; n >= first; n -= step) sum = PLUS(TIMES(sum, z), Double(COEFFICIENTS_64[n]));
    return sum;
}

// (atanh(s) / s - 1) for z = s^2, and (atan(s) / s - 1) for z = -s^2.
Double odd_series(Double z) { return TIMES(z, series(z, 18, 28, 1)); }

// exp(x) = 2^twos * (1 + the result).
Double exp_parts(Double x, out int twos) {
    const Double high = Double(0x3fe62e42fee00000ul), low = Double(0x3dea39ef35793c76ul);  // log(2), in two parts
    if (abs(to_float(x)) > 800.0) x = f64_copysign(to_Double(800), x);
    twos = f64_isnan(x) ? 0 : int(roundEven(to_float(x) * LOG2_E));
    Double whole = to_Double(twos), rest = MINUS(MINUS(x, TIMES(whole, high)), TIMES(whole, low));
    return TIMES(rest, series(rest, 1, 14, 1));
}

Double f64_exp(Double x) {
    int twos;
    Double rest = exp_parts(x, twos);
    return f64_isnan(x) ? x : scaled_by_two(PLUS(rest, ONE_64), twos);
}

Double f64_expm1(Double x) {
    int twos;
    Double rest = exp_parts(x, twos);
    return twos == 0 ? rest : MINUS(scaled_by_two(PLUS(rest, ONE_64), twos), ONE_64);
}

Double log_near_one(Double x) {
    Double s = f64_divide(x, PLUS(TWO_64, x));
    return MINUS(x, TIMES(s, MINUS(x, scaled_by_two(odd_series(TIMES(s, s)), 1))));
}

Double log_parts(Double x, out Double exponent) {
    int low;
    uint64_t whole = significand(x, low);
    int point = whole > 0x16a09e667f3bcdul ? 53 : 52;
    exponent = to_Double(low + point);
    return log_near_one(MINUS(nearest_double(false, whole, -point), ONE_64));
}

Double log_in_base(Double x, Double of_two, Double of_e) {
    Double exponent, rest = log_parts(x, exponent);
    if (is_zero(x)) return Double(SIGN_64 | INFINITY_64);
    return f64_signbit(x) ? NAN_64 : f64_isfinite(x) ? PLUS(TIMES(exponent, of_two), TIMES(rest, of_e)) : x;
}
Double f64_log(Double x) { return log_in_base(x, LN_2_64, ONE_64); }
Double f64_log2(Double x) { return log_in_base(x, ONE_64, LOG2_E_64); }
Double f64_log1p(Double x) { return abs(to_float(x)) < 0.29 ? log_near_one(x) : f64_log(PLUS(ONE_64, x)); }

Double f64_pow(Double x, Double y) {
    bool whole = f64_equal(f64_trunc(y), y), unit = f64_abs(x) == ONE_64;
    if (whole && abs(to_float(y)) <= 32.0) {
        Double product = ONE_64;
        for (int left = abs(to_int(y)); left != 0; left >>= 1, x = TIMES(x, x)) {
            if ((left & 1) != 0) product = TIMES(product, x);
        }
        return f64_signbit(y) ? f64_divide(ONE_64, product) : product;
    }
    if (x == ONE_64 || unit && f64_abs(y).bits == INFINITY_64) return ONE_64;
    if (f64_isnan(x) || f64_isnan(y) || f64_less(x, ZERO_64) && f64_isfinite(x) && !whole) return NAN_64;
    if (y == HALF_64) return f64_sqrt(f64_abs(x));
    Double exponent, rest = TIMES(y, log_parts(x, exponent)), y1 = Double(y.bits & ~0xffful);
    Double high = TIMES(y1, exponent), low = TIMES(MINUS(y, y1), exponent), twos = f64_trunc(high);
    float estimate = to_float(high) + to_float(rest) * LOG2_E;
    int more;
    Double size = PLUS(exp_parts(PLUS(TIMES(PLUS(MINUS(high, twos), low), LN_2_64), rest), more), ONE_64);
    size = scaled_by_two(size, to_int(twos) + more);
    if (is_zero(x) || !f64_isfinite(x) || !is_finite(estimate) || abs(estimate) > 1100.0) {
        size = Double(f64_abs(x).bits > ONE_64.bits != f64_signbit(y) ? INFINITY_64 : 0ul);
    }
    return whole && (to_int(y) & 1) != 0 ? f64_copysign(size, x) : size;
}

const uint TURNS_PER_RADIAN_64[] = {
    TURNS_PER_RADIAN, 0xf7aef158u, 0x6dc91b8eu, 0x909374b8u, 0x01924bbau, 0x82746487u, 0x3f877ac7u, 0x2c4a69cfu,
    0xba208d7du, 0x4baed121u, 0x3a671c09u, 0xad17df90u, 0x4e64758eu, 0x60d4ce7du, 0x272117e2u, 0xef7e4a0eu,
    0xc7fe25ffu, 0xf7816603u, 0xfbcbc462u, 0xd6829b47u, 0xdb4d9fb3u, 0xc9f2c26du, 0xd3d18fd9u, 0xa797fa8bu,
    0x5d49eeb1u, 0xfaf97c5eu, 0xcf41ce7du, 0xe294a4bau, 0x9afed7ecu, 0x47e35742u, 0x1580cc11u
};

Double shifted_sine(Double x, uint quarters) {
    Double angle = f64_abs(x);
    if (to_float(angle) > 0.785) {
        int exponent;
        uvec2 whole = unpackUint2x32(significand(x, exponent));
        uint last = (exponent + 64 >> 5) + 5, shift = exponent & 31, turns[6] = {0, 0, 0, 0, 0, 0};
        UNROLLED(part, 2) {
            uint64_t sum = 0;
            UNROLLED(i, 6 - part) {
                uint word = TURNS_PER_RADIAN_64[last - i] << shift | TURNS_PER_RADIAN_64[last - i + 1] >> 1 >> 31 - shift;
                sum = (sum >> 32) + uint64_t(word) * whole[part] + turns[i + part];
                turns[i + part] = uint(sum);
            }
        }
        uint64_t high = packUint2x32(uvec2(turns[4], turns[5])), low = packUint2x32(uvec2(turns[2], turns[3]));
        quarters += uint(high + (1ul << 61) >> 62);
        Double rest = PLUS(to_Double(int64_t(high << 2 | low >> 62)), nearest_double(false, low << 2, -64));
        angle = TIMES(rest, Double(HALF_PI_64.bits - (64ul << 52)));
    }
    int odd = int(~quarters & 1);
    Double size = TIMES(series(f64_negate(TIMES(angle, angle)), odd, 16 + odd, 2), odd != 0 ? angle : ONE_64);
    return !f64_isfinite(x) ? NAN_64 : (quarters & 2) != 0 ? f64_negate(size) : size;
}
Double f64_sin(Double x) { return shifted_sine(x, f64_signbit(x) ? 2 : 0); }
Double f64_cos(Double x) { return shifted_sine(x, 1); }

Double f64_atan2(Double y, Double x) {
    Double small = f64_minimum(f64_abs(x), f64_abs(y)), large = f64_maximum(f64_abs(x), f64_abs(y));
    Double ratio = is_zero(small) ? ZERO_64 : small == large ? ONE_64 : f64_divide(small, large);
    // Halving the angle twice brings it within the series' reach.
    [[dont_unroll]] for (int halvings = 0; halvings < 2; halvings++) {
        ratio = f64_divide(ratio, PLUS(ONE_64, f64_sqrt(PLUS(ONE_64, TIMES(ratio, ratio)))));
    }
    Double angle = scaled_by_two(PLUS(ratio, TIMES(ratio, odd_series(f64_negate(TIMES(ratio, ratio))))), 2);
    if (f64_abs(y).bits > f64_abs(x).bits) angle = MINUS(HALF_PI_64, angle);
    if (f64_signbit(x)) angle = MINUS(scaled_by_two(HALF_PI_64, 1), angle);
    return f64_isnan(x) || f64_isnan(y) ? NAN_64 : f64_copysign(angle, y);
}

Double f64_rsqrt(Double x) { return f64_divide(ONE_64, f64_sqrt(x)); }
Double f64_quick_exp(Double x) { return f64_exp(x); }
Double f64_quick_divide(Double x, Double y) { return f64_divide(x, y); }

#undef PLUS
#undef MINUS
#undef TIMES
