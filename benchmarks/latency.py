"""What a user waits for: whole SDXL prompts through the HTTP API, with empty caches and with warm ones."""

import argparse
import json
import time

from testbed.seeded import write_checkpoints
from testbed.server import Outcome, Server, Servers, conclude, text_to_image
from vk_runtime.driver.programs import SAVE_DELAY

MOST_FOR_EMPTY_CACHES = 15.0  # seconds
MOST_FOR_A_NEW_SIZE = 1.0
NO_DRIVER_CACHE = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.latency", description=__doc__)
    parser.add_argument("--reference", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a shrunk SD 1.5 and small pictures, to try this out")
    options = parser.parse_args()
    model, steps = ("sd15", 1) if options.tiny else ("sdxl", 20)
    square, tall = [(32, 32), (24, 40)] if options.tiny else [(1024, 1024), (832, 1216)]

    def run(server: Server, size: tuple[int, int], seed: int, steps: int = steps) -> Outcome:
        """Text encoding, sampling, decoding and saving a PNG."""
        workflow = text_to_image(f"{model}.safetensors", *size, probes=False, seed=seed, steps=steps)
        workflow["positive"]["inputs"]["text"] += f", number {seed}"
        return server.run(workflow)

    def measure(name: str, server: Server) -> dict[str, float]:
        first = run(server, square, 1, steps=1).seconds
        later = min(run(server, square, seed).seconds for seed in (2, 3))
        new, known = (run(server, tall, seed, steps=1).seconds for seed in (4, 5))
        figures = {"first_prompt_s": first, f"{steps}_steps_s": later, "new_size_extra_s": round(new - known, 3)}
        print(name, json.dumps(figures), flush=True)
        return figures

    with Servers() as group:

        def start_up() -> tuple[Server, float]:
            """In the default mode, with the caches that the last such start left."""
            began, caches = time.perf_counter(), {"VKRT_CACHE": str(group.folder / "cache"), **NO_DRIVER_CACHE}
            server = group.start(vulkan="force" if options.tiny else "auto", environment=caches)
            server.get("/system_stats")
            return server, round(time.perf_counter() - began, 1)

        stock = group.start_stock(options.reference)
        write_checkpoints(group.models, model, tiny=options.tiny)
        with stock:
            measure("reference", stock)

        cold, cold_start = start_up()
        with cold:
            figures = measure(f"vulkan, empty caches, started in {cold_start} s", cold)
            time.sleep(SAVE_DELAY + 1)
        warm, warm_start = start_up()
        with warm:
            first = run(warm, square, 1, steps=1)
        print(f"vulkan, warm caches, started in {warm_start} s; the first prompt took {first.seconds} s", flush=True)
        extra = cold_start + figures["first_prompt_s"] - warm_start - first.seconds

    return conclude(
        {
            f"empty caches add {extra:.1f} s to start-up and the first picture": extra <= MOST_FOR_EMPTY_CACHES,
            f"a new size adds at most {MOST_FOR_A_NEW_SIZE} s": figures["new_size_extra_s"] <= MOST_FOR_A_NEW_SIZE,
            "everything ran on the GPU": first.ran_on_gpu,
        }
    )


if __name__ == "__main__":
    raise SystemExit(main())
