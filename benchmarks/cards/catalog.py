"""Operators at the sizes of real models. Between them they launch every default kernel."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

import qlinear_op
from benchmarks import formats
from vk_runtime.kernels.attention.blocks import HEAD_SIZES
from vk_runtime.kernels.core.integers import round_up

from . import choices
from .choices import Choice


class Entry(NamedTuple):
    name: str
    run: Callable[[], object]
    choice: Choice | None = None


def _on(
    dtype: torch.dtype, function: Callable[..., object], *shapes: tuple[int, ...], **options: object
) -> Callable[[], object]:
    return lambda: function(*(torch.empty(shape, dtype=dtype, device="vk") for shape in shapes), **options)


def _gated(x: torch.Tensor, weight: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return x + gate * F.gelu(F.linear(x, weight))


@functools.cache
def weights(rows: int, depth: int, dtype: torch.dtype) -> dict[str, qlinear_op.Packed]:
    """A seeded weight in every format."""
    torch.manual_seed(0)
    made, padded = formats.samples(rows, depth, dtype), formats.samples(round_up(rows, 128), depth, dtype)
    for name, form in qlinear_op.FORMATS.items():
        if form.tiled_scales:
            made[name] = padded[name]._replace(rows=rows, block_scale=padded[name].block_scale.clamp(112, 119))
        elif form.planes:
            data = torch.randint(-128, 128, (rows, depth // form.block * form.block_bytes), dtype=torch.int8)
            made[name] = qlinear_op.Packed(
                data, name, rows, depth, torch.rand(rows) / 99, torch.rand(rows, depth // 32)
            )
    return made


def _low_bit(dtype: torch.dtype, name: str, rows: int) -> Callable[[], object]:
    return _on(
        dtype, lambda x: qlinear_op.linear(x, qlinear_op.moved(weights(256, 3072, dtype)[name], "vk")), (rows, 3072)
    )


def _of_engine(engine: Choice, tuning: bool) -> Iterator[Entry]:
    on = functools.partial(_on, engine.dtype)
    for choice in choices.with_tiles(engine, tuning):
        yield Entry("gemm", on(F.linear, (4096, 3072), (3840, 3072), (3840,)), choice)
        if not engine.engine.is_int8:
            yield Entry("conv", on(F.conv2d, (2, 320, 64, 64), (320, 320, 3, 3), (320,), padding=1), choice)
    best = choices.with_tiles(engine, False)[0]
    yield Entry("gemm-gated", on(_gated, (4096, 3072), (3072, 3072), (3072,)), best)
    if engine.engine.is_int8:
        for depth in (320, 1280, 5120, 12288, 16384):
            yield Entry(f"quantize-{depth}", on(F.linear, (4096, depth), (3840, depth)), best)
    else:
        yield Entry("gemm-unaligned", on(torch.bmm, (8, 333, 77), (8, 77, 91)), best)
        yield Entry("conv-4-channels", on(F.conv2d, (2, 4, 64, 64), (320, 4, 3, 3), (320,), padding=1), best)
        yield Entry("conv-3d", on(F.conv3d, (1, 96, 6, 120, 208), (96, 96, 3, 3, 3), padding=(0, 1, 1)), best)
        yield Entry("conv-transposed", on(F.conv_transpose2d, (1, 128, 64, 64), (128, 128, 4, 4), stride=2), best)
    if engine.dtype != torch.float32:
        for name in weights(256, 3072, engine.dtype):
            yield Entry(f"lowbit-{name}", _low_bit(engine.dtype, name, 256), best)
    for size in sorted({40, 80, *HEAD_SIZES}):
        attend = functools.partial(on, engine.attention, *[(1, 8, 1000, size)] * 3)
        for choice in choices.with_blocks(engine, size, tuning):
            yield Entry(f"attention-{size}", attend(), choice)
        for choice in choices.with_blocks(engine, size, False, masked=True):
            yield Entry(f"attention-{size}-masked", attend((1000, 1000)), choice)
        for choice in choices.with_blocks(engine, size, False):
            yield Entry(f"attention-{size}-causal", attend(is_causal=True), choice)


def _others(dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], object]]]:
    """With the engine and the tile that the runtime picks."""
    on = functools.partial(_on, dtype)
    for rows, columns, depth in itertools.product((1, 4, 77, 2048), (16, 1280), (320, 5120)):
        yield "linear", on(F.linear, (rows, depth), (columns, depth), (columns,))
    for inputs, outputs, side in ((320, 320, 64), (1280, 1280, 8), (128, 3, 512)):
        yield "conv", on(F.conv2d, (2, inputs, side, side), (outputs, inputs, 3, 3), (outputs,), padding=1)
    for queries, size in ((1000, 128), (1000, 512), (1, 64), (1, 128), (1, 256)):
        yield "attention", on(F.scaled_dot_product_attention, (1, 8, queries, size), *[(1, 8, 1000, size)] * 2)
    yield "norm", on(lambda x: F.silu(F.group_norm(x, 32)), (2, 320, 64, 64))
    for length in (128, 1280, 3072, 20000):
        yield "norm", on(F.layer_norm, (4096, length), normalized_shape=[length])
        yield "norm", on(F.rms_norm, (4096, length), normalized_shape=[length])
        yield "softmax", on(torch.softmax, (4096, length), dim=1)
    for name, dim in itertools.product(("sum", "var", "argmax", "cumsum", "sort"), (0, 1)):
        yield name, on(getattr(torch, name), (1000, 1000), dim=dim)
    for mode in ("nearest", "bilinear", "bicubic", "area"):
        yield "interpolate", on(F.interpolate, (1, 64, 50, 50), scale_factor=1.5, mode=mode)
    yield "pool", on(F.max_pool2d, (1, 64, 50, 50), kernel_size=3)
    yield "float64", on(lambda x: x.double().sin(), (1000, 64))
    yield "embedding", on(lambda table: F.embedding(torch.arange(77, device="vk"), table), (1000, 768))
    if dtype != torch.float32:
        for name in weights(256, 3072, dtype):
            for rows in (1, 4):
                yield f"gemv-{name}", _low_bit(dtype, name, rows)
            yield f"unpack-{name}", _low_bit(dtype, name, 4096)


def entries(tuning: bool) -> Iterator[Entry]:
    """`tuning` adds the tiles and blocks that only `tune` tries."""
    for engine in choices.engines():
        for entry in _of_engine(engine, tuning):
            yield entry._replace(name=f"{entry.name} {entry.choice}")
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for name, run in _others(dtype):
            yield Entry(f"other-{name} {str(dtype).removeprefix('torch.')}", run)
