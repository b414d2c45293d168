"""Times each weight format against 16-bit weights, at a large layer and at one row: `python -m benchmarks.formats`.

Also makes seeded models with 8-bit weights, for the benchmark of whole steps.
"""

import argparse
import json
import math
import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import seeded

MODEL_FORMATS = {"fp8": ("float8_e4m3fn", torch.float8_e4m3fn), "int8": ("int8_tensorwise", torch.int8)}
CODES_PER_DEVIATION = 24
COPIES = 8  # of a weight, taken in turn, so that none stays in the GPU's cache


def diffusion_model(architecture: str, weights: str, tiny: bool = False) -> Any:
    """The seeded model as if from a scaled fp8 or an int8 file, whose linear layers with large weights are packed."""
    import comfy.model_management as management
    import comfy.model_patcher

    name, stored_as = MODEL_FORMATS[weights]
    dense = seeded.diffusion_model(architecture, tiny)
    config, network = dense.model.model_config, dense.model.diffusion_model
    state = network.state_dict()
    layers = {
        path: layer.weight
        for path, layer in network.named_modules()
        if isinstance(layer, torch.nn.Linear) and (tiny or min(layer.weight.shape) >= 1024)
    }
    codes = torch.randn(seeded.PERIOD, generator=torch.Generator().manual_seed(0)) * CODES_PER_DEVIATION
    pool = codes.round().clamp(-127, 127).to(stored_as)
    pool = pool.repeat(2 + max(weight.numel() for weight in layers.values()) // seeded.PERIOD)
    for path, weight in layers.items():
        start = zlib.crc32(path.encode()) % seeded.PERIOD // seeded.ALIGNMENT * seeded.ALIGNMENT
        scale = torch.tensor(weight.shape[1] ** -0.5 / CODES_PER_DEVIATION)
        state[f"{path}.weight"] = pool[start : start + weight.numel()].view(weight.shape)
        state[f"{path}.weight_scale"] = scale.repeat(len(weight), 1) if weights == "int8" else scale
        state[f"{path}.comfy_quant"] = torch.tensor(list(json.dumps({"format": name}).encode()), dtype=torch.uint8)
    config.quant_config = {"mixed_ops": True}
    config.set_inference_dtype(dense.model_dtype(), dense.model_dtype())
    model = config.get_model({})
    model.diffusion_model.load_state_dict(state, assign=True)
    return comfy.model_patcher.ModelPatcher(model, dense.load_device, management.unet_offload_device())


def samples(rows: int, depth: int, dtype: torch.dtype) -> dict[str, Any]:
    """Random bytes below 64, which are finite in every format."""
    from qlinear_op import FORMATS, Packed

    noise = torch.randint(64, (rows * depth * 2,), dtype=torch.uint8)

    def part(height: int, width: int, kind: torch.dtype = torch.uint8) -> torch.Tensor:
        return noise[: height * width * kind.itemsize].view(kind).view(height, width)

    scales, groups = torch.full((rows, 1), 1e-3), part(depth // 64, rows, dtype)
    int8 = Packed(part(rows, depth, torch.int8), "plain", rows, depth, scales)
    made = {
        "16-bit": Packed(part(rows, depth, dtype), "plain", rows, depth),
        "e4m3": int8._replace(data=part(rows, depth, torch.float8_e4m3fn), scale=scales[0]),
        "e5m2": int8._replace(data=part(rows, depth, torch.float8_e5m2), scale=scales[0]),
        "int8": int8,
        "int8-convrot": int8._replace(rotation=256),
        "w4a4": Packed(part(rows, depth // 2), "int4", rows, depth, scales, rotation=256),
        "awq": Packed(part(rows, depth // 2), "awq", rows, depth, None, groups, groups),
    }
    for name, form in FORMATS.items():
        if form.gguf or form.tiled_scales:
            block_scale = part(rows, depth // form.block) + 64 if form.tiled_scales else None
            data = part(rows, depth // form.block * form.block_bytes)
            made[name] = Packed(data, name, rows, depth, None, block_scale)
    return made


def _seconds(calls: list[Callable[[], Any]]) -> float:
    """The mean time of a call on the GPU, in the best of three rounds."""
    import vk_runtime

    best = math.inf
    for _ in range(4):  # the first compiles
        with vk_runtime.profile() as profile:
            kept = [call() for call in calls]
        best = min(best, sum(row.seconds for row in profile.rows) / len(kept))
    return best


@torch.inference_mode()
def main() -> None:
    import qlinear_op

    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats", description=__doc__.splitlines()[0])
    parser.add_argument("formats", nargs="*", help="default: all")
    parser.add_argument("--shape", type=int, nargs=3, default=(4352, 12288, 3072), metavar=("TOKENS", "OUT", "IN"))
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--rank", type=int, default=32, help="of the LoRA")
    options = parser.parse_args()
    (tokens, rows, depth), dtype, vk = options.shape, getattr(torch, options.dtype), torch.get_device_module("vk")
    source = torch.randn(tokens, depth).to("vk", dtype)
    down, up = torch.randn(options.rank, depth).to("vk", dtype), torch.randn(rows, options.rank).to("vk", dtype)

    def unpacked_first(weight: Any) -> torch.Tensor:
        return torch.nn.functional.linear(source, qlinear_op.dequantize(weight, dtype))

    print(f"{vk.get_device_name()}, {vk.get_device_properties().tier} tier, {tokens}x{rows}x{depth} in {dtype}")
    print(
        f"{'':14}{'TFLOP/s':>8}{'x 16-bit':>10}{'with LoRA':>11}{'unpacked first':>16}{'1 row: GB/s':>13}{'host µs':>9}"
    )
    base = None
    for name, on_cpu in samples(rows, depth, torch.bfloat16 if dtype.itemsize > 2 else dtype).items():
        if base and options.formats and name not in options.formats:
            continue
        copies = [qlinear_op.moved(on_cpu, "vk") for _ in range(COPIES)]
        ways: list[Callable[[Any], Any]] = [
            partial(qlinear_op.linear, source),
            partial(qlinear_op.linear, source, down=down, up=up),
            unpacked_first,
        ]
        alone, adapted, staged = (_seconds([partial(way, weight) for weight in copies[:2]]) for way in ways)
        base = base or alone
        for_one_row: list[Callable[[], Any]] = [partial(qlinear_op.linear, source[:1], weight) for weight in copies]
        speed = sum(part.nbytes for part in on_cpu if isinstance(part, torch.Tensor)) / _seconds(for_one_row)
        began = time.perf_counter()
        kept = [call() for call in for_one_row]
        host = (time.perf_counter() - began) / len(kept)
        print(
            f"{name:14}{2e-12 * tokens * rows * depth / alone:8.3g}{alone / base:10.2f}{adapted / base:11.2f}"
            f"{staged / base:16.2f}{speed / 1e9:13.4g}{host * 1e6:9.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
