"""What the guard against inf and NaN costs: a sampler's run with a check after every step, against one with none."""

import argparse
import math
import statistics
import time

import torch

from benchmarks import protocol, tasks
from benchmarks.comfy_side import import_comfyui
from benchmarks.workloads import WORKLOADS
from testbed.server import conclude

MOST = 0.01  # of the time


@torch.inference_mode()
def share_of_the_time(name: str, steps: int, rounds: int, tiny: bool) -> float:
    from comfyui_vulkan.patches import overflow

    workload = WORKLOADS[name].shrunk() if tiny else WORKLOADS[name]
    run, usual = tasks.sample(workload).run, overflow.SECONDS_BETWEEN_CHECKS

    def seconds_a_step(between_checks: float) -> float:
        overflow.SECONDS_BETWEEN_CHECKS = between_checks
        start = time.perf_counter()
        run(workload, steps, lambda *_: None).cpu()
        return (time.perf_counter() - start) / steps

    protocol.warm_up(lambda count: run(workload, count, lambda *_: None).cpu())
    pairs = [(seconds_a_step(0.0), seconds_a_step(math.inf)) for _ in range(rounds)]
    overflow.SECONDS_BETWEEN_CHECKS = usual
    always, never = map(statistics.median, zip(*pairs, strict=True))
    check = (always - never) * steps / (steps - 1)  # the first step is checked either way
    print(f"{workload.label}: a step takes {never * 1e3:.1f} ms, and a check {check * 1e3:.2f} ms", flush=True)
    return check / max(usual, never)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checking", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["sd15", "sdxl"], metavar="WORKLOAD")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="shrunk models and pictures, to try this out")
    options = parser.parse_args()
    import_comfyui("vk", [])
    shares = {name: share_of_the_time(name, options.steps, options.rounds, options.tiny) for name in options.workloads}
    return conclude({f"{name}: checks take {share:.2%} of the time": share < MOST for name, share in shares.items()})


if __name__ == "__main__":
    raise SystemExit(main())
