"""What a user waits for: whole SDXL prompts through the HTTP API, with empty caches, warm ones, and on a small card."""

import argparse
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.seeded import write_checkpoints
from benchmarks.server import Outcome, Server, conclude, text_to_image

MOST_FOR_EMPTY_CACHES = 15.0  # seconds
MOST_FOR_A_NEW_SIZE = 1.0
NO_DRIVER_CACHE = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.latency", description=__doc__)
    parser.add_argument("--limit", default="8G", help="VKRT_MEMORY_LIMIT of the small card")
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

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        models = Path(folder, "models")
        (models / "checkpoints").mkdir(parents=True)

        def start(name: str, *flags: str, **settings: Any) -> Server:
            return stack.enter_context(Server(Path(folder, name), *flags, models=models, **settings))

        caches = {"VKRT_CACHE": str(Path(folder, "cache")), **NO_DRIVER_CACHE}
        cold = start("cold", environment=caches)
        small = start("small", environment={"VKRT_MEMORY_LIMIT": options.limit})
        stock = start("stock", "--cpu" if options.reference == "cpu" else "--disable-dynamic-vram", vulkan=None)
        write_checkpoints(models, model, tiny=options.tiny)
        for server in (cold, small, stock):
            server.get("/system_stats")  # none is still starting while another is timed

        with stock:
            measure("reference", stock)
        with cold:
            figures = measure("vulkan, empty caches", cold)
            cold.forget_models()
            extra = figures["first_prompt_s"] - run(cold, square, 6, steps=1).seconds
        print(f"empty caches add {extra:.1f} s to the first picture, after self-tests at start-up", flush=True)
        limited = run(small, square, 1, steps=2)
        print(options.limit, json.dumps(limited.calls), flush=True)

    return conclude(
        {
            f"empty caches add at most {MOST_FOR_EMPTY_CACHES} s": extra <= MOST_FOR_EMPTY_CACHES,
            f"a new size adds at most {MOST_FOR_A_NEW_SIZE} s": figures["new_size_extra_s"] <= MOST_FOR_A_NEW_SIZE,
            f"at {options.limit} everything ran on the GPU": limited.ran_on_gpu,
        }
    )


if __name__ == "__main__":
    raise SystemExit(main())
