"""Hundreds of prompts that alternate models, sizes and LoRAs, with cancels, under a tight memory limit.

Each round ends with the same prompt. It must give the same bytes every time, and memory must not grow.
"""

import argparse
import hashlib
import itertools
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.seeded import write_checkpoints, write_lora
from benchmarks.server import Server, Workflow, node, text_to_image

ROUNDS = 6
SIZES = [(512, 512), (512, 832), (768, 448), (1024, 1024), (640, 640)]
LORA_STRENGTHS = [0.0, 0.6, 1.0]
GROWTH = 1.1  # allowed over the second round's memory; the first still fills caches
MEBIBYTE = 1 << 20


class Reading(NamedTuple):
    digest: str
    vram: int
    ram: int


def workflow(model: str, size: tuple[int, int], strength: float, seed: int, steps: int = 3) -> Workflow:
    file = f"{model}.safetensors"
    lora = node("LoraLoaderModelOnly", model=["loader", 0], lora_name=file, strength_model=strength)
    return text_to_image(file, *size, model=["lora", 0], seed=seed, steps=steps) | {"lora": lora}


def cancel_midway(server: Server, endless: Workflow) -> float:
    """Returns the seconds from Cancel to the prompt's end."""
    log_from = len(server.log)
    prompt_id = server.queue(endless)
    server.wait_for(lambda: re.search(r"\| [1-9]\d*/\d+ \[", server.log[log_from:]))  # the progress bar has moved
    began = time.perf_counter()
    server.post("/interrupt")
    if (error := server.outcome(prompt_id).error) != "interrupted":
        raise RuntimeError(f"The prompt was not cancelled: {error}")
    return time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--prompts", type=int, default=300)
    parser.add_argument("--limit", default="4G", help="VKRT_MEMORY_LIMIT")
    parser.add_argument("--tiny", action="store_true", help="a shrunk SD 1.5 and small pictures, to try this out")
    options = parser.parse_args()
    models = ["sd15"] if options.tiny else ["sdxl", "sd15"]
    sizes = [(width // 64 * 8, height // 64 * 8) for width, height in SIZES] if options.tiny else SIZES
    per_model = max(1, options.prompts // ROUNDS // len(models))
    readings, cancels, seeds = [], [], itertools.count(2)

    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "models")
        write_checkpoints(store, *models, tiny=options.tiny)
        for model in models:
            write_lora(store / "checkpoints" / f"{model}.safetensors", store / "loras" / f"{model}.safetensors")
        # The classic cache keeps one prompt's results. The default one grows by design, and would answer the repeat.
        limit = {"VKRT_MEMORY_LIMIT": options.limit}
        with Server(Path(folder, "data"), "--cache-classic", models=store, environment=limit) as server:
            for number in range(ROUNDS):
                began = time.perf_counter()
                for model in models:
                    for index in range(per_model):
                        strength = LORA_STRENGTHS[index * len(LORA_STRENGTHS) // per_model]
                        server.run(workflow(model, sizes[index % len(sizes)], strength, next(seeds)))
                    cancels.append(cancel_midway(server, workflow(model, sizes[0], 1.0, next(seeds), steps=1000)))
                outcome = server.run(workflow("sd15", sizes[0], 0.6, seed=1))
                if not outcome.calls["gpu"]:
                    raise RuntimeError("The repeated prompt did not run on the GPU.")
                reading = Reading(
                    hashlib.sha256(outcome.tensor("pixels").tobytes()).hexdigest()[:12],
                    server.get("/vulkan/status")["memory"][0]["ours"] // MEBIBYTE,
                    psutil.Process(server.process.pid).memory_info().rss // MEBIBYTE,
                )
                readings.append(reading)
                print(f"round {number + 1}, {time.perf_counter() - began:.0f} s: {reading} (MiB)", flush=True)

    checks = {
        "the same seed gives the same bytes": len({reading.digest for reading in readings}) == 1,
        "VRAM stays flat": readings[-1].vram <= readings[1].vram * GROWTH,
        "RAM stays flat": readings[-1].ram <= readings[1].ram * GROWTH,
        f"Cancel takes under a second (at most {max(cancels):.2f} s)": max(cancels) < 1,
    }
    for name, passed in checks.items():
        print("passed:" if passed else "FAILED:", name)
    return int(not all(checks.values()))


if __name__ == "__main__":
    raise SystemExit(main())
