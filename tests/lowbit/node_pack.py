"""The technique of the ComfyUI-GGUF node pack, which runs inside ComfyUI.

Its layers hold raw blocks in a subclass of Tensor that reports the unpacked shape. At each call they split the blocks,
view the pieces as other dtypes, and shift bytes by a tensor.
"""

import gguf
import torch

import vk_runtime
from lowbit.diffusion import CPU, GPU, difference
from qlinear.samples import gguf_blocks
from runtime.checks import seeded as numbers


class Blocks(torch.Tensor):
    @property
    def shape(self):
        """The results of operators are of this class too, but have no shape of their own to report."""
        return getattr(self, "unpacked_shape", self.size())

    def to(self, *args, **kwargs):
        moved = super().to(*args, **kwargs)
        moved.unpacked_shape = getattr(self, "unpacked_shape", moved.size())
        return moved

    def detach(self):
        return self


def fields(piece, width, span):
    """Bit fields of `width`, taken from each run of `span` bytes in turn."""
    shifts = torch.tensor(range(0, 8, width), dtype=torch.uint8, device=piece.device).view(1, 1, -1, 1)
    return (piece.reshape(piece.size(0), -1, 1, span) >> shifts & (1 << width) - 1).flatten(1)


def q5_0(blocks):
    unit, fifths, low = torch.split(blocks, [2, 4, 16], dim=1)
    word = sum(fifths.to(torch.int32)[:, [byte]] << 8 * byte for byte in range(4))
    high = (word >> torch.arange(32, dtype=torch.int32, device=blocks.device) & 1).to(torch.uint8)
    return unit.view(torch.float16).float() * ((fields(low, 4, 16) | high << 4).to(torch.int8) - 16)


def q6_k(blocks):
    low, high, scales, unit = torch.split(blocks, [128, 64, 16, 2], dim=1)
    codes = (fields(low, 4, 64) | fields(high, 2, 32) << 4).view(torch.int8) - 32
    return (unit.view(torch.float16).float() * scales.view(torch.int8))[..., None] * codes.view(-1, 16, 16)


def unpacks_with_tensor_operators(name):
    import comfy.model_patcher
    import comfy.ops

    kind = gguf.GGMLQuantizationType[name]

    class Layer(comfy.ops.manual_cast.Linear):
        def forward_comfy_cast_weights(self, source):
            blocks = self.weight.to(source.device).data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
            weight = torch.Tensor({"Q5_0": q5_0, "Q6_K": q6_k}[name](blocks).reshape(24, 512))
            return torch.nn.functional.linear(source, weight)

    data, source, layer = gguf_blocks(name, 24, 512), numbers(37, 512), Layer(512, 24, bias=False)
    expected = source @ torch.from_numpy(gguf.dequantize(data.numpy(), kind)).T
    with torch.inference_mode():
        layer.weight = torch.nn.Parameter(Blocks(data), requires_grad=False)
        layer.weight.unpacked_shape = torch.Size([24, 512])
        patcher = comfy.model_patcher.ModelPatcher(torch.nn.Sequential(layer), GPU, CPU)
        for vram, place in ((1e9, GPU), (-1e9, CPU)):
            patcher.partially_load(GPU, vram)
            assert type(layer.weight) is Blocks and layer.weight.device == place
            vk_runtime.statistics.take()
            assert difference(layer(source.to(GPU)).cpu(), expected) < 2e-6
            assert vk_runtime.statistics.take()["gpu"]["elementwise"]
