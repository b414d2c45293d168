"""The formats, and what makes a weight in each well formed. Kernels check no address, so these checks must be whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
PLAIN_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, *FLOATS)
ROTATIONS = (4, 16, 64, 256, 1024)
_GROUP_SCALES = (torch.float8_e4m3fn, torch.float32)


@dataclass(frozen=True)
class Format:
    decoder: str
    """Its file in kernels/decoders."""
    block: int
    block_bytes: int
    """A row of the data is a run of blocks, each with `block` elements in this many bytes."""
    gguf: bool = False
    tiled_scales: bool = False
    """One byte of scale for each block, in cuBLAS's tiles. The data may be padded in both directions."""
    planes: tuple[int, ...] = ()
    """A row holds the codes' low bits, then their high bits, in fields of these widths. A code's level times its
    group's scale, rounded, is an int8."""

    @property
    def alignment(self) -> int:
        return math.gcd(self.block_bytes, 16)


FORMATS = {
    "plain": Format("bytes.glsl", 1, 1),
    "int4": Format("int4.glsl", 8, 4),
    "awq": Format("awq.glsl", 8, 4),
    "mxfp8": Format("mxfp8.glsl", 32, 32, tiled_scales=True),
    "nvfp4": Format("nvfp4.glsl", 16, 8, tiled_scales=True),
    "w3a8": Format("planes.glsl", 64, 24, planes=(2, 1)),
    "w4a8": Format("planes.glsl", 8, 4, planes=(4,)),
    "w5a8": Format("planes.glsl", 64, 40, planes=(4, 1)),
    "w6a8": Format("planes.glsl", 32, 24, planes=(4, 2)),
    "Q8_0": Format("q8_0.glsl", 32, 34, gguf=True),
    "Q4_0": Format("q4_q5.glsl", 32, 18, gguf=True),
    "Q4_1": Format("q4_q5.glsl", 32, 20, gguf=True),
    "Q5_0": Format("q4_q5.glsl", 32, 22, gguf=True),
    "Q5_1": Format("q4_q5.glsl", 32, 24, gguf=True),
    "Q2_K": Format("q2_k.glsl", 256, 84, gguf=True),
    "Q3_K": Format("q3_k.glsl", 256, 110, gguf=True),
    "Q4_K": Format("q4_q5_k.glsl", 256, 144, gguf=True),
    "Q5_K": Format("q4_q5_k.glsl", 256, 176, gguf=True),
    "Q6_K": Format("q6_k.glsl", 256, 210, gguf=True),
    "IQ4_NL": Format("iq4.glsl", 32, 18, gguf=True),
    "IQ4_XS": Format("iq4.glsl", 256, 136, gguf=True),
}


class Shaped(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> torch.dtype: ...


class Packed[Array: Shaped](NamedTuple):
    """A weight of `rows` outputs by `depth` inputs: its decoded data, times `scale`, times the rotation."""

    data: Array
    format: str
    rows: int
    depth: int
    scale: Array | None = None
    """One number, [rows], [rows, 1] or [1, depth]."""
    block_scale: Array | None = None
    block_zero: Array | None = None
    rotation: int = 0
    """ConvRot's group size."""
    codebook: Array | None = None
    """The level of each code, for formats in planes. Without one, levels count up from minus half the codes."""


def tiles_across[Array: Shaped](weight: Packed[Array]) -> int:
    return -(-weight.data.shape[1] // (4 * FORMATS[weight.format].block_bytes))


def check[Array: Shaped](weight: Packed[Array]) -> None:
    """Raises ValueError, naming the part at fault."""
    data, name, rows, depth, scale, block_scale, block_zero, rotation, codebook = weight
    if name not in FORMATS:
        raise ValueError(f"There is no weight format {name!r}. The formats are {', '.join(FORMATS)}.")
    form = FORMATS[name]

    def require(holds: bool, part: str, found: Shaped | None, wanted: str) -> None:
        if not holds:
            given = "none" if found is None else f"{list(found.shape)} of {found.dtype}"
            raise ValueError(f"A {rows}x{depth} weight in {name} format needs {wanted} as its {part}, not {given}.")

    if depth % form.block and not form.tiled_scales:
        raise ValueError(f"The rows of a weight in {name} format hold a multiple of {form.block}, not {depth}.")
    width = -(-depth // form.block) * form.block_bytes
    if name == "plain":
        require(data.dtype in PLAIN_DTYPES, "data", data, "fp8, int8, fp16, bf16 or fp32")
    else:
        require(data.dtype.itemsize == 1, "data", data, "bytes")
    padded = form.tiled_scales and len(data.shape) == 2 and data.shape[0] >= rows >= 0 and data.shape[1] == width
    require(padded or tuple(data.shape) == (rows, width), "data", data, f"[{rows}, {width}]")

    if scale is not None:
        shapes = [(), (1,), (1, 1), (rows,), (rows, 1), (1, depth)]
        fits = tuple(scale.shape) in shapes and scale.dtype in FLOATS
        require(fits, "scale", scale, "one float, or one for each row or column")
    if form.tiled_scales:
        count = -(-rows // 128) * tiles_across(weight) * 512
        fits = block_scale is not None and block_scale.dtype.itemsize == 1 and math.prod(block_scale.shape) >= count
        require(fits, "block_scale", block_scale, f"{count} bytes")
    elif name == "awq":
        groups = block_scale.shape[0] if block_scale is not None and block_scale.shape else 0
        for part, found in (("block_scale", block_scale), ("block_zero", block_zero)):
            fits = groups > 0 and depth % (8 * groups) == 0 and found is not None and block_scale is not None
            fits = fits and tuple(found.shape) == (groups, rows) and found.dtype == block_scale.dtype in FLOATS  # type: ignore[union-attr]
            require(fits, part, found, f"floats of shape [groups, {rows}], for groups of a multiple of 8,")
    elif form.planes:
        groups = block_scale.shape[-1] if block_scale is not None and block_scale.shape else 0
        fits = groups > 0 and depth > 0 and depth % (8 * groups) == 0 and block_scale is not None
        fits = fits and tuple(block_scale.shape) == (rows, groups) and block_scale.dtype in _GROUP_SCALES  # type: ignore[union-attr]
        require(fits, "block_scale", block_scale, f"e4m3 or fp32 of [{rows}, groups], for groups of a multiple of 8,")
    else:
        require(block_scale is None, "block_scale", block_scale, "nothing")
    require(name == "awq" or block_zero is None, "block_zero", block_zero, "nothing")
    if codebook is not None:
        levels = 1 << sum(form.planes)
        fits = bool(form.planes) and tuple(codebook.shape) == (levels,) and codebook.dtype == torch.float32
        require(fits, "codebook", codebook, f"{levels} levels in fp32" if form.planes else "nothing")
    if rotation and (rotation not in ROTATIONS or depth % rotation):
        raise ValueError(f"A rotation's size must be one of {ROTATIONS} and divide {depth}, unlike {rotation}.")


def check_product[Array: Shaped](
    source: Array, weight: Packed[Array], bias: Array | None, down: Array | None, up: Array | None
) -> None:
    check(weight)
    rows, depth = weight.rows, weight.depth
    if source.dtype not in FLOATS or tuple(source.shape[-1:]) != (depth,):
        raise ValueError(
            f"The input must be fp16, bf16 or fp32 of shape [..., {depth}], not {list(source.shape)} of {source.dtype}."
        )
    if bias is not None and (tuple(bias.shape) != (rows,) or not bias.dtype.is_floating_point):
        raise ValueError(f"The bias must be {rows} floats, not {list(bias.shape)} of {bias.dtype}.")
    factors = [(*factor.shape, factor.dtype) for factor in (down, up) if factor is not None]
    if factors and factors != [(factors[0][0], depth, source.dtype), (rows, factors[0][0], source.dtype)]:
        raise ValueError(f"down and up must be [rank, {depth}] and [{rows}, rank] of {source.dtype}, not {factors}.")
