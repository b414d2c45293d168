"""Flux in fp8 through the server: the time to load it, RAM with three LoRAs, and cards far smaller than the model."""

import argparse
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from testbed.seeded import write_checkpoints, write_lora
from testbed.server import Outcome, Server, Servers, Workflow, conclude, node, psnr, text_to_image

CHECKPOINT = "flux-fp8.safetensors"
LORAS = [f"{number}.safetensors" for number in range(3)]
MOST_RAM = 1.3  # times the files' size
MOST_LOADING = 1.5  # times CUDA's
GIBIBYTE = 1 << 30


def workflow(size: int, serial: int, loras: list[str]) -> Workflow:
    text = ["text", 0]
    made = text_to_image(CHECKPOINT, steps=2, cfg=1.0, scheduler="simple", positive=text, negative=text)
    del made["positive"], made["negative"]
    made["text"] = node("SeededText", tokens=size // 4, width=4096, serial=serial)
    made["start"] = node("EmptySD3LatentImage", width=size, height=size, batch_size=1)
    sampler = made["sampler"]["inputs"]
    for name in loras:
        made[name] = node("LoraLoaderModelOnly", model=sampler["model"], lora_name=name, strength_model=0.5)
        sampler["model"] = [name, 0]
    return made


@contextmanager
def peak_ram(server: Server) -> Iterator[dict[str, float]]:
    """In GiB. `private` leaves out pages of files, which the kernel can drop at any time."""
    process, done = psutil.Process(server.process.pid), threading.Event()
    peaks = {"resident": 0.0, "private": 0.0}

    def watch() -> None:
        while not done.wait(0.02):
            now = process.memory_info()
            for name, nbytes in {"resident": now.rss, "private": now.rss - now.shared}.items():
                peaks[name] = max(peaks[name], round(nbytes / GIBIBYTE, 2))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peaks
    finally:
        done.set()


def measure(server: Server, size: int, time_loading: bool) -> tuple[dict[str, Any], Outcome]:
    def seconds(serial: int) -> float:
        return server.run(workflow(size, serial, [])).seconds

    figures: dict[str, Any] = {}
    with peak_ram(server) as figures["ram"]:
        outcome = server.run(workflow(size, 0, LORAS))
    if time_loading:
        seconds(1)  # compiles what differs without LoRAs
        loaded = seconds(2)
        server.forget_models()
        figures["loading_s"] = round(seconds(3) - loaded, 2)
    return figures, outcome


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--limits", nargs="*", default=["8G", "4G"], help="values of VKRT_MEMORY_LIMIT")
    parser.add_argument("--reference", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a shrunk model and picture, to try this out")
    options = parser.parse_args()
    size = 64 if options.tiny else 1024

    with Servers() as group:
        models, servers = group.models, {"reference": group.start_stock(options.reference)}
        for limit in ["", *options.limits]:
            servers[limit or "vulkan"] = group.start(environment={"VKRT_MEMORY_LIMIT": limit})
        write_checkpoints(models, "flux-fp8", tiny=options.tiny)
        for seed, name in enumerate(LORAS):
            write_lora(models / "checkpoints" / CHECKPOINT, models / "loras" / name, rank=32, seed=seed)
        files = sum(path.stat().st_size for path in models.rglob("*.safetensors")) / GIBIBYTE
        print(f"The files take {files:.2f} GiB.", flush=True)
        for server in servers.values():
            server.get("/system_stats")  # none is still starting while another is timed

        figures, pictures, checks = {}, {}, {}
        for name, server in servers.items():
            with server:
                figures[name], outcome = measure(server, size, time_loading=name not in options.limits)
                pictures[name] = outcome.tensor("pixels")
            if name != "reference":
                figures[name] |= {"psnr": round(psnr(pictures[name], pictures["reference"]), 1), **outcome.calls}
                checks[f"{name}: everything ran on the GPU"] = outcome.ran_on_gpu
            print(name, json.dumps(figures[name]), flush=True)

    if not options.tiny:  # where Python's own size and time would decide
        ram = figures["vulkan"]["ram"]["resident"] / files
        loading = figures["vulkan"]["loading_s"] / figures["reference"]["loading_s"]
        checks[f"peak RAM is {ram:.2f}x the files' size"] = ram <= MOST_RAM
        checks[f"loading takes {loading:.2f}x the reference's time"] = 0 < loading <= MOST_LOADING
    return conclude(checks)


if __name__ == "__main__":
    raise SystemExit(main())
