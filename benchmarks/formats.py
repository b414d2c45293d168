"""Times each weight format against 16 bits, at a large layer and at one row: `python -m benchmarks.formats`."""

import argparse
import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.protocol import warm_up

ROUNDS = 3  # of which the best counts
PROMPT = 256  # rows, as in a text encoder
COPIES = 8  # of a weight, taken in turn, so that none stays in the GPU's cache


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


@torch.inference_mode()
def main() -> None:
    import qlinear_op
    import vk_runtime

    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats", description=__doc__.splitlines()[0])
    parser.add_argument("formats", nargs="*", help="default: all")
    parser.add_argument("--shape", type=int, nargs=3, default=(4352, 12288, 3072), metavar=("TOKENS", "OUT", "IN"))
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--rank", type=int, default=32, help="of the LoRA")
    options = parser.parse_args()
    os.environ.setdefault("VKRT_INT8", "auto")  # as in ComfyUI
    (tokens, rows, depth), dtype, vk = options.shape, getattr(torch, options.dtype), torch.get_device_module("vk")
    source = torch.randn(tokens, depth).to("vk", dtype)
    lora = torch.randn(options.rank, depth).to("vk", dtype), torch.randn(rows, options.rank).to("vk", dtype)
    weights = samples(rows, depth, torch.bfloat16 if dtype.itemsize > 2 else dtype)
    weights = {name: weights[name] for name in ["16-bit", *options.formats]} if options.formats else weights
    stores = [weights["16-bit"].data.to("vk").view(torch.uint8).flatten() for _ in range(COPIES)]

    cases: dict[tuple[str, str], list[Callable[[], Any]]] = {}
    for name, weight in weights.items():
        data, on_device = weight.data, qlinear_op.moved(weight._replace(data=stores[0]), "vk")
        copies = [on_device._replace(data=store[: data.nbytes].view(data.dtype).view(data.shape)) for store in stores]
        cases[name, "large"] = [partial(qlinear_op.linear, source, copies[0])]
        cases[name, "LoRA"] = [partial(qlinear_op.linear, source, copies[0], None, *lora)]
        cases[name, "prompt"] = [partial(qlinear_op.linear, source[:PROMPT], copy) for copy in copies[:2]]
        cases[name, "one"] = [partial(qlinear_op.linear, source[:1], copy) for copy in copies]

    # Cards lower their clocks while pipelines compile, so all that comes first.
    for calls in cases.values():
        results = [calls[0]()]
    vk.synchronize()
    warm_up(lambda steps: ([cases["16-bit", "large"][0]() for _ in range(steps)], vk.synchronize()))
    gpu, host = dict.fromkeys(cases, math.inf), dict.fromkeys(cases, math.inf)
    for key, calls in [*cases.items()] * ROUNDS:
        with vk_runtime.profile() as profile:
            began = time.perf_counter()
            results = [call() for call in calls]
            host[key] = min(host[key], (time.perf_counter() - began) / len(results))
        gpu[key] = min(gpu[key], sum(row.seconds for row in profile.rows) / len(results))

    print(f"{vk.get_device_name()}, {vk.get_device_properties().tier} tier, {tokens}x{rows}x{depth} in {dtype}")
    print(f"{'':14} TFLOP/s  x 16-bit  with LoRA  {PROMPT} rows  1 row: µs    GB/s  host µs")
    for name, weight in weights.items():
        large, base, one = gpu[name, "large"], gpu["16-bit", "large"], gpu[name, "one"]
        size = sum(part.nbytes for part in weight if isinstance(part, torch.Tensor))
        print(
            f"{name:14}{2e-12 * tokens * rows * depth / large:8.3g}{large / base:10.2f}{gpu[name, 'LoRA'] / base:11.2f}"
            f"{gpu[name, 'prompt'] / gpu['16-bit', 'prompt']:10.2f}{one * 1e6:11.1f}{size / one / 1e9:8.4g}"
            f"{host[name, 'one'] * 1e6:9.0f}"
        )


if __name__ == "__main__":
    main()
