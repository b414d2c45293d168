"""The two- and three-model merge modes. Each takes tensors of one shape, as stored, and may overwrite the first."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from modelutils.maths.slabs import fit, slabs, slabwise, total, totals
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
        return slabwise(function, *tensors, dtype=self.dtype, into=tensors[0])


def _difference(a: Tensor, b: Tensor) -> Tensor:
    return b - a


def _likeness(a: Tensor, b: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """A function of slabs: 1 where the models agree, 0 where they differ most."""
    peak = peak_of(_difference, a, b)
    return lambda a, b: 1 - (b - a).abs_().div_(peak)


def _columns_between(a: Tensor, b: Tensor, one: float, other: float) -> Tensor:
    """Where the mean likeness along the first axis lies strictly between two bounds, given in either order."""
    likeness = _likeness(a, b)
    mean = torch.stack([likeness(*parts).sum(0) for parts in slabs(a, b)]).sum(0) / (len(a) if a.ndim else 1)
    return (min(one, other) < mean) & (mean < max(one, other))


def _interpolate(k: Settings, a: Tensor, b: Tensor, share: Callable[[Tensor, Tensor], Tensor], smooth: float) -> Tensor:
    return k.result(lambda a, b: torch.addcmul(a, b - a, mix(share(a, b), smooth, k.noise)), a, b)


def _sharpen(k: Settings, share: Tensor) -> Tensor:
    return share.pow(1 / max(k.alpha, 0.001) - 1).nan_to_num_(0, 0, 0)


def weighted_sum(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    weight = min(max(k.alpha, 0.0), 1.0)
    if a.dtype == b.dtype == k.dtype:
        return a.lerp_(b, weight)  # computes in fp32 and rounds once; new memory would cost more than the arithmetic
    return k.result(lambda a, b: torch.lerp(a, b, weight), a, b)


def weighted_sum_cutoff(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    weight = k.alpha * _columns_between(a, b, k.gamma, k.beta)
    return k.result(lambda a, b: torch.addcmul(a, b - a, weight), a, b)


def slerp(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    aa, bb, ab = totals(lambda a, b: (a * a, b * b, a * b), a, b)
    cosine = ab / math.sqrt(aa * bb) if aa * bb else 1.0
    of_a, of_b = 1 - k.alpha, k.alpha
    if abs(cosine) < 1 - 1e-6:  # otherwise the arc is a line, or is not defined
        angle = math.acos(cosine)
        of_a, of_b = (math.sin(share * angle) / math.sin(angle) for share in (of_a, of_b))
    return k.result(lambda a, b: (a * of_a).add_(b, alpha=of_b), a, b)


def comparative_interpolation(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    likeness = _likeness(a, b)
    return _interpolate(k, a, b, lambda *ab: _sharpen(k, 1 - likeness(*ab) if k.beta == 1 else likeness(*ab)), k.gamma)


def manual_interpolation(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    likeness, chosen = _likeness(a, b), _columns_between(a, b, k.beta, k.gamma).float()
    return _interpolate(k, a, b, lambda a, b: _sharpen(k, likeness(a, b)) * chosen, k.delta)


def auto_interpolation(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    likeness = _likeness(a, b)
    mean = total(likeness, a, b) / a.numel()

    def share(a: Tensor, b: Tensor) -> Tensor:
        value = likeness(a, b)
        return _sharpen(k, value).mul_(value.clone().gt_(mean * (1 - k.beta))).mul_(value.lt_(mean * (1 + k.beta)))

    return _interpolate(k, a, b, share, k.gamma)


def dare(k: Settings, a: Tensor, *tuned: Tensor) -> Tensor:
    def merge(a: Tensor, *tuned: Tensor) -> Tensor:
        # With the models on the last axis, noise is drawn row by row whatever the size of a slab.
        deltas = torch.stack([model - a for model in tuned], -1) if tuned[1:] else (tuned[0] - a)[..., None]
        first, *others = drop(deltas, k.alpha, k.noise).unbind(-1)
        return torch.add(a, sum(others, first), alpha=k.beta)

    return k.result(merge, a, *tuned)


def _add_trimmed(k: Settings, a: Tensor, delta: Tensor) -> Tensor:
    threshold = trim_threshold(k.beta, delta)
    return k.result(lambda a, delta: torch.add(a, trim(delta, threshold), alpha=k.gamma), a, delta)


def dare_ties(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    return _add_trimmed(k, a, slabwise(lambda a, b: drop(b - a, k.alpha, k.noise), a, b))


def enhanced_dare(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    peak = peak_of(_difference, a, b)
    return k.result(lambda a, b: soft_drop(b - a, peak, k.alpha, k.beta, k.gamma, k.noise).mul_(k.delta).add_(a), a, b)


def enhanced_dare_ties(k: Settings, a: Tensor, b: Tensor) -> Tensor:
    peak = peak_of(_difference, a, b)
    return _add_trimmed(k, a, slabwise(lambda a, b: soft_drop(b - a, peak, k.delta, k.epsilon, k.zeta, k.noise), a, b))


def ties(k: Settings, a: Tensor, *tuned: Tensor) -> Tensor:
    limits = [trim_threshold(k.beta, slabwise(_difference, a, model)) for model in tuned]
    return k.result(lambda a, *tuned: elect(map(trim, (t - a for t in tuned), limits)).mul_(k.alpha).add_(a), a, *tuned)


def add_difference(k: Settings, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    if k.beta != 1 or a.ndim == 0:
        return k.result(lambda a, b, c: torch.add(a, b - c, alpha=k.alpha), a, b, c)
    from scipy import ndimage  # slow to import, and needed only here

    smooth = ndimage.median_filter(slabwise(_difference, c, b).cpu().numpy(), size=3)
    ndimage.gaussian_filter(smooth, sigma=1, output=smooth)
    return k.result(lambda a, change: a + k.alpha * change, a, torch.from_numpy(smooth).to(a.device))


def train_difference(k: Settings, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    def merge(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        distance, change = (b - a).abs_(), b - c
        share = distance.div_(change.abs().add_(distance)).nan_to_num_(0)
        return torch.addcmul(a, change, share, value=1.8 * k.alpha)

    return k.result(merge, a, b, c)


def _features(k: Settings, x: Tensor, y: Tensor, dissimilar: float) -> Tensor:
    cosine = (x * y).sum(-1, keepdim=True) / (x.norm(dim=-1, keepdim=True) * y.norm(dim=-1, keepdim=True))
    alike = ((1 + cosine.nan_to_num(0, 0, 0).clamp(-1, 1)) / 2).pow(15 * k.gamma)
    return torch.lerp(x, y, k.alpha).mul_(torch.lerp(alike, 1 - alike, dissimilar))


def extract_features(k: Settings, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return k.result(lambda a, b, c: torch.add(a, _features(k, b - a, c - a, k.beta), alpha=k.delta), a, b, c)


def add_dissimilarities(k: Settings, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return k.result(lambda a, b, c: torch.add(a, _features(k, b, c, 1.0), alpha=k.beta), a, b, c)


@dataclass(frozen=True)
class Mode:
    function: Callable[..., Tensor]
    models: tuple[int, ...]
    description: str
    coefficients: dict[str, str]  # what each of those that it uses means
    shares: tuple[str, ...] = ()  # those of them that it holds between 0 and 1
    random: bool = False
    keeps_token_embeddings: bool = False


_SMOOTHNESS, _SHARPNESS = "random (0) or smooth (1)", "B's reach, from 0 to 1"
_DROPPED, _TRIMMED = "share dropped at random", "share of smallest changes cut"
_POWER, _FLOOR = "favour for large changes", "least chance to keep"
_COLUMNS = {"beta": "lowest likeness of a column", "gamma": "highest likeness of a column"}
_FEATURES = {"alpha": "C's share against B's", "gamma": "strictness of 'alike'"}
MODES = {
    "weighted-sum": Mode(
        weighted_sum, (2,), "Mixes A and B in a straight line. The usual merge.", {"alpha": "B's share"}, ("alpha",)
    ),
    "weighted-sum-cutoff": Mode(
        weighted_sum_cutoff,
        (2,),
        "Mixes B in only in the columns whose likeness to A's (0 to 1) lies between two bounds.",
        {"alpha": "B's share", **_COLUMNS},
    ),
    "slerp": Mode(
        slerp, (2,), "Mixes A and B along an arc, which keeps each tensor's length better.", {"alpha": "B's share"}
    ),
    "comparative-interpolation": Mode(
        comparative_interpolation,
        (2,),
        "Takes more of B in the values where it is like A, or else where it is unlike A.",
        {"alpha": _SHARPNESS, "beta": "1 favours unlike values", "gamma": _SMOOTHNESS},
        random=True,
        keeps_token_embeddings=True,
    ),
    "manual-interpolation": Mode(
        manual_interpolation,
        (2,),
        "Takes more of B in the values where it is like A, in the columns whose likeness lies between two bounds.",
        {"alpha": _SHARPNESS, **_COLUMNS, "delta": _SMOOTHNESS},
        random=True,
        keeps_token_embeddings=True,
    ),
    "auto-interpolation": Mode(
        auto_interpolation,
        (2,),
        "Takes more of B in the values where it is like A, among those whose likeness is near the tensor's mean.",
        {"alpha": _SHARPNESS, "beta": "how near to the mean", "gamma": _SMOOTHNESS},
        random=True,
        keeps_token_embeddings=True,
    ),
    "dare": Mode(
        dare,
        (2, 3),
        "Adds to A a random part of what B changed, scaled up to make good the rest. With C, does the same for C.",
        {"alpha": _DROPPED, "beta": "strength"},
        ("alpha",),
        random=True,
    ),
    "dare-ties": Mode(
        dare_ties,
        (2,),
        "Adds to A a random part of what B changed, without the smallest changes.",
        {"alpha": _DROPPED, "beta": _TRIMMED, "gamma": "strength"},
        ("alpha", "beta"),
        random=True,
    ),
    "enhanced-dare": Mode(
        enhanced_dare,
        (2,),
        "Adds to A a random part of what B changed, keeping large changes more often than small ones.",
        {"alpha": _POWER, "beta": _FLOOR, "gamma": _SMOOTHNESS, "delta": "strength"},
        ("beta",),
        random=True,
    ),
    "enhanced-dare-ties": Mode(
        enhanced_dare_ties,
        (2,),
        "Keeps large changes of B's more often than small ones, cuts the smallest, and adds the rest to A.",
        {"beta": _TRIMMED, "gamma": "strength", "delta": _POWER, "epsilon": _FLOOR, "zeta": _SMOOTHNESS},
        ("beta", "epsilon"),
        random=True,
    ),
    "ties": Mode(
        ties,
        (2, 3),
        "For B and C tuned from A: cuts their smallest changes, and averages the rest where they agree in sign.",
        {"alpha": "strength", "beta": _TRIMMED},
        ("beta",),
    ),
    "add-difference": Mode(
        add_difference,
        (3,),
        "Adds B - C to A. With C the base of the fine-tune B, this moves the fine-tune onto A.",
        {"alpha": "strength", "beta": "1 smooths the difference"},
    ),
    "train-difference": Mode(
        train_difference,
        (3,),
        "Adds B - C to A, but less where A is close to B already, so that nothing is learnt twice.",
        {"alpha": "strength"},
    ),
    "extract-features": Mode(
        extract_features,
        (3,),
        "For B and C tuned from A: adds the changes that they have in common, or those that they do not.",
        {**_FEATURES, "beta": "common (0) or distinct (1)", "delta": "strength"},
    ),
    "add-dissimilarities": Mode(
        add_dissimilarities,
        (3,),
        "Adds to A the rows in which B and C differ from each other.",
        {**_FEATURES, "beta": "strength"},
    ),
}


def resample_rows(matrix: Tensor, width: int) -> Tensor:
    return resample(matrix, (len(matrix), width))


def resample(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Multilinear resampling, corners not aligned. A 2-D convolution's kernel counts as one axis."""
    if tensor.shape == shape:
        return tensor
    size = shape if len(shape) < 4 else (*shape[:2], math.prod(shape[2:]))
    grid = (tensor if len(shape) < 4 else tensor.flatten(2)).float()[None, None]
    mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
    return torch.nn.functional.interpolate(grid, size, mode=mode).reshape(shape)


ALIGNMENTS = {"pad": fit, "interpolate": resample}
