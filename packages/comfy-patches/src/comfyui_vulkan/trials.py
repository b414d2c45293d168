"""The computations that a GPU is tested and timed on, by kind of kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import qlinear_op
import vk_runtime
from qlinear_op import Packed
from vk_runtime.fused import Rope

ALL_TYPES = (torch.float32, torch.float16, torch.bfloat16)
SIXTEEN_BIT = (torch.float16, torch.bfloat16)
FP16 = (torch.float16,)
_PERIOD = 65521  # a prime, so that no two rows are alike; drawing every number would take a second


@dataclass(frozen=True)
class Trial:
    """A function of normally distributed tensors."""

    name: str
    function: Callable[..., torch.Tensor]
    shapes: Sequence[tuple[int, ...]]
    dtypes: Sequence[torch.dtype] = ALL_TYPES

    def inputs(self, dtype: torch.dtype) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)

        def noise(count: int) -> torch.Tensor:
            return torch.randn(min(count, _PERIOD), generator=generator).to(dtype).repeat(-(-count // _PERIOD))[:count]

        return [noise(math.prod(shape)).view(shape) for shape in self.shapes]


@dataclass(frozen=True)
class Kind:
    """`edges` are small and ragged. `typical` has a model's sizes, so it gets a model's tiles, and is also timed.

    `variants` reach the other kernels of the kind that models use.
    """

    edges: Sequence[Trial]
    typical: Trial
    uses_engines: bool = False
    variants: Sequence[Trial] = ()
    int8: bool = False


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


def _spectrum(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(torch.fft.rfft(x.float()))


def _by_fp8(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    stored = weight.to(torch.float8_e4m3fn)
    return qlinear_op.linear(x, Packed(stored, "plain", len(stored), x.shape[-1]), exact=True)


def _by_convrot(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    codes, scale = (weight.float() * 32).clamp(-127, 127).to(torch.int8), torch.tensor([2.0**-8]).to(x.device)
    return qlinear_op.linear(x, Packed(codes, "plain", len(codes), x.shape[-1], scale, rotation=256))


_DECODED = ("plain", "int4", "nvfp4", "mxfp8", "Q8_0", "Q5_1", "Q2_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_XS")


def _by_packed(name: str, x: torch.Tensor, exact: bool = True) -> torch.Tensor:
    """Random bytes. Without their bit 6, the scales among them are finite and below 2."""
    form, rows, depth = qlinear_op.FORMATS[name], 128, x.shape[-1]
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (rows, depth // form.block * form.block_bytes), generator=generator).byte()
    data = data & 0xBF if form.gguf or name == "mxfp8" else data.view(torch.int8)
    scales = None
    if form.tiled_scales:
        one, dtype = (127, torch.float8_e8m0fnu) if name == "mxfp8" else (56, torch.float8_e4m3fn)
        scales = torch.randint(one - 3, one + 3, (rows, depth // form.block), generator=generator).byte().view(dtype)
    weight = Packed(data, name, rows, depth, torch.tensor([2.0**-8]), scales)
    return qlinear_op.linear(x, qlinear_op.moved(weight, x.device), exact=exact)


def _by_awq(x: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    rows, depth = scales.shape[1], x.shape[-1]
    data = torch.randint(256, (rows, depth // 2), generator=torch.Generator().manual_seed(0)).byte().view(torch.int8)
    return qlinear_op.linear(x, Packed(data.to(x.device), "awq", rows, depth, None, scales, zeros), exact=True)


_fused_rope = Rope(halves=False, in_place=False).one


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
        uses_engines=True,
        variants=[
            Trial("a text encoder's", F.linear, [(77, 3072), (768, 3072), (768,)], [torch.float32]),
            Trial("batched", torch.matmul, [(3, 300, 512), (3, 512, 264)], FP16),
        ],
    ),
    "low-bit": Kind(
        edges=[Trial("fp8", _by_fp8, [(137, 128), (145, 128)], FP16)],
        typical=Trial("1024x1280x640 in fp8", _by_fp8, [(1024, 640), (1280, 640)], SIXTEEN_BIT),
        uses_engines=True,
        variants=[
            Trial("one row in fp8", _by_fp8, [(1, 512), (145, 512)], [torch.float32]),
            *(Trial(name, functools.partial(_by_packed, name), [(137, 512)], FP16) for name in _DECODED),
            Trial("awq", _by_awq, [(137, 512), (8, 128), (8, 128)], FP16),
        ],
    ),
    "int8 linear": Kind(
        edges=[Trial("ragged", F.linear, [(37, 72), (45, 72), (45,)], FP16)],
        typical=Trial("2048x1280x1024 in ConvRot", _by_convrot, [(2048, 1024), (1280, 1024)], [torch.bfloat16]),
        uses_engines=True,
        variants=[
            Trial("a long row", F.linear, [(137, 12288), (128, 12288)], [torch.bfloat16]),
            Trial("Q4_K", functools.partial(_by_packed, "Q4_K", exact=False), [(137, 3072)], FP16),
        ],
        int8=True,
    ),
    "convolution": Kind(
        edges=[Trial("ragged", _convolve, [(2, 32, 13, 9), (40, 32, 3, 3), (40,)])],
        typical=Trial("128 channels at 64x64", _convolve, [(2, 128, 64, 64), (128, 128, 3, 3), (128,)], SIXTEEN_BIT),
        uses_engines=True,
        variants=[
            Trial("320 channels at 64x64", _convolve, [(1, 320, 64, 64), (320, 320, 3, 3), (320,)], FP16),
            Trial("from a latent", _convolve, [(2, 4, 64, 64), (320, 4, 3, 3), (320,)], FP16),
            Trial("video", F.conv3d, [(1, 96, 4, 18, 18), (96, 96, 3, 3, 3), (96,)], [torch.bfloat16]),
        ],
    ),
    "attention": Kind(
        edges=[
            Trial("heads of 40", attend, [(1, 2, 70, 40), (1, 2, 77, 40), (1, 2, 77, 40)], FP16),
            Trial("masked heads of 64", attend, [(1, 2, 77, 64)] * 3 + [(77, 77)], [torch.float32]),
            Trial("heads of 128", attend, [(1, 2, 70, 128)] * 3, SIXTEEN_BIT),
            Trial("head of 512", attend, [(1, 1, 36, 512)] * 3, [torch.bfloat16]),
        ],
        typical=Trial("1024 tokens", attend, [(1, 10, 1024, 64)] * 3, FP16),
        uses_engines=True,
        variants=[
            Trial("heads of 80", attend, [(1, 2, 256, 80)] * 3, FP16),
            Trial("heads of 160", attend, [(1, 2, 256, 160)] * 3, FP16),
            Trial("512 tokens with heads of 128", attend, [(1, 4, 512, 128)] * 3, [torch.bfloat16]),
            Trial("one query", attend, [(1, 4, 1, 128), (1, 4, 300, 128), (1, 4, 300, 128)], [torch.float32]),
        ],
    ),
    "int8 attention": Kind(
        edges=[Trial("heads of 40", vk_runtime.int8_attention, [(1, 2, 70, 40), *[(1, 2, 77, 40)] * 2], FP16)],
        typical=Trial("512 tokens with heads of 128", vk_runtime.int8_attention, [(1, 4, 512, 128)] * 3, SIXTEEN_BIT),
        uses_engines=True,
        variants=[Trial("heads of 64", vk_runtime.int8_attention, [(1, 2, 300, 64)] * 3, FP16)],
        int8=True,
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
    "fft": Kind(
        edges=[Trial("360 points", _spectrum, [(4, 360)], [torch.float32])],
        typical=Trial("512 rows of 1024", _spectrum, [(512, 1024)], FP16),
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
