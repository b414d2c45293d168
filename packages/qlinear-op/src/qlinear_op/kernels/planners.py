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
    Quantized,
    Read,
    Result,
    View,
    applied_to,
    ceil_div,
    engines,
    formula,
    gemm,
    int8,
    is_loadable,
    lined_up,
    quantize,
    scaling,
    strided,
)

from ..formats import FORMATS, Packed, check, check_product
from .loaders import decoder, fits_fp16

KIND = "low-bit"
_HERE = Path(__file__).parent
_THREADS = 256
_LARGEST_TEMPORARY = 256 << 20
_USES_OF_BLOCKS, _USES_OF_BYTES = 512, 2048


def linear(
    plan: Plan, source: View, bias: View | None, down: View | None, up: View | None, *fields: Any, exact: bool = False
) -> View:
    weight = _weight(plan, fields)
    check_product(source, weight, bias, down, up)
    problem = Problem(1, math.prod(source.shape[:-1]), weight.rows, weight.depth)
    out = plan.empty((*source.shape[:-1], weight.rows), source.dtype)
    if not out.count:
        return out
    if weight.format == "plain":
        weight = weight._replace(data=_by_rows(plan, weight.data, problem.m))
    engine = None if exact else _int8_engine(plan, source.dtype, weight, problem)
    if not engine:
        source = lined_up(plan, source, problem.n)
    epilogue: Expression = Result()
    for addend in (bias, _times(plan, _times(plan, source, down), up) if down and up else None):
        if addend:
            epilogue = formula("sum + addend", sum=epilogue, addend=addend)
    if engine:
        int8.linear(plan, engine, source, _in_int8(plan, weight), out, epilogue)
    else:
        _exact_linear(plan, source, weight, problem, out, epilogue)
    return out


def _int8_engine(plan: Plan, dtype: torch.dtype, weight: Packed[View], problem: Problem) -> Engine | None:
    integers = weight.format == "int4" or FORMATS[weight.format].planes or _is_int8(weight)
    if _scales_columns(weight) or (weight.rotation and not (integers and weight.depth % 16 == 0)):
        return None
    coarse = weight.data.dtype.itemsize == 1 and weight.format != "Q8_0"
    return int8.choose(plan, dtype, problem, coarse=coarse, stored=bool(weight.rotation) and _is_int8(weight))


def _in_int8(plan: Plan, weight: Packed[View]) -> Quantized:
    """A weight that is stored rotated keeps its codes. Any other is rotated and quantised anew, into a temporary."""
    scale = weight.scale and _per_row(weight.scale)
    if weight.rotation:
        as_stored = _is_int8(weight) and is_loadable(weight.data)
        codes = weight.data if as_stored else dequantize(plan, torch.int8, *weight._replace(scale=None, rotation=0))
        scale = scale or plan.table(torch.ones(1, device="cpu"))
        return Quantized(codes.unsqueeze(0), scale.unsqueeze(0), weight.rotation)
    b, shape = decoder(plan, weight, torch.float32), (1, weight.rows, weight.depth)
    return quantize(plan, b.loader, shape, epilogue=_scaled(b.gain, scale))


def _is_int8(weight: Packed[View]) -> bool:
    return weight.format == "plain" and weight.data.dtype == torch.int8


def _scales_columns(weight: Packed[View]) -> bool:
    return weight.scale is not None and weight.scale.rank == 2 and weight.scale.shape[1] > 1


def _exact_linear(
    plan: Plan, source: View, weight: Packed[View], problem: Problem, out: View, epilogue: Expression
) -> None:
    gain, scale = 1.0, weight.scale
    if weight.rotation:
        # The rotation is its own transpose, so it can move to the input. An average of that cannot overflow.
        source = _rotate(plan, source, weight.rotation, 1 / weight.rotation, source.dtype)
        gain = math.sqrt(weight.rotation)
    if scale and _scales_columns(weight):
        scaled = formula("x * scale", x=source, scale=scale.select(0, 0))
        source, scale = plan.elementwise(plan.empty(source.shape, torch.float32), scaled), None
    kind, scales = KIND if weight.data.dtype.itemsize == 1 else "linear", []
    engine = engines.choose(plan, source.dtype, kind, problem.reuse, problem.operations)
    if engine.scales(source.dtype):
        source, a_scales = scaling.in_fp16(plan, engine, source, [source.rank - 1])
        scales = [a_scales]
        if engine is engines.PACKED_FP16 or not fits_fp16(weight):
            bare = weight._replace(scale=None, rotation=0)
            dtype = torch.float16 if fits_fp16(weight) else torch.bfloat16
            data = bare.data if bare.format == "plain" else dequantize(plan, dtype, *bare)
            data, b_scales = scaling.in_fp16(plan, engine, data, [1])
            weight, scales = Packed(data, "plain", weight.rows, weight.depth), [a_scales, b_scales.move(1, 0)]
    if _pays_to_unpack(engine, weight, source.dtype, problem.m):
        data = dequantize(plan, source.dtype, *weight._replace(scale=None, rotation=0))
        weight, kind = Packed(data, "plain", weight.rows, weight.depth), "linear"
    b = decoder(plan, weight, source.dtype)

    epilogue = applied_to(epilogue, _scaled(gain * b.gain, scale and _per_row(scale)))
    epilogue = scaling.descaled(epilogue, *scales) if scales else epilogue
    gemm(plan, engine, strided(source), b.loader, problem, out, epilogue, kind)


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
