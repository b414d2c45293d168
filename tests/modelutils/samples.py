"""Seeded LoRA layers, and the changes that they stand for, computed without the code under test."""

import numpy as np
import torch

KOHYA, PEFT = (".lora_down.weight", ".lora_up.weight"), (".lora_A.weight", ".lora_B.weight")
SUFFIXES = [
    KOHYA,
    PEFT,
    ("_lora.down.weight", "_lora.up.weight"),
    (".lora.down.weight", ".lora.up.weight"),
    (".lora_A", ".lora_B"),
    (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"),
    (".lora_A.default.weight", ".lora_B.default.weight"),
]
ROOT = "lora_unet_blocks_0_proj"


def pair(root=ROOT, shape=(12, 10), rank=2, alpha=None, dtype=torch.float32, suffixes=KOHYA):
    layer = {
        root + suffixes[0]: (torch.randn(rank, *shape[1:]) / 4).to(dtype),
        root + suffixes[1]: (torch.randn(shape[0], rank, *[1] * (len(shape) - 2)) / 4).to(dtype),
    }
    return layer if alpha is None else layer | {f"{root}.alpha": torch.as_tensor(alpha)}


def change(lora, root=ROOT):
    """The delta of a plain or `.diff` layer, as a float64 matrix."""
    if f"{root}.diff" in lora:
        return lora[f"{root}.diff"].double().flatten(1)
    down, up = next(
        (lora[root + down].double(), lora[root + up].double()) for down, up in SUFFIXES if root + up in lora
    )
    scale = lora[f"{root}.alpha"].double() / len(down) if f"{root}.alpha" in lora else 1
    return scale * up.flatten(1) @ down.flatten(1)


def with_spectrum(values, shape):
    """A matrix with these singular values."""
    left, right = (torch.linalg.qr(torch.randn(size, len(values))).Q for size in shape)
    return left * torch.as_tensor(values) @ right.T


def error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def close(actual, expected, tolerance=1e-5):
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


def same_bytes(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))


def weights_like_a_models(kind, shape=(64, 1024)):
    """From NumPy's legacy generator, whose stream is frozen, so that figures measured on them keep holding."""
    random = np.random.RandomState(0)
    values = {
        "normal": lambda: random.standard_normal(shape),
        "heavy tails": lambda: random.standard_t(3, shape),
        "outlier columns": lambda: random.standard_normal(shape) * np.exp(random.standard_normal(shape[1])),
        "positive": lambda: random.uniform(0.5, 1, shape),
    }[kind]()
    return torch.from_numpy(values * 0.02).half()
