"""Hundreds of prompts that alternate models, sizes and LoRAs, with cancels, under a tight memory limit.

Each round ends with the same prompt. It must give the same bytes every time, and memory must not grow.
"""

import argparse
import hashlib
import itertools
import math
import time
from typing import NamedTuple

from testbed.seeded import write_checkpoints, write_lora
from testbed.server import Outcome, Servers, Workflow, conclude, node, text_to_image

ROUNDS = 6
REPEATED_SEED = 1
SIZES = [(512, 512), (512, 832), (768, 448), (1024, 1024), (640, 640), (384, 512), (576, 512)]
LORA_STRENGTHS = [0.0, 0.6, 1.0]
GROWTH = 1.1  # allowed over the second round's memory; the first still fills caches


class Reading(NamedTuple):
    digest: str
    vram: int
    ram: int


def workflow(model: str, size: tuple[int, int], strength: float, seed: int, steps: int = 1) -> Workflow:
    file = f"{model}.safetensors"
    lora = node("LoraLoaderModelOnly", model=["loader", 0], lora_name=file, strength_model=strength)
    return text_to_image(file, *size, probes=seed == REPEATED_SEED, model=["lora", 0], seed=seed, steps=steps) | {
        "lora": lora
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--prompts", type=int, default=300)
    parser.add_argument("--limit", default="4G", help="VKRT_MEMORY_LIMIT")
    parser.add_argument("--tiny", action="store_true", help="a shrunk SD 1.5 and small pictures, to try this out")
    options = parser.parse_args()
    models = ["sd15"] if options.tiny else ["sdxl", "sd15"]
    sizes = [(width // 128 * 8, height // 128 * 8) for width, height in SIZES] if options.tiny else SIZES
    # Pictures in a round, beside its cancels and the repeat. SDXL, which is streamed and slow, makes one of each size.
    counts = dict.fromkeys(models[:-1], len(sizes))
    counts["sd15"] = max(1, math.ceil(options.prompts / ROUNDS) - 1 - len(models) - sum(counts.values()))
    readings, cancels, strays, seeds = [], [], [], itertools.count(REPEATED_SEED + 1)

    with Servers() as group:
        # The classic cache keeps one prompt's results. The default one grows by design, and would answer the repeat.
        store, server = group.models, group.start("--cache-classic", environment={"VKRT_MEMORY_LIMIT": options.limit})
        write_checkpoints(store, *models, tiny=options.tiny)
        for model in models:
            write_lora(store / "checkpoints" / f"{model}.safetensors", store / "loras" / f"{model}.safetensors")

        def run(prompt: Workflow) -> Outcome:
            if not (outcome := server.run(prompt)).ran_on_gpu:
                strays.append(outcome.calls)
            return outcome

        for number in range(ROUNDS):
            began = time.perf_counter()
            for model, count in counts.items():
                for index in range(count):
                    strength = LORA_STRENGTHS[index * len(LORA_STRENGTHS) // count]
                    run(workflow(model, sizes[index % len(sizes)], strength, next(seeds)))
                cancels.append(server.cancel_midway(workflow(model, sizes[0], 1.0, next(seeds), steps=1000)))
            pixels = run(workflow("sd15", sizes[0], 0.6, REPEATED_SEED, steps=5)).tensor("pixels")
            readings.append(Reading(hashlib.sha256(pixels.tobytes()).hexdigest()[:12], *server.memory_at_rest()))
            took = f"{time.perf_counter() - began:.0f} s, Cancel within {max(cancels):.2f} s"
            print(f"round {number + 1}, {took}: {readings[-1]} (MiB)", *strays[:1], flush=True)

    total = ROUNDS * (1 + len(models) + sum(counts.values()))
    return conclude(
        {
            f"of {total} prompts, each that ended ran wholly on the GPU ({len(strays)} did not)": not strays,
            "the same seed gives the same bytes": len({reading.digest for reading in readings}) == 1,
            "VRAM stays flat": readings[-1].vram <= readings[1].vram * GROWTH,
            "RAM stays flat": readings[-1].ram <= readings[1].ram * GROWTH,
            f"Cancel takes under a second (at most {max(cancels):.2f} s)": max(cancels) < 1,
        }
    )


if __name__ == "__main__":
    raise SystemExit(main())
