"""Plans attention for a single query, as in token generation, where a tile of queries would be nearly all padding."""

import math
from pathlib import Path

from ..core.arguments import Read
from ..core.kernel import BYTE_COST, Kernel
from ..core.plan import Plan
from ..core.view import Unsupported, View

_THREADS = 256
_WIDTH = 8


def single_query(plan: Plan, query: View, key: View, value: View, scale: float, out: View) -> None:
    """`query` and `out` are [*batch, 1, size]. `key` and `value` are [*batch, keys, size], with one key or more."""
    *batch, keys, depth = key.shape
    values = value.shape[-1]
    if depth % _WIDTH or values % _WIDTH or max(depth, values) > _THREADS * _WIDTH:
        raise Unsupported("a head size that is too large, or no multiple of 8")
    kernel = Kernel(
        Path(__file__).with_name("single.comp"),
        "attention",
        f"attention {math.prod(batch)} of 1x{keys}x{depth}",
        groups=math.prod(batch),
        cost=BYTE_COST * (key.count + value.count) * key.dtype.itemsize,
        arguments={"query": Read(query), "key": Read(key), "value": Read(value), "keys": keys, "scale": float(scale)},
        defines={"DEPTH": depth, "VALUES": values, "ACROSS": max(4, 1 << (values // _WIDTH - 1).bit_length())},
        threads=_THREADS,
        width=_WIDTH,
    )
    plan.launch(kernel, out)
