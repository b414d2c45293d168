"""What each arithmetic opcode computes, by the stem of its name. The types come from the rest of the name."""

from collections.abc import Callable

import numpy as np

from .waves import Array


def _amount(x: Array, n: Array) -> Array:
    """A shift counts modulo the width."""
    return n & 8 * x.itemsize - 1


def _shift_left(x: Array, n: Array) -> Array:
    return x << _amount(x, n)


def _shift_right(x: Array, n: Array) -> Array:
    return x >> _amount(x, n)


def _bit_field(x: Array, offset: Array, width: Array) -> Array:
    """Extends the sign if `x` is signed."""
    spare = 8 * x.itemsize - np.minimum(width, 8 * x.itemsize)
    return np.where(width == 0, 0, _shift_right(x, offset) << spare >> spare).astype(x.dtype)


def fused(a: Array, b: Array, c: Array) -> Array:
    """The product is exact in fp64."""
    return a.astype(np.float64) * b + c


def _bit_length(x: Array) -> Array:
    return np.frexp(x.view(f"u{x.itemsize}").astype(np.float64))[1]


def _joined(high: Array, low: Array) -> Array:
    return high.astype(np.uint64) << 32 | low


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    pool, result = _joined(high, low), np.uint64(0)
    for place in range(0, 32, 8):
        pick = selectors >> place & 255
        sign = (pool >> 16 * (pick & 3) + 15 & 1) * 255
        result = (
            result
            | np.select([pick < 8, pick < 12, pick == 12], [pool >> 8 * pick & 255, sign, 0 * sign], 255) << place
        )
    return result


def convert(x: Array, dtype: np.dtype) -> Array:
    """A float becomes an integer by truncation and saturation, with NaN as zero."""
    if x.dtype.kind == "f" and dtype.kind != "f":
        x = np.nan_to_num(x.astype(np.float64)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x.astype(dtype, copy=False)


def half_toward_zero(x: Array) -> Array:
    """Its bits."""
    nearest = x.astype(np.float16)
    return nearest.view(np.uint16).astype(np.uint32) - (abs(nearest) > abs(x))


def _class_of(x: Array) -> Array:
    """The bit that v_cmp_class tests."""
    bits = x.view(f"u{x.itemsize}")
    size = np.select([np.isinf(x), abs(x) >= np.finfo(x.dtype).tiny, bits << 1 != 0], [3, 2, 1])
    quiet = bits >> np.finfo(x.dtype).nmant - 1 & 1
    return 1 << np.where(np.isnan(x), quiet, np.where(np.signbit(x), 5 - size, 6 + size))


_least, _most = np.fmin, np.fmax  # they pass over NaN, as the hardware does

OPERATIONS: dict[str, Callable[..., Array]] = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "subrev": lambda a, b: b - a,
    "add3": lambda a, b, c: a + b + c,
    "mul": np.multiply,
    "mul_lo": np.multiply,
    "mul_hi": lambda a, b: a.astype(f"{a.dtype.kind}8") * b >> 32,
    "mad": lambda a, b, c: a * b + c,
    "fma": fused,
    "min": _least,
    "max": _most,
    "min3": lambda a, b, c: _least(_least(a, b), c),
    "max3": lambda a, b, c: _most(_most(a, b), c),
    "minmax": lambda a, b, c: _most(_least(a, b), c),
    "maxmin": lambda a, b, c: _least(_most(a, b), c),
    "med3": lambda a, b, c: _most(_least(a, b), _least(_most(a, b), c)),
    "abs": np.abs,
    "absdiff": lambda a, b: abs(a - b),
    "rcp": lambda a: 1 / a,
    "rsq": lambda a: 1 / np.sqrt(a),
    "sqrt": np.sqrt,
    "exp": np.exp2,
    "log": np.log2,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rndne": np.rint,
    "ldexp": lambda a, n: np.ldexp(a, n.view(f"i{n.itemsize}")),
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "or3": lambda a, b, c: a | b | c,
    "xor3": lambda a, b, c: a ^ b ^ c,
    "and_or": lambda a, b, c: a & b | c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "lshl": _shift_left,
    "lshr": _shift_right,
    "lshlrev": lambda n, x: _shift_left(x, n),
    "lshrrev": lambda n, x: _shift_right(x, n),
    "lshl_or": lambda x, n, c: _shift_left(x, n) | c,
    "lshl_add": lambda x, n, c: _shift_left(x, n) + c,
    "add_lshl": lambda a, b, n: _shift_left(a + b, n),
    "bfe": lambda x, offset, width=None: _bit_field(x, offset, offset >> 16 & 127 if width is None else width & 31),
    "bfi": lambda mask, a, b: mask & a | ~mask & b,
    "bfm": lambda width, offset: _shift_left(_shift_left(np.ones_like(width), width) - 1, offset),
    "brev": lambda x: sum((x >> bit & 1) << 31 - bit for bit in range(32)),
    "bitreplicate": lambda x: sum((x.astype(np.uint64) >> bit & 1) * 3 << 2 * bit for bit in range(32)),
    "clz": lambda x: np.where(x == 0, -1, 8 * x.itemsize - _bit_length(x)),
    "ctz": lambda x: _bit_length(x & -x) - 1,
    "sext": lambda x: x,
    "alignbit": lambda high, low, n: _joined(high, low) >> (n & 31),
    "alignbyte": lambda high, low, n: _joined(high, low) >> 8 * (n & 3),
    "perm": _permute_bytes,
    "pack": lambda low, high: low.view(np.uint16) | high.view(np.uint16).astype(np.uint32) << 16,
    "pack_ll": lambda low, high: low & 0xFFFF | high << 16,
    "pack_lh": lambda low, high: low & 0xFFFF | high & 0xFFFF0000,
    "pack_hh": lambda low, high: low >> 16 | high & 0xFFFF0000,
    "cvt_pkrtz": lambda low, high: half_toward_zero(low) | half_toward_zero(high) << 16,
}
# Other generations' names for the same, and the forms whose last source is a constant or the destination.
SYNONYMS = {
    "ashr": "lshr",
    "ashrrev": "lshrrev",
    "and_not1": "andn2",
    "or_not1": "orn2",
    "bfrev": "brev",
    "flbit": "clz",
    "ffbh": "clz",
    "ff1": "ctz",
    "ffbl": "ctz",
    "rcp_iflag": "rcp",
    "cvt_pk_rtz": "cvt_pkrtz",
    "mad_legacy": "mad",
    **dict.fromkeys(["fmac", "fmaak", "fmamk"], "fma"),
    **dict.fromkeys(["mac", "madak", "madmk"], "mad"),
}

COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lg": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
    "class": lambda x, classes: _class_of(x) & classes.view(f"u{classes.itemsize}") != 0,
}


def comparison(name: str) -> Callable[[Array, Array], Array]:
    """A leading n negates one, which makes it true of NaN."""
    if name in COMPARISONS:
        return COMPARISONS[name]
    plain = COMPARISONS[name.removeprefix("n")]
    return lambda a, b: ~plain(a, b)
