"""Compiles the default kernels for AMD cards that are not there, and fails on a compile error or a spill.

The kernels are those that the operators below launch. Nothing runs, so this says nothing of results or of time.
"""

import argparse
import functools
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import qlinear_op
import vk_runtime
from benchmarks import formats, mesa
from vk_runtime.backend import devices
from vk_runtime.driver.launch import Step
from vk_runtime.driver.programs import Shader
from vk_runtime.kernels.attention.blocks import HEAD_SIZES

CARDS = {"gfx803": "polaris10", "gfx906": "vega20", "RDNA2": "navi21", "RDNA3": "navi31", "RDNA4": "gfx1201"}
COLUMNS = {"VGPRs": "VGPRs", "SGPRs": "SGPRs", "LDS": "LDS size", "waves": "Subgroups per SIMD"}
SPILLS = ("Spilled VGPRs", "Scratch size")


def _operators(dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    def on(function: Callable[..., object], *shapes: tuple[int, ...], **options: object) -> Callable[[], object]:
        return lambda: function(*(torch.empty(shape, dtype=dtype, device="vk") for shape in shapes), **options)

    for rows, columns, depth in itertools.product((1, 4, 77, 512, 2048, 16384), (16, 320, 1280, 3072), (320, 5120)):
        yield on(F.linear, (rows, depth), (columns, depth), (columns,))
    yield on(lambda x, weight, gate: x + gate * F.gelu(F.linear(x, weight)), (4096, 3072), (3072, 3072), (3072,))
    yield on(torch.bmm, (8, 333, 77), (8, 77, 91))
    for inputs, outputs, side in ((4, 320, 64), (320, 320, 64), (1280, 1280, 8), (512, 512, 128), (128, 3, 512)):
        yield on(F.conv2d, (2, inputs, side, side), (outputs, inputs, 3, 3), (outputs,), padding=1)
    yield on(F.conv2d, (2, 320, 64, 64), (320, 320, 3, 3), stride=2)
    yield on(F.conv3d, (1, 96, 6, 120, 208), (96, 96, 3, 3, 3), padding=(0, 1, 1))
    yield on(F.conv_transpose2d, (1, 128, 64, 64), (128, 128, 4, 4), stride=2)
    for size in (40, 80, *HEAD_SIZES, 256, 512):
        heads = [(1, 8, 1000, size)] * 3
        yield on(F.scaled_dot_product_attention, *heads)
        yield on(F.scaled_dot_product_attention, *heads, (1000, 1000))
        yield on(F.scaled_dot_product_attention, *heads, is_causal=True)
        yield on(F.scaled_dot_product_attention, (1, 8, 1, size), *heads[1:])
    yield on(lambda x: F.silu(F.group_norm(x, 32)), (2, 320, 64, 64))
    for length in (128, 1280, 3072, 20000):
        yield on(F.layer_norm, (4096, length), normalized_shape=[length])
        yield on(F.rms_norm, (4096, length), normalized_shape=[length])
        yield on(torch.softmax, (4096, length), dim=1)
    for name, dim in itertools.product(("sum", "var", "argmax", "cumsum", "sort"), (0, 1)):
        yield on(getattr(torch, name), (1000, 1000), dim=dim)
    for mode in ("nearest", "bilinear", "bicubic", "area"):
        yield on(F.interpolate, (1, 64, 50, 50), scale_factor=1.5, mode=mode)
    yield on(F.max_pool2d, (1, 64, 50, 50), kernel_size=3)
    yield on(lambda x: x.double().sin(), (1000, 64))
    yield on(lambda table: F.embedding(torch.arange(77, device="vk"), table), (1000, 768))
    if dtype != torch.float32:
        for weight, rows in itertools.product(formats.samples(3072, 3072, dtype).values(), (1, 4096)):
            yield on(functools.partial(qlinear_op.linear, weight=qlinear_op.moved(weight, "vk")), (rows, 3072))


def compile_here(card: str) -> int:
    """Runs under the shim."""
    device = devices.gpu().device
    labels: dict[Shader, str] = {}
    prepare = device.queue.prepare

    def noting(step: Step) -> None:
        prepare(step)
        labels.setdefault(step.shader, f"{name:8} {step.label}")

    device.queue.prepare = noting  # type: ignore[method-assign]
    device.queue._record = lambda launch: None  # type: ignore[method-assign]  # the shim would never finish it
    failures = []
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        name = str(dtype).removeprefix("torch.")
        for operator in _operators(dtype):
            try:
                _result = operator()
                device.synchronize()
            except vk_runtime.VulkanError as error:
                failures.append(str(error))
    print(f"\n{card}: {device.adapter.name}, {device.adapter.driver_info}, {device.adapter.tier} tier")
    print(*(f"{column:>6}" for column in COLUMNS), " kernel")
    for shader, label in labels.items():
        if not device.programs.request(shader).exception():
            found = device.programs.resources(shader)
            print(*(f"{found[key]:6}" for key in COLUMNS.values()), "", label)
            failures += [f"{label}: {key} {found[key]}" for key in SPILLS if found[key]]
    print(f"{card}: {len(labels)} kernels, {len(failures)} failures", *failures, sep="\n  ")
    return int(bool(failures))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", metavar="CARD", help=f"any of {', '.join(CARDS)}; all by default")
    parser.add_argument("--under-shim", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cards) - set(CARDS):
        parser.error(f"no card {', '.join(unknown)}")
    if options.under_shim:
        return compile_here(*options.cards)
    statuses = []
    for card in options.cards or CARDS:
        python, environment = mesa.python_on(CARDS[card])
        command = [*python, "-m", "benchmarks.amd_compile", "--under-shim", card]
        statuses.append(subprocess.run(command, env=environment | {"VKRT_STRICT": "1"}, check=False).returncode)
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
