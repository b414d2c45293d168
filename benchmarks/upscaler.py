"""The network of ESRGAN and Real-ESRGAN, so that timing it does not need spandrel, by which ComfyUI loads it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

SCALE = 4
_FEATURES, _GROWTH = 64, 32


def _convolution(inputs: int = _FEATURES, outputs: int = _FEATURES) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _activated(inputs: int = _FEATURES, outputs: int = _FEATURES) -> nn.Module:
    return nn.Sequential(_convolution(inputs, outputs), nn.LeakyReLU(0.2, inplace=True))


class _Dense(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.growing = nn.ModuleList(_activated(_FEATURES + number * _GROWTH, _GROWTH) for number in range(4))
        self.last = _convolution(_FEATURES + 4 * _GROWTH)

    def forward(self, x: Tensor) -> Tensor:
        seen = [x]
        for layer in self.growing:
            seen.append(layer(torch.cat(seen, 1) if len(seen) > 1 else x))
        return self.last(torch.cat(seen, 1)) * 0.2 + x


class Upscaler(nn.Module):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.first, self.after_blocks = _convolution(3), _convolution()
        self.blocks = nn.ModuleList(nn.Sequential(_Dense(), _Dense(), _Dense()) for _ in range(blocks))
        self.doublings = nn.ModuleList([_activated(), _activated()])
        self.last = nn.Sequential(_activated(), _convolution(outputs=3))

    def forward(self, x: Tensor) -> Tensor:
        features = x = self.first(x)
        for block in self.blocks:
            x = block(x) * 0.2 + x
        x = features + self.after_blocks(x)
        for layer in self.doublings:
            x = layer(functional.interpolate(x, scale_factor=2))
        return self.last(x)
