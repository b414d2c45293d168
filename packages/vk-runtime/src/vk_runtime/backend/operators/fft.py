"""Fourier transforms of any size in fp32, one dimension at a time."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.core.plan import Plan
from ...kernels.core.view import Unsupported, View, stride_order
from ...kernels.fft.stockham import fft, radices
from ..planning import planned
from ..registry import aten, implements
from .rehearsal import require


@planned
def _stockham(
    plan: Plan, source: View, dim: int, points: int, outputs: int, inverse: bool, scale: float, dtype: torch.dtype
) -> View:
    shape = (*source.shape[:dim], outputs, *source.shape[dim + 1 :])
    return fft(plan, source, dim, points, inverse, scale, plan.empty(shape, dtype, stride_order(source.strides)))


def _bluestein(source: Tensor, points: int, inverse: bool) -> Tensor:
    """Along the last dimension, as a circular convolution with a chirp, whose length is a power of two."""
    padded = 1 << (2 * points - 2).bit_length()
    places = torch.arange(points, device=source.device)
    angles = (places * places % (2 * points)).float() * (math.pi / points * (1 if inverse else -1))
    chirp = torch.complex(angles.cos(), angles.sin())
    taps = torch.cat([chirp, chirp.new_zeros(padded - 2 * points + 1), chirp[1:].flip(0)]).conj_physical()
    spectrum = torch.fft.fft(functional.pad(source * chirp, (0, padded - points))) * torch.fft.fft(taps)
    return torch.fft.ifft(spectrum)[..., :points] * chirp


def _along(
    source: Tensor, dim: int, points: int, normalization: int, inverse: bool, outputs: int, real: bool = False
) -> Tensor:
    """`normalization` is PyTorch's: 0 for none, 1 for the length's root, and 2 for the length."""
    if source.dtype not in (torch.float32, torch.complex64):
        raise Unsupported(f"no kernel for {source.dtype}")
    require(points > 0 and 0 <= dim < source.dim() and (not real or source.shape[dim] > points // 2))
    scale = points ** (-normalization / 2)
    if radices(points):
        return _stockham(source, dim, points, outputs, inverse, scale, torch.float32 if real else torch.complex64)
    source = source.movedim(dim, -1)
    if real:
        mirrored = source[..., 1 : (points + 1) // 2].flip(-1).conj_physical()
        source = torch.cat([source[..., : points // 2 + 1], mirrored], -1)
    result = _bluestein(source, points, inverse)[..., :outputs]
    return ((result.real if real else result) * scale).movedim(-1, dim)


def _complex(source: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    for dim in dims:
        source = _along(source, dim, source.shape[dim], normalization, not forward, source.shape[dim])
    return source


@implements(aten._fft_c2c.default)
def complex_to_complex(source: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    require(source.is_complex())
    return _complex(source, dims, normalization, forward) if dims else source.clone()


@implements(aten._fft_r2c.default)
def real_to_complex(source: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    require(dims and not source.is_complex())
    points = source.shape[dims[-1]]
    half = _along(source, dims[-1], points, normalization, False, points // 2 + 1 if onesided else points)
    return _complex(half, dims[:-1], normalization, True)


@implements(aten._fft_c2r.default)
def complex_to_real(source: Tensor, dims: list[int], normalization: int, points: int) -> Tensor:
    require(dims and source.is_complex())
    return _along(
        _complex(source, dims[:-1], normalization, False), dims[-1], points, normalization, True, points, True
    )
