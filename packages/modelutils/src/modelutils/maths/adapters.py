"""The adapters whose change depends on the weight that they patch, as ComfyUI computes them."""

import torch
from torch import Tensor


def _rotations(blocks: Tensor, limit: float) -> Tensor:
    """The Cayley transform of each block's skew part, whose norm is first held to a positive `limit`."""
    skew = (blocks - blocks.mT).cpu()
    if 0 < limit < (norm := float(skew.norm()) + 1e-8):
        skew = skew * (limit / norm)
    identity = torch.eye(skew.shape[-1])
    return torch.linalg.solve(identity - skew, identity + skew).to(blocks.device)


def oft(weight: Tensor, blocks: Tensor, limit: float, strength: float) -> Tensor:
    """The change from rotating each block of a matrix's rows. ComfyUI applies the strength here and again after."""
    rows = weight.reshape(*blocks.shape[:2], -1)
    return (_rotations(blocks, limit).mT @ rows - rows).reshape(weight.shape).mul_(strength)


def boft(weight: Tensor, blocks: Tensor, limit: float, strength: float, rescale: Tensor | None) -> Tensor:
    """The same for a butterfly: at each stage, a block takes its rows in pairs that lie twice as far apart."""
    size, moved = blocks.shape[-1], weight
    identity = torch.eye(size, device=weight.device)
    for stage, rotations in enumerate(_rotations(blocks, limit)):
        apart = size // 2 << stage
        paired = moved.reshape(-1, 2, apart, weight.shape[1]).transpose(1, 2)
        turned = identity.lerp(rotations, strength) @ paired.reshape(len(rotations), size, -1)
        moved = turned.reshape(paired.shape).transpose(1, 2).reshape(weight.shape)
    return (moved if rescale is None else moved * rescale.reshape(-1, 1)) - weight


def glora(weight: Tensor, a1: Tensor, a2: Tensor, b1: Tensor, b2: Tensor, old: bool) -> Tensor:
    """W A + B, as a matrix. Old versions of LyCORIS stored each pair of factors in the other order."""
    if old:
        return torch.addmm(b2 @ b1, weight.flatten(1) @ a2, a1)
    mixed = weight.reshape(*weight.shape[:2], -1).mT @ a1 @ a2  # over the input channels, at each kernel position
    return torch.addmm(mixed.mT.flatten(1), b1, b2)
