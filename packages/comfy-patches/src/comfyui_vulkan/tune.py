"""`comfyui-vulkan tune`: finds the fastest tiles for each GPU in use."""

import argparse
import sys
from collections.abc import Sequence

from tqdm import tqdm

import vk_runtime
from comfyui_vulkan import selection
from vk_runtime import calibration, tuning


def main(arguments: Sequence[str]) -> int:
    argparse.ArgumentParser(
        prog="comfyui-vulkan tune",
        description="Times tile sizes on your card, and keeps the fastest right ones for that card and driver. "
        "Close other programs that use the GPU first. PYTORCH_VULKAN_DEVICE chooses the cards.",
    ).parse_args(arguments)
    try:
        for index, adapter in enumerate(selection.open_adapters()):
            for outcome in _tune(index, adapter.name):
                print(f"{outcome.subject}: kept {len(outcome.kept)} of {len(outcome.timed) + len(outcome.rejected)}")
                for choice, reason in outcome.rejected.items():
                    print(f"  rejected {choice}: {reason}")
    except vk_runtime.VulkanError as error:
        print(selection.explain(error), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The card that was being tuned keeps its earlier settings.", file=sys.stderr)
        return 130
    print("ComfyUI uses these from its next start.")
    return 0


def _tune(index: int, name: str) -> list[tuning.Outcome]:
    calibration.apply(calibration.calibrate(index), index)  # so that the engines which ComfyUI will use are tuned
    with tqdm(desc=f"vk:{index} {name}", unit="tile") as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        return tuning.tune(index, show)
