"""The computations that a GPU is tested and timed on, by kind of kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from comfyui_vulkan.kitchen.planners import Rope
from vk_runtime.backend.planning import planned

ALL_TYPES = (torch.float32, torch.float16, torch.bfloat16)
SIXTEEN_BIT = (torch.float16, torch.bfloat16)
FP16 = (torch.float16,)


@dataclass(frozen=True)
class Trial:
    """A function of normally distributed tensors."""

    name: str
    function: Callable[..., torch.Tensor]
    shapes: Sequence[tuple[int, ...]]
    dtypes: Sequence[torch.dtype] = ALL_TYPES

    def inputs(self, dtype: torch.dtype) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        return [torch.randn(shape, generator=generator).to(dtype) for shape in self.shapes]


@dataclass(frozen=True)
class Kind:
    """`edges` are small and ragged. `typical` has a model's sizes, so it gets a model's tiles, and is also timed."""

    edges: Sequence[Trial]
    typical: Trial
    uses_matrix_units: bool = False


def _convolve(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.conv2d(x, weight, bias, padding=1)


def _group_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.group_norm(x, 32, weight, bias)


def _gate(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return F.silu(x) * F.gelu(gate) + x


def _overflow(x: torch.Tensor) -> torch.Tensor:
    """The guards against black pictures rely on inf. A driver that rounds towards zero would give 65504."""
    return (x.float().sign() * 1e5).half()


def _look_up(table: torch.Tensor) -> torch.Tensor:
    return F.embedding(torch.arange(len(table) - 1, -1, -3).to(table.device), table)


_fused_rope = planned(Rope(halves=False, in_place=False).one)


def _rope(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    if not x.is_cpu:
        return _fused_rope(x, matrices.float())
    return (matrices * x.unflatten(-1, (-1, 1, 2))).sum(-1).flatten(-2)


attend = F.scaled_dot_product_attention

KINDS = {
    # First, because every other kind leans on its copies and casts.
    "elementwise": Kind(
        edges=[Trial("gate", _gate, [(3, 5, 37), (37,)]), Trial("overflow", _overflow, [(33,)], FP16)],
        typical=Trial("4096x640 gate", _gate, [(4096, 640), (4096, 640)], FP16),
    ),
    "linear": Kind(
        edges=[
            Trial("ragged", F.linear, [(137, 72), (145, 72), (145,)]),
            Trial("one row", F.linear, [(1, 320), (130, 320)], FP16),
        ],
        typical=Trial("2048x1280x640", F.linear, [(2048, 640), (1280, 640), (1280,)], SIXTEEN_BIT),
        uses_matrix_units=True,
    ),
    "convolution": Kind(
        edges=[Trial("ragged", _convolve, [(2, 32, 13, 9), (40, 32, 3, 3), (40,)])],
        typical=Trial("128 channels at 64x64", _convolve, [(2, 128, 64, 64), (128, 128, 3, 3), (128,)], SIXTEEN_BIT),
        uses_matrix_units=True,
    ),
    "attention": Kind(
        edges=[
            Trial("heads of 40", attend, [(1, 2, 70, 40), (1, 2, 77, 40), (1, 2, 77, 40)], FP16),
            Trial("masked heads of 64", attend, [(1, 2, 77, 64)] * 3 + [(77, 77)], [torch.float32]),
            Trial("heads of 128", attend, [(1, 2, 70, 128)] * 3, SIXTEEN_BIT),
            Trial("head of 512", attend, [(1, 1, 36, 512)] * 3, [torch.bfloat16]),
        ],
        typical=Trial("1024 tokens", attend, [(1, 10, 1024, 64)] * 3, FP16),
        uses_matrix_units=True,
    ),
    "norm": Kind(
        edges=[
            Trial("group", _group_norm, [(2, 64, 9, 7), (64,), (64,)]),
            Trial("layer", lambda x, weight, bias: F.layer_norm(x, [320], weight, bias), [(5, 320), (320,), (320,)]),
            Trial("rms", lambda x, weight: F.rms_norm(x, [128], weight, 1e-6), [(5, 128), (128,)], [torch.bfloat16]),
        ],
        typical=Trial("320 channels at 64x64", _group_norm, [(2, 320, 64, 64), (320,), (320,)], FP16),
    ),
    "rope": Kind(
        edges=[Trial("heads of 128", _rope, [(1, 3, 37, 128), (1, 1, 37, 64, 2, 2)], SIXTEEN_BIT)],
        typical=Trial("24 heads of 512 tokens", _rope, [(1, 24, 512, 128), (1, 1, 512, 64, 2, 2)], FP16),
    ),
    "reduction": Kind(
        edges=[Trial("maximum", lambda x: x.amax(0), [(67, 33)], [torch.float32])],
        typical=Trial("4096x640 sum", lambda x: x.sum(-1), [(4096, 640)], FP16),
    ),
    "indexing": Kind(
        edges=[Trial("embedding", _look_up, [(50, 33)], FP16)],
        typical=Trial("8192x768 embedding", _look_up, [(8192, 768)], FP16),
    ),
}
