"""The two- and three-model merge modes. Each takes tensors of one shape, as stored, and may overwrite the first."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from modelutils.maths.slabs import energy, fit, slabs, slabwise, total
from modelutils.maths.sparsify import Noise, drop, elect, mix, peak_of, soft_drop, trim, trim_threshold


@dataclass(frozen=True)
class Settings:
    """The coefficients for one tensor. What they mean depends on the mode."""

    alpha: float
    beta: float
    gamma: float
    delta: float
    epsilon: float
    zeta: float
    noise: Noise
    dtype: torch.dtype

    def result(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        return slabwise(function, *tensors, dtype=self.dtype)


def _difference(a: Tensor, b: Tensor) -> Tensor:
    return b - a


def _likeness(a: Tensor, b: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """A function of slabs: 1 where the models agree, 0 where they differ most."""
    peak = peak_of(_difference, a, b)
    return lambda a, b: 1 - (b - a).abs() / peak


def _columns_between(a: Tensor, b: Tensor, one: float, other: float) -> Tensor:
    """Where the mean likeness along the first axis lies strictly between two bounds, given in either order."""
    likeness = _likeness(a, b)
    mean = torch.stack([likeness(*parts).sum(0) for parts in slabs(a, b)]).sum(0) / (len(a) if a.ndim else 1)
    return (min(one, other) < mean) & (mean < max(one, other))


def _interpolate(k: Settings, a: Tensor, b: Tensor, share: Callable[[Tensor, Tensor], Tensor], smooth: float) -> Tensor:
    return k.result(lambda a, b: a + (b - a) * mix(share(a, b), smooth, k.noise), a, b)


def _sharpen(k: Settings, share: Tensor) -> Tensor:
    return share.pow(1 / max(k.alpha, 0.001) - 1).nan_to_num(0, 0, 0)


def weighted_sum(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    weight = min(max(k.alpha, 0.0), 1.0)
    if a.dtype == b.dtype == k.dtype:
        return a.lerp_(b, weight)  # computes in fp32 and rounds once; new memory would cost more than the arithmetic
    return k.result(lambda a, b: torch.lerp(a, b, weight), a, b)


def weighted_sum_cutoff(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    weight = k.alpha * _columns_between(a, b, k.gamma, k.beta)
    return k.result(lambda a, b: a + (b - a) * weight, a, b)


def slerp(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    norms = math.sqrt(energy(a) * energy(b))
    cosine = total(torch.mul, a, b) / norms if norms else 1.0
    of_a, of_b = 1 - k.alpha, k.alpha
    if abs(cosine) < 1 - 1e-6:  # otherwise the arc is a line, or is not defined
        angle = math.acos(cosine)
        of_a, of_b = (math.sin(share * angle) / math.sin(angle) for share in (of_a, of_b))
    return k.result(lambda a, b: torch.add(a * of_a, b, alpha=of_b), a, b)


def comparative_interpolation(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    likeness = _likeness(a, b)
    return _interpolate(k, a, b, lambda *ab: _sharpen(k, 1 - likeness(*ab) if k.beta == 1 else likeness(*ab)), k.gamma)


def manual_interpolation(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    likeness, chosen = _likeness(a, b), _columns_between(a, b, k.beta, k.gamma)
    return _interpolate(k, a, b, lambda a, b: _sharpen(k, likeness(a, b)) * chosen, k.delta)


def auto_interpolation(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    likeness = _likeness(a, b)
    mean = total(likeness, a, b) / a.numel()

    def share(a: Tensor, b: Tensor) -> Tensor:
        value = likeness(a, b)
        return _sharpen(k, value) * ((mean * (1 - k.beta) < value) & (value < mean * (1 + k.beta)))

    return _interpolate(k, a, b, share, k.gamma)


def dare(k: Settings, a: Tensor, *tuned: Tensor) -> Tensor:
    def merge(a: Tensor, *tuned: Tensor) -> Tensor:
        # With the models on the last axis, noise is drawn row by row whatever the size of a slab.
        deltas = torch.stack([model - a for model in tuned], -1)
        return a + k.beta * sum(drop(deltas, k.alpha, k.noise).unbind(-1))

    return k.result(merge, a, *tuned)


def _add_trimmed(k: Settings, a: Tensor, delta: Tensor) -> Tensor:
    threshold = trim_threshold(k.beta, torch.positive, delta)
    return k.result(lambda a, delta: a + k.gamma * trim(delta, threshold), a, delta)


def dare_ties(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    return _add_trimmed(k, a, slabwise(lambda a, b: drop(b - a, k.alpha, k.noise), a, b))


def enhanced_dare(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    peak = peak_of(_difference, a, b)
    return k.result(lambda a, b: a + k.delta * soft_drop(b - a, peak, k.alpha, k.beta, k.gamma, k.noise), a, b)


def enhanced_dare_ties(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    peak = peak_of(_difference, a, b)
    return _add_trimmed(k, a, slabwise(lambda a, b: soft_drop(b - a, peak, k.delta, k.epsilon, k.zeta, k.noise), a, b))


def ties(k: Settings, a: Tensor, *tuned: Tensor) -> Tensor:
    limits = [trim_threshold(k.beta, _difference, a, model) for model in tuned]
    return k.result(lambda a, *tuned: a + k.alpha * elect(map(trim, (t - a for t in tuned), limits)), a, *tuned)


def add_difference(k: Settings, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    if k.beta != 1 or a.ndim == 0:
        return k.result(lambda a, b, c: torch.add(a, b - c, alpha=k.alpha), a, b, c)
    from scipy import ndimage  # slow to import, and needed only here

    smooth = ndimage.median_filter(slabwise(_difference, c, b).cpu().numpy(), size=3)
    ndimage.gaussian_filter(smooth, sigma=1, output=smooth)
    return k.result(lambda a, change: a + k.alpha * change, a, torch.from_numpy(smooth).to(a.device))


def train_difference(k: Settings, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    def merge(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        distance = (b - a).abs()
        return a + 1.8 * k.alpha * (b - c) * (distance / (distance + (b - c).abs())).nan_to_num(0)

    return k.result(merge, a, b, c)


def _features(k: Settings, x: Tensor, y: Tensor, dissimilar: float) -> Tensor:
    cosine = (x * y).sum(-1, keepdim=True) / (x.norm(dim=-1, keepdim=True) * y.norm(dim=-1, keepdim=True))
    alike = ((1 + cosine.nan_to_num(0, 0, 0).clamp(-1, 1)) / 2).pow(15 * k.gamma)
    return torch.lerp(x, y, k.alpha) * torch.lerp(alike, 1 - alike, dissimilar)


def extract_features(k: Settings, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return k.result(lambda a, b, c: a + k.delta * _features(k, b - a, c - a, k.beta), a, b, c)


def add_dissimilarities(k: Settings, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return k.result(lambda a, b, c: a + k.beta * _features(k, b, c, 1.0), a, b, c)


@dataclass(frozen=True)
class Mode:
    function: Callable[..., Tensor]
    models: tuple[int, ...]
    coefficients: str  # the names of those that it uses
    keeps_token_embeddings: bool = False


MODES = {
    "weighted-sum": Mode(weighted_sum, (2,), "alpha"),
    "weighted-sum-cutoff": Mode(weighted_sum_cutoff, (2,), "alpha beta gamma"),
    "slerp": Mode(slerp, (2,), "alpha"),
    "comparative-interpolation": Mode(comparative_interpolation, (2,), "alpha beta gamma", True),
    "manual-interpolation": Mode(manual_interpolation, (2,), "alpha beta gamma delta", True),
    "auto-interpolation": Mode(auto_interpolation, (2,), "alpha beta gamma", True),
    "dare": Mode(dare, (2, 3), "alpha beta"),
    "dare-ties": Mode(dare_ties, (2,), "alpha beta gamma"),
    "enhanced-dare": Mode(enhanced_dare, (2,), "alpha beta gamma delta"),
    "enhanced-dare-ties": Mode(enhanced_dare_ties, (2,), "beta gamma delta epsilon zeta"),
    "ties": Mode(ties, (2, 3), "alpha beta"),
    "add-difference": Mode(add_difference, (3,), "alpha beta"),
    "train-difference": Mode(train_difference, (3,), "alpha"),
    "extract-features": Mode(extract_features, (3,), "alpha beta gamma delta"),
    "add-dissimilarities": Mode(add_dissimilarities, (3,), "alpha beta gamma"),
}


def resample(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Multilinear resampling, corners not aligned. A 2-D convolution's kernel counts as one axis."""
    if tensor.shape == shape:
        return tensor
    size = shape if len(shape) < 4 else (*shape[:2], math.prod(shape[2:]))
    grid = (tensor if len(shape) < 4 else tensor.flatten(2)).float()[None, None]
    mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
    return torch.nn.functional.interpolate(grid, size, mode=mode).reshape(shape)


ALIGNMENTS = {"pad": fit, "interpolate": resample}
