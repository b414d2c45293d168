"""The blocks that flash attention chooses from, by engine and head size."""

from dataclasses import replace

from ...driver.adapter import Adapter
from ..core import tuned
from ..core.plan import Plan
from ..gemm.engines import INT8_MATRIX, PACKED_FP16
from ..gemm.workgroup import Tile, matrix_shape
from .workgroup import GROUP_KEYS, Block, Engines, MmaBlock, SimtBlock, for_block

# By the largest head that they serve, the fastest on an H100 first. The last is the leanest.
_MMA: dict[int, list[Block]] = {
    48: [
        MmaBlock(m=128, n=64, subgroups=4, prefetches_both=True),
        MmaBlock(m=128, n=128, subgroups=8),
        MmaBlock(m=128, n=64, subgroups=4),
        MmaBlock(m=128, n=64, subgroups=8),
        MmaBlock(m=64, n=64, subgroups=4),
        MmaBlock(m=128, n=32, subgroups=8),
        MmaBlock(m=64, n=32, subgroups=4),
    ],
    64: [
        MmaBlock(m=128, n=128, subgroups=8),
        MmaBlock(m=64, n=64, subgroups=4),
        MmaBlock(m=128, n=64, subgroups=8),
        MmaBlock(m=128, n=32, subgroups=8),
        MmaBlock(m=64, n=32, subgroups=4),
    ],
    96: [
        MmaBlock(m=64, n=64, subgroups=4),
        MmaBlock(m=128, n=64, subgroups=8),
        MmaBlock(m=128, n=32, subgroups=8),
        MmaBlock(m=64, n=32, subgroups=4),
        MmaBlock(m=128, n=16, subgroups=8),
    ],
    128: [
        MmaBlock(m=128, n=64, subgroups=8, prefetches_both=True),
        MmaBlock(m=128, n=64, subgroups=8),
        MmaBlock(m=128, n=32, subgroups=8),
        MmaBlock(m=64, n=64, subgroups=4),
        MmaBlock(m=64, n=32, subgroups=4),
        MmaBlock(m=64, n=16, subgroups=4),
    ],
    160: [MmaBlock(m=64, n=32, subgroups=4), MmaBlock(m=64, n=16, subgroups=4)],
}
_SIMT: dict[int, list[Block]] = {
    48: [
        SimtBlock(Tile(m=128, n=64, k=8, workers_m=16, workers_n=8)),
        SimtBlock(Tile(m=64, n=64, k=8, workers_m=8, workers_n=8)),
        SimtBlock(Tile(m=128, n=64, k=8, workers_m=32, workers_n=8)),
        SimtBlock(Tile(m=64, n=64, k=16, workers_m=16, workers_n=8)),
        SimtBlock(Tile(m=64, n=32, k=8, workers_m=16, workers_n=8)),
    ],
    64: [
        SimtBlock(Tile(m=64, n=64, k=16, workers_m=16, workers_n=8)),
        SimtBlock(Tile(m=128, n=64, k=16, workers_m=16, workers_n=8)),
        SimtBlock(Tile(m=128, n=64, k=16, workers_m=32, workers_n=8)),
        SimtBlock(Tile(m=64, n=128, k=16, workers_m=16, workers_n=16)),
        SimtBlock(Tile(m=64, n=64, k=16, workers_m=16, workers_n=16)),
    ],
    96: [
        SimtBlock(Tile(m=64, n=64, k=16, workers_m=16, workers_n=8)),
        SimtBlock(Tile(m=128, n=64, k=16, workers_m=32, workers_n=8)),
        SimtBlock(Tile(m=64, n=128, k=16, workers_m=16, workers_n=16)),
        SimtBlock(Tile(m=64, n=64, k=16, workers_m=16, workers_n=16)),
    ],
    128: [
        SimtBlock(Tile(m=64, n=64, k=16, workers_m=16, workers_n=8)),
        SimtBlock(Tile(m=64, n=128, k=16, workers_m=16, workers_n=16)),
        SimtBlock(Tile(m=128, n=128, k=16, workers_m=16, workers_n=16)),
        SimtBlock(Tile(m=64, n=64, k=16, workers_m=16, workers_n=16)),
    ],
    160: [
        SimtBlock(Tile(m=64, n=128, k=16, workers_m=16, workers_n=16)),
        SimtBlock(Tile(m=64, n=64, k=16, workers_m=16, workers_n=16)),
    ],
}
# With int8 queries and keys, these come first.
_INT8_MMA: dict[int, list[Block]] = {
    48: [MmaBlock(m=128, n=64, subgroups=4)],
    128: [MmaBlock(m=128, n=32, subgroups=4), MmaBlock(m=64, n=64, subgroups=4)],
}
# Where a thread has few registers, as on Intel's GPUs, these come first. The matrices there have 8 rows.
_LEAN_MMA = {
    size: MmaBlock(m=m, n=n, subgroups=m // 8 * v_parts, v_parts=v_parts, shared_queries=True, lean=True)
    for size, (m, n, v_parts) in {
        48: (128, 32, 1),
        64: (128, 32, 1),
        96: (64, 32, 2),
        128: (64, 16, 2),
        160: (32, 16, 4),
    }.items()
}
_LEAN_SIMT = {
    **dict.fromkeys((48, 64, 96), SimtBlock(Tile(m=64, n=64, k=16, workers_m=16, workers_n=16), lean=True)),
    **dict.fromkeys((128, 160), SimtBlock(Tile(m=64, n=128, k=16, workers_m=16, workers_n=32), slice=32, lean=True)),
}
# A software driver takes minutes to compile those.
_SOFTWARE_MMA = MmaBlock(m=32, n=8, subgroups=4)
_SOFTWARE_SIMT = SimtBlock(Tile(m=32, n=64, k=8, workers_m=8, workers_n=16, rolled=True))
HEAD_SIZES = tuple(_MMA)
LARGEST_HEAD = HEAD_SIZES[-1]


def _head_class(size: int) -> int:
    return next(largest for largest in HEAD_SIZES if size <= largest)


def subject(engines: Engines, size: int) -> str:
    families = " and ".join(dict.fromkeys(engine.family for engine in engines))
    return f"attention on {families}, heads up to {_head_class(size)}"


def candidates(adapter: Adapter, engines: Engines, size: int) -> list[Block]:
    if adapter.kind == "cpu":
        listed: list[Block] = [_SOFTWARE_MMA if engines.qk.matrix_cores else _SOFTWARE_SIMT]
    else:
        listed = (_MMA if engines.qk.matrix_cores else _SIMT)[_head_class(size)]
        if engines.qk is INT8_MATRIX and _head_class(size) in _INT8_MMA:
            listed = list(dict.fromkeys([*_INT8_MMA[_head_class(size)], *listed]))
        if adapter.few_registers and not engines.qk.matrix_cores:
            listed = [_LEAN_SIMT[_head_class(size)], *listed]
        elif adapter.few_registers and matrix_shape(adapter, engines.pv).m == 8:
            listed = [_LEAN_MMA[_head_class(size)], *listed]
    if engines.pv.is_int8:
        listed = [block for block in listed if block.n >= GROUP_KEYS]
    # A word of the narrower operands holds more of K, and fp16 partial sums are flushed after each tile of it.
    wider = 4 if engines.qk.is_int8 else 2 if engines.qk is PACKED_FP16 else 1
    return [replace(b, tile=replace(b.tile, k=wider * b.tile.k)) if isinstance(b, SimtBlock) else b for b in listed]


def ranked(plan: Plan, engines: Engines, qk_size: int, v_size: int, masked: bool = False) -> list[Block]:
    """What tuning kept, or else all that suit the device with the best first, or else the leanest."""
    size, adapter = max(qk_size, v_size), plan.adapter
    kept = tuned.recall(plan.target).get(subject(engines, size), {})
    listed = candidates(adapter, engines, size)
    if masked or engines.qk.is_int8:  # which takes registers for each score
        listed = [replace(block, n=16) if isinstance(block, MmaBlock) and block.lean else block for block in listed]
    if tuned_blocks := [block for block in listed if repr(block) in kept]:
        return tuned_blocks
    needs = {block: for_block(plan, engines, block, qk_size, v_size) for block in listed}
    suited = [block for block in listed if (needs[block].fits if block.lean else needs[block].suits)(adapter)]
    return suited or listed[-1:]
