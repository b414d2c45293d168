"""The elementwise operators. Each is a row: a formula, in the notation of notation.py, over its schema's arguments.

A string argument selects the row whose key ends in it. Operators that PyTorch composes from these need no row.
"""

import re

_FLOORED = "r = fmod(self, other); below = r != 0 and (r < 0) != (other < 0)"
_FLOOR_DIVIDE = (
    f"{_FLOORED}; q = round((self - r) / other) - (1 if below else 0);"
    "self / other if other == 0 else q if q != 0 else copysign(0, self / other)"
)
_SIGMOID = "quick_divide(1, 1 + quick_exp(-self))"
# Stirling's series, after a shift to above 10. Below one half, by reflection.
_LOG_GAMMA = (
    "a = 1 - self if self < 0.5 else self; z = a + 10 if a < 10 else a; r = 1 / (z * z); u = a * (a + 9);"
    "shifted = u * (u + 8) * (u + 14) * (u + 18) * (u + 20) if a < 10 else 1;"
    "tail = (1 - r * (1 - r * (2 - r * (1.5 - r * (2.1212121212 - r * 4.832168))) / 7) / 30) / (12 * z);"
    "g = 0 if a == 1 or a == 2 else (z - 0.5) * log(z) - z + 0.9189385332046728 + tail - log(shifted);"
    "off = self - round(self); pole = abs(self) == inf or (self <= 0 and off == 0);"
    "inf if pole else g if self >= 0.5 else log(pi / abs(sin(pi * off))) - g"
)

ANY_NUMBER = {
    "add": "self + alpha * other",
    "sub": "self - alpha * other",
    "rsub": "other - alpha * self",
    "mul": "self * other",
    "div": "self / other",
    "neg": "-self",
    "abs": "abs(self)",
    "pow": "pow(self, exponent)",
    "fmod": "fmod(self, other)",
    "remainder": f"{_FLOORED}; r + other if below else r",
    "addcmul": "self + value * tensor1 * tensor2",
    "sign": "1 if self > 0 else -1 if self < 0 else 0",
    "sgn": "1 if self > 0 else -1 if self < 0 else 0",
    "heaviside": "values if self == 0 else 1 if self > 0 else 0",
    "maximum": "maximum(self, other)",
    "minimum": "minimum(self, other)",
    "fmax": "self if self > other or isnan(other) else other",
    "fmin": "self if self < other or isnan(other) else other",
    "clamp": "minimum(maximum(self, min), max)",
    "clamp_min": "maximum(self, min)",
    "clamp_max": "minimum(self, max)",
    "hardtanh": "minimum(maximum(self, min_val), max_val)",
    "relu": "maximum(self, 0)",
    "threshold": "value if self <= threshold else self",
    "eq": "self == other",
    "ne": "self != other",
    "lt": "self < other",
    "le": "self <= other",
    "gt": "self > other",
    "ge": "self >= other",
    "logical_not": "self == 0",
    "logical_and": "self != 0 and other != 0",
    "logical_or": "self != 0 or other != 0",
    "logical_xor": "(self != 0) != (other != 0)",
    "isnan": "isnan(self)",
    "isinf": "not (isfinite(self) or isnan(self))",
    "isposinf": "self > 0 and not isfinite(self)",
    "isneginf": "self < 0 and not isfinite(self)",
    "where": "self if condition else other",
    "masked_fill": "value if mask else self",
    "fill": "value",
    "zero": "0",
}

REAL = ANY_NUMBER | {
    "div trunc": "trunc(self / other)",
    "div floor": _FLOOR_DIVIDE,
    "floor_divide": _FLOOR_DIVIDE,
    "reciprocal": "1 / self",
    "addcdiv": "self + value * tensor1 / tensor2",
    "lerp": "self + weight * (end - self) if abs(weight) < 0.5 else end - (end - self) * (1 - weight)",
    "floor": "floor(self)",
    "ceil": "-floor(-self)",
    "trunc": "trunc(self)",
    "round": "round(self)",
    "frac": "self - trunc(self)",
    "signbit": "signbit(self)",
    "copysign": "copysign(self, other)",
    "nan_to_num": "nan if isnan(self) else self if isfinite(self) else posinf if self > 0 else neginf",
    "sqrt": "sqrt(self)",
    "rsqrt": "rsqrt(self)",
    "hypot": "big = maximum(abs(self), abs(other)); ratio = minimum(abs(self), abs(other)) / big;"
    "inf if abs(self) == inf or abs(other) == inf else 0 if big == 0 else big * sqrt(1 + ratio * ratio)",
    "exp": "exp(self)",
    "exp2": "pow(2, self)",
    "expm1": "expm1(self)",
    "log": "log(self)",
    "log2": "log2(self)",
    "log10": "log(self) * 0.4342944819032518",
    "log1p": "log1p(self)",
    "logaddexp": "maximum(self, other) + log1p(1 if self == other else exp(-abs(self - other)))",
    "logit": "p = self if eps < 0 else eps if self < eps else minimum(self, 1 - eps); log(p / (1 - p))",
    "xlogy": "0 if self == 0 and not isnan(other) else self * log(other)",
    "sin": "sin(self)",
    "cos": "cos(self)",
    "tan": "sin(self) / cos(self)",
    "sinc": "1 if self == 0 else sin(pi * self) / (pi * self)",
    "asin": "atan2(self, sqrt((1 - self) * (1 + self)))",
    "acos": "atan2(sqrt((1 - self) * (1 + self)), self)",
    "atan": "atan2(self, 1)",
    "atan2": "atan2(self, other)",
    "sinh": "e = expm1(abs(self)); copysign(0.5 * (e + 1 / (1 + 1 / e)), self)",
    "cosh": "e = exp(abs(self)); 0.5 * (e + 1 / e)",
    "tanh": "e = expm1(-2 * abs(self)); copysign(quick_divide(e, e + 2), self)",
    "asinh": "a = abs(self); copysign(log(a) + log(2) if a > 1e9 else log1p(a + a * a / (1 + sqrt(1 + a * a))), self)",
    "acosh": "t = self - 1; log(self) + log(2) if abs(t) > 1e9 else log1p(t + sqrt(t) * sqrt(t + 2))",
    "atanh": "0.5 * (log1p(self) - log1p(-self))",
    "angle": "pi if self < 0 else self * 0 if isnan(self) else 0",
    "erf": "erf(self)",
    "erfc": "erfc(self)",
    "lgamma": _LOG_GAMMA,
    "sigmoid": _SIGMOID,
    "silu": f"self * {_SIGMOID}",
    "gelu none": "0.5 * self * erfc(self * -0.7071067811865476)",
    # 1 + tanh(u) is twice the sigmoid of 2u.
    "gelu tanh": "quick_divide(self, 1 + quick_exp(self * (-1.5957691216057308 - 0.07135481627260025 * self * self)))",
    "mish": "e = quick_exp(minimum(self, 20)); n = e * (e + 2); self * quick_divide(n, n + 2)",
    "softplus": "self if self * beta > threshold else log1p(exp(self * beta)) / beta",
    "elu": "scale * (self if self > 0 else alpha * expm1(self * input_scale))",
    "celu": "self if self > 0 else alpha * expm1(self / alpha)",
    "leaky_relu": "self if self > 0 else self * negative_slope",
    "_prelu_kernel": "self if self > 0 else self * weight",
    "hardsigmoid": "minimum(maximum(self + 3, 0), 6) / 6",
    "hardswish": "self * minimum(maximum(self + 3, 0), 6) / 6",
    "hardshrink": "0 if abs(self) <= lambd else self",
    "softshrink": "self - lambd if self > lambd else self + lambd if self < -lambd else self * 0",
}

REAL |= {
    "sigmoid_backward": "grad_output * (1 - output) * output",
    "tanh_backward": "grad_output * (1 - output * output)",
    "silu_backward": f"s = {_SIGMOID}; grad_output * s * (1 + self * (1 - s))",
    "gelu_backward none": "density = 0.3989422804014327 * exp(-0.5 * self * self);"
    "grad_output * (0.5 * erfc(self * -0.7071067811865476) + self * density)",
    "gelu_backward tanh": "c = 0.07135481627260025 * self * self;"
    "s = quick_divide(1, 1 + quick_exp(-self * (1.5957691216057308 + c)));"
    "grad_output * (s + s * (1 - s) * self * (1.5957691216057308 + 3 * c))",
    "mish_backward": "e = quick_exp(minimum(self, 20)); n = e * (e + 2); t = quick_divide(n, n + 2);"
    f"grad_output * (t + self * {_SIGMOID} * (1 - t * t))",
    "softplus_backward": "grad_output if self * beta > threshold else grad_output / (1 + exp(-self * beta))",
    "elu_backward": "x = self_or_result;"
    "slope = x + alpha * scale if is_result != 0 else alpha * scale * exp(x * input_scale);"
    "grad_output * (input_scale * slope if x <= 0 else scale)",
    "threshold_backward": "0 if self <= threshold else grad_output",
    "leaky_relu_backward": "grad_output if self > 0 else grad_output * negative_slope",
    "hardtanh_backward": "0 if self <= min_val or self >= max_val else grad_output",
    "hardsigmoid_backward": "grad_output / 6 if abs(self) < 3 else 0",
    "hardswish_backward": "0 if self <= -3 else grad_output * (self / 3 + 0.5) if self < 3 else grad_output",
}

IN_DOUBLE = {"lgamma"}
"""Rows whose terms cancel too much for fp32."""

INTEGER = ANY_NUMBER | {
    "div trunc": "self / other",
    **dict.fromkeys(("div floor", "floor_divide"), f"{_FLOORED}; self / other - (1 if below else 0)"),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "nan_to_num"), "self"),
    "signbit": "self < 0",
    "bitwise_and": "self & other",
    "bitwise_or": "self | other",
    "bitwise_xor": "self ^ other",
    "bitwise_not": "~self",
    **dict.fromkeys(("bitwise_left_shift", "__lshift__", "__ilshift__"), "left_shift(self, other)"),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__", "__irshift__"), "right_shift(self, other)"),
}

BOOLEAN = INTEGER | {"bitwise_not": "self == 0"}


def _each_part(text: str, *names: str) -> tuple[str, str]:
    return text, re.sub(rf"\b({'|'.join(names)})\b", r"\1_i", text)


def _sum(first: str, sign: str, second: str) -> tuple[str, str]:
    return (
        f"{first} {sign} ({second} if alpha == 1 and alpha_i == 0 else alpha * {second} - alpha_i * {second}_i)",
        f"{first}_i {sign} ({second}_i if alpha == 1 and alpha_i == 0 else alpha * {second}_i + alpha_i * {second})",
    )


# Scaling a divisor first keeps its square in range.
_UNIT = "s = maximum(abs(other), abs(other_i)); c = other / s; d = other_i / s; n = c * c + d * d"


COMPLEX: dict[str, tuple[str, ...]] = {
    "add": _sum("self", "+", "other"),
    "sub": _sum("self", "-", "other"),
    "rsub": _sum("other", "-", "self"),
    "mul": ("self * other - self_i * other_i", "self * other_i + self_i * other"),
    "div": (
        f"{_UNIT}; (self if s == 0 else (self * c + self_i * d) / n) / s",
        f"{_UNIT}; (self_i if s == 0 else (self_i * c - self * d) / n) / s",
    ),
    "neg": ("-self", "-self_i"),
    "_conj_physical": ("self", "-self_i"),
    "conj_physical": ("self", "-self_i"),
    "exp": ("exp(self) * cos(self_i)", "self_i if self_i == 0 else exp(self) * sin(self_i)"),
    "polar": ("abs * cos(angle)", "abs * sin(angle)"),
    "complex": ("real", "imag"),
    "abs": (REAL["hypot"].replace("other", "self_i"),),
    "angle": ("atan2(self_i, self)",),
    "eq": ("self == other and self_i == other_i",),
    "ne": ("self != other or self_i != other_i",),
    **{name: _each_part(REAL[name], "self", "other", "value") for name in ("where", "masked_fill", "fill", "zero")},
}
"""The real part and, unless the result is real, the imaginary one. `x_i` is the imaginary part of `x`."""
