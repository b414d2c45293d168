"""Attention's operands in int8, as in SageAttention: Q and K on either engine, and on dot4 also P and V."""

import math
from pathlib import Path

import torch

from ..core.arguments import Argument, Divisor, Index, Read, Write
from ..core.expression import formula
from ..core.integers import ceil_div, round_up
from ..core.kernel import BYTE_COST, Kernel
from ..core.plan import Plan
from ..core.view import View
from ..gemm import engines
from ..gemm.engines import DOT4, INT8_MATRIX, Engine
from ..gemm.loader import strided
from ..gemm.quantize import KIND as QUANTIZING
from ..gemm.quantize import quantize
from ..gemm.workgroup import matrix_shape
from ..reduction.reduce import SUM, reduce
from .flash import INT8_KIND
from .workgroup import GROUP_KEYS, GROUP_ROWS, LONGEST_TILE, Engines

HEAD_MULTIPLE = 32  # the longest K of any matrix core


def choose(plan: Plan, exact: Engine) -> Engines | None:
    """The engines that take the place of `exact`, if they are the faster."""
    engine = INT8_MATRIX if exact.matrix_cores else DOT4
    if engine not in engines.usable(plan, INT8_KIND, QUANTIZING):
        return None
    if exact.matrix_cores and matrix_shape(plan.adapter, engine)[:2] != matrix_shape(plan.adapter, exact)[:2]:
        return None
    if engines.policy(plan) != "always" and engines.speed(plan, engine) <= engines.speed(plan, exact):
        return None
    return Engines(engine, exact if exact.matrix_cores else engine)


def quantized(plan: Plan, view: View, rows_per_scale: int, *, smoothed: bool) -> tuple[View, View]:
    """The codes and the scales of [*batch, rows, size].

    Keys are `smoothed`: they have much in common, which would use up their range. Subtracting their mean shifts all of
    a query's scores alike, so the softmax stays the same.
    """
    *batch, rows, size = view.shape
    mean = None
    if smoothed:
        total = plan.contiguous(reduce(plan, view, [view.rank - 2], SUM))
        mean = strided(plan.elementwise(total, formula("x / n", x=total, n=plan.scalar(rows))), len(batch))
    codes, scales, _ = quantize(
        plan,
        strided(view, len(batch)),
        (math.prod(batch), rows, size),
        rotation=64 if -size % 64 < HEAD_MULTIPLE else 16,
        rows_per_scale=rows_per_scale,
        mean=mean,
        multiple=HEAD_MULTIPLE,
    )
    return plan.reshape(codes, (*batch, *codes.shape[1:])), plan.reshape(scales, (*batch, scales.shape[1], 1))


def packed_values(plan: Plan, view: View, columns: int) -> View:
    """[*batch, keys, size] as pack_values.comp lays it out, in rows of 4 * `columns` bytes."""
    *batch, keys, size = view.shape
    head_groups, threads = round_up(keys, LONGEST_TILE) // GROUP_KEYS, 128
    groups = math.prod(batch) * head_groups
    packed = plan.empty((*batch, head_groups * GROUP_ROWS, 4 * columns), torch.int8)
    arguments: dict[str, Argument] = {
        "values": Read(view.strided((), ())),
        "heads": Index.of(batch, view.strides[:-2]),
        "strides": view.strides[-2:],
        "keys": keys,
        "size": size,
        "columns": Divisor(columns),
        "head_groups": Divisor(head_groups),
        "groups": groups,
        "packed": Write(View(packed.slot, torch.int32, (packed.count // 4,), (1,))),
    }
    kernel = Kernel(
        Path(__file__).with_name("pack_values.comp"),
        QUANTIZING,
        f"quantize values {math.prod(batch)} of {keys}x{size}",
        groups=ceil_div(groups * columns, threads),
        cost=BYTE_COST * 3 * view.count,
        arguments=arguments,
        defines={"GROUP_KEYS": GROUP_KEYS, "GROUP_ROWS": GROUP_ROWS},
        threads=threads,
    )
    plan.launch(kernel)
    return packed
