"""Plans the two operators."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vk_runtime.extension import (
    BYTE_COST,
    CHUNK,
    Divisor,
    Engine,
    Expression,
    Kernel,
    Plan,
    Problem,
    Read,
    Result,
    View,
    ceil_div,
    engines,
    formula,
    gemm,
    lined_up,
    scaling,
    strided,
)

from ..formats import Packed, check, check_product
from .loaders import decoder, fits_fp16

KIND = "low-bit"
_HERE = Path(__file__).parent
_THREADS = 256
_LARGEST_TEMPORARY = 256 << 20
_USES_OF_BLOCKS, _USES_OF_BYTES = 512, 2048


def linear(plan: Plan, source: View, bias: View | None, down: View | None, up: View | None, *fields: Any) -> View:
    weight = _weight(plan, fields)
    check_product(source, weight, bias, down, up)
    problem = Problem(1, math.prod(source.shape[:-1]), weight.rows, weight.depth)
    out = plan.empty((*source.shape[:-1], weight.rows), source.dtype)
    if not out.count:
        return out
    source = lined_up(plan, source, problem.n)
    side = _times(plan, _times(plan, source, down), up) if down and up else None

    gain, scale = 1.0, weight.scale
    if weight.rotation:
        # The rotation is its own transpose, so it can move to the input. An average of that cannot overflow.
        source = _rotate(plan, source, weight.rotation, 1 / weight.rotation, source.dtype)
        gain = math.sqrt(weight.rotation)
    if scale and scale.rank == 2 and scale.shape[1] > 1:
        scaled = formula("x * scale", x=source, scale=scale.select(0, 0))
        source, scale = plan.elementwise(plan.empty(source.shape, torch.float32), scaled), None
    kind, scales = KIND if weight.data.dtype.itemsize == 1 else "linear", []
    if weight.format == "plain":
        weight = weight._replace(data=_by_rows(plan, weight.data, problem.m))
    engine = engines.choose(plan, source.dtype, kind, problem.reuse)
    if engine.scales(source.dtype):
        source, a_scales = scaling.in_fp16(plan, source, [source.rank - 1])
        scales = [a_scales]
        if not fits_fp16(weight):
            bare = weight._replace(scale=None, rotation=0)
            data = bare.data if bare.format == "plain" else dequantize(plan, torch.bfloat16, *bare)
            data, b_scales = scaling.in_fp16(plan, data, [1])
            weight, scales = Packed(data, "plain", weight.rows, weight.depth), [a_scales, b_scales.move(1, 0)]
    if _pays_to_unpack(engine, weight, source.dtype, problem.m):
        data = dequantize(plan, source.dtype, *weight._replace(scale=None, rotation=0))
        weight, kind = Packed(data, "plain", weight.rows, weight.depth), "linear"
    b = decoder(plan, weight, source.dtype)

    epilogue = _scaled(gain * b.gain, scale and _per_row(scale))
    epilogue = scaling.descaled(epilogue, *scales) if scales else epilogue
    for addend in (bias, side):
        if addend:
            epilogue = formula("sum + addend", sum=epilogue, addend=addend)
    gemm(plan, engine, strided(source), b.loader, problem, out, epilogue, kind)
    return out


def dequantize(plan: Plan, dtype: torch.dtype, *fields: Any) -> View:
    weight = _weight(plan, fields)
    check(weight)
    out = plan.empty((weight.rows, weight.depth), torch.float32 if weight.rotation else dtype)
    b = decoder(plan, weight, torch.float32)
    chunks = max(1, ceil_div(weight.depth, CHUNK))
    kernel = Kernel(
        _HERE / "unpack.comp",
        KIND,
        f"unpack {weight.rows}x{weight.depth} from {weight.format}",
        groups=ceil_div(weight.rows * chunks, _THREADS),
        cost=BYTE_COST * out.count * (out.dtype.itemsize + b.loader.element_bytes),
        arguments={
            "rows": weight.rows,
            "depth": weight.depth,
            "chunks": Divisor(chunks),
            **b.loader.named_arguments("b"),
        },
        defines=b.loader.named_defines("b") | engines.FMA.defines,
        threads=_THREADS,
        width=1 if weight.depth % CHUNK else CHUNK,
    )
    scale = weight.scale
    plan.launch(kernel, out, _scaled(b.gain, scale and (scale if scale.rank == 2 else _per_row(scale).unsqueeze(1))))
    return _rotate(plan, out, weight.rotation, weight.rotation**-0.5, dtype) if weight.rotation else out


def _pays_to_unpack(engine: Engine, weight: Packed[View], dtype: torch.dtype, uses: int) -> bool:
    """Every tile along M decodes the whole weight again. Past some number, one pass through a temporary is cheaper."""
    if dtype.itemsize > 2 or weight.data.dtype.itemsize > 1 or 2 * weight.rows * weight.depth > _LARGEST_TEMPORARY:
        return False
    if weight.format != "plain":
        return uses >= _USES_OF_BLOCKS
    return uses >= _USES_OF_BYTES and engine.matrix_cores


def _weight(plan: Plan, fields: tuple[Any, ...]) -> Packed[View]:
    weight: Packed[Any] = Packed(*fields)
    if isinstance(weight.scale, float):  # a CPU tensor of no dimensions
        return weight._replace(scale=plan.table(torch.tensor([weight.scale], dtype=torch.float32, device="cpu")))
    return weight


def _per_row(scale: View) -> View:
    return scale.strided((scale.count,), (scale.strides[0] if scale.count > 1 else 0,))


def _scaled(gain: float, scale: View | None) -> Expression:
    if scale:
        return formula(f"sum * ({gain} * scale)", sum=Result(), scale=scale)
    return Result() if gain == 1 else formula(f"sum * {gain}", sum=Result())


def _by_rows(plan: Plan, data: View, uses: int) -> View:
    if data.strides[1] != 1 and data.strides[0] == 1 and not data.apparent:
        return lined_up(plan, replace(data.move(0, 1), whole=data.whole), uses, transposed=True)
    return lined_up(plan, data, uses)


def _times(plan: Plan, source: View, factor: View) -> View:
    problem = Problem(1, math.prod(source.shape[:-1]), *factor.shape)
    out = plan.empty((*source.shape[:-1], problem.n), source.dtype)
    gemm(plan, engines.choose(plan, source.dtype, "linear"), strided(source), strided(factor), problem, out)
    return out


def _rotate(plan: Plan, source: View, size: int, gain: float, dtype: torch.dtype) -> View:
    out = plan.empty(source.shape, dtype)
    kernel = Kernel(
        _HERE / "rotate.comp",
        KIND,
        f"rotate {source.count} by {size}",
        groups=ceil_div(source.count, 4 * _THREADS),
        cost=BYTE_COST * source.count * (source.dtype.itemsize + dtype.itemsize),
        arguments={"source": Read(source), "count": source.count},
        defines={"STAGES": size.bit_length() // 2},
        threads=_THREADS,
        width=4,
    )
    plan.launch(kernel, out, _scaled(gain, None))
    return out
