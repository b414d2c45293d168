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
    *batch, keys, qk_size = key.shape
    v_size = value.shape[-1]
    if qk_size % _WIDTH or v_size % _WIDTH or max(qk_size, v_size) > _THREADS * _WIDTH:
        raise Unsupported("a head size that is too large, or no multiple of 8")
    kernel = Kernel(
        Path(__file__).with_name("single.comp"),
        "attention",
        f"attention {math.prod(batch)} of 1x{keys}x{qk_size}",
        groups=math.prod(batch),
        cost=BYTE_COST * (key.count + value.count) * key.dtype.itemsize,
        arguments={"query": Read(query), "key": Read(key), "value": Read(value), "keys": keys, "scale": float(scale)},
        defines={
            "QK_SIZE": qk_size,
            "V_SIZE": v_size,
            "V_LANES": max(4, 1 << (v_size // _WIDTH - 1).bit_length()),
            "QK_LOOP": "[[dont_unroll]]" if plan.adapter.few_registers else "",  # unrolled, it holds a whole key
        },
        threads=_THREADS,
        width=_WIDTH,
    )
    plan.launch(kernel, out)
