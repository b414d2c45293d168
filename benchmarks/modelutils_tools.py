"""Time and memory of modelutils on seeded SDXL checkpoints, beside sd-mecha and a plain copy.

    python -m benchmarks.modelutils_tools FOLDER [speed] [tools] [memory] [svd]

Needs the `benchmark` extra of packages/modelutils, Linux, and 21 GB in FOLDER. Every run is a process of its own, and
is timed after its imports.
"""

import argparse
import importlib
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from unifiedefficientloader import IncrementalSafetensorsWriter

import modelutils as mu
from modelutils.maths.lowrank import Truncation, factorise
from testbed.seeded import weights

Shapes = Mapping[str, tuple[int, ...]]
Work = Callable[[Path], object]  # given the file to write
DIFFUSION = "model.diffusion_model."


def sdxl_shapes() -> Shapes:
    import sd_mecha  # slow, and every run imports this file anew

    keys = sd_mecha.extensions.model_configs.resolve("sdxl-sgm").keys()
    return {key: tuple(spec.shape) for key, spec in keys.items() if spec.shape is not None and not spec.optional}


def seeded_file(path: Path, shapes: Shapes, seed: int, dtype: torch.dtype = torch.float16) -> Path:
    if not path.exists():
        like = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
        with IncrementalSafetensorsWriter(str(path)) as writer:  # takes tensors that share memory
            writer.write_dict(weights(like, dtype, seed))
        os.sync()
    return path


def seeded_lora(path: Path, shapes: Shapes, rank: int) -> Path:
    """For every linear layer of the UNet's transformer blocks, as most SDXL LoRAs are."""
    tensors = {}
    for key, shape in shapes.items():
        if key.startswith(DIFFUSION) and "transformer_blocks" in key and len(shape) == 2:
            root = "lora_unet_" + key.removeprefix(DIFFUSION).removesuffix(".weight").replace(".", "_")
            tensors[f"{root}.lora_down.weight"] = (torch.randn(rank, shape[1]) / 32).half()
            tensors[f"{root}.lora_up.weight"] = (torch.randn(shape[0], rank) / 32).half()
            tensors[f"{root}.alpha"] = torch.tensor(rank / 2).half()
    save_file(tensors, path)
    return path


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak: int  # bytes beyond the imports

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s, {self.cpu_seconds:6.1f} s of CPU, {self.peak / 1e6:5.0f} MB"


def _measured(work: Work, output: Path) -> Cost:
    if getattr(work, "func", None) is mecha:
        importlib.import_module("sd_mecha")
    imports, start, cpu = _status("VmRSS"), time.perf_counter(), time.process_time()
    work(output)
    with output.open("rb") as file:  # modelutils waits for the disk, so the others must too
        os.fsync(file.fileno())
    return Cost(time.perf_counter() - start, time.process_time() - cpu, _status("VmHWM") - imports)


def measure(work: Work, folder: Path, name: str = "out.safetensors") -> Cost:
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_measured, work, folder / name).result()
    finally:
        (folder / name).unlink(missing_ok=True)


def plain_copy(a: Path, b: Path, output: Path) -> None:
    """Reads both inputs and writes one, through one buffer."""
    buffer = memoryview(bytearray(1 << 22))
    with a.open("rb", 0) as first, b.open("rb", 0) as second, output.open("wb", 0) as out:
        while second.readinto(buffer):
            out.write(buffer[: first.readinto(buffer)])


def mecha(a: Path, b: Path, output: Path) -> None:
    import sd_mecha

    sd_mecha.merge(sd_mecha.weighted_sum(sd_mecha.model(a), sd_mecha.model(b), alpha=0.3), output=output)


def checkpoints(folder: Path) -> list[Path]:
    return [seeded_file(folder / f"sdxl{seed}.safetensors", sdxl_shapes(), seed) for seed in (0, 1)]


def speed(folder: Path, only: str, rounds: int) -> None:
    a, b = checkpoints(folder)
    sides: dict[str, Work] = {
        "plain copy": partial(plain_copy, a, b),
        "modelutils": mu.Merge(a, b, alpha=0.3).run,
        "sd-mecha": partial(mecha, a, b),
    }
    for _ in range(rounds):
        for side, work in sides.items():
            if re.search(only, side):
                print(f"{side:20} {measure(work, folder)}", flush=True)


def jobs(a: Path, b: Path, one: Path, two: Path) -> dict[str, mu.Tool]:
    return {
        "merge": mu.Merge(a, b),
        "merge slerp": mu.Merge(a, b, mode="slerp"),
        "merge dare-ties": mu.Merge(a, b, mode="dare-ties"),
        "merge ties, three": mu.Merge(a, b, b, mode="ties"),
        "merge cwb": mu.Merge(a, b, mode="cwb"),
        "lora apply": mu.LoraApply(a, [one, two]),
        "lora extract": mu.LoraExtract(b, a, rank=64),
        "lora extract dora": mu.LoraExtract(b, a, rank=64, dora=True),
        "lora merge": mu.LoraMerge([one, two]),
        "lora merge cwb": mu.LoraMerge([one, two], method="cwb"),
        "lora merge ties": mu.LoraMerge([one, two], method="ties", rank=64),
        "lora resize": mu.LoraResize(two, rank=16),
        "convert fp8": mu.Convert(a, dtype="fp8"),
        "convert int8": mu.Convert(a, dtype="int8"),
        "compare": mu.Compare(a, b),
    }


def _run_jobs(folder: Path, models: list[Path], shapes: Shapes, only: str) -> Iterator[tuple[str, Cost]]:
    loras = [seeded_lora(folder / f"lora{rank}.safetensors", shapes, rank) for rank in (32, 64)]
    for name, tool in jobs(*models, *loras).items():
        if re.search(only, name):
            yield name, measure(tool.run, folder, "out.md" if tool.analysis else "out.safetensors")


def tools(folder: Path, only: str) -> None:
    shapes = sdxl_shapes()
    largest = 4 * max(torch.Size(shape).numel() for shape in shapes.values())
    for name, cost in _run_jobs(folder, checkpoints(folder), shapes, only):
        print(f"{name:20} {cost}, {cost.peak / largest:.1f} x the largest tensor in fp32", flush=True)


def memory(folder: Path, only: str) -> None:
    """The worst case for the bound: fp32 files in which every tensor is the largest."""
    shape, results = (5120, 2560), []
    for count in (4, 40):
        shapes = {f"{DIFFUSION}transformer_blocks.{n}.proj.weight": shape for n in range(count)}
        models = [seeded_file(folder / f"flat{seed}.safetensors", shapes, seed, torch.float32) for seed in (0, 1)]
        results.append(dict(_run_jobs(folder, models, shapes, only)))
        for path in models:
            path.unlink()
    for name in results[0]:
        few, many = (result[name].peak / (4 * shape[0] * shape[1]) for result in results)
        print(f"{name:20} {few:.1f} x the largest tensor with 4 layers, {many:.1f} x with 40")


def svd() -> None:
    """Rank 64 of SDXL's layer shapes, with singular values that fall as k^-decay."""
    for rows, columns in [(640, 640), (1280, 1280), (1280, 2048), (10240, 1280), (1280, 11520)]:
        size = min(rows, columns)
        left, right = (torch.linalg.qr(torch.randn(side, size)).Q for side in (rows, columns))
        for decay in (0.25, 0.5, 1.0, 2.0):
            matrix = left * torch.arange(1.0, size + 1) ** -decay @ right.T
            start = time.process_time()
            values = torch.linalg.svd(matrix, full_matrices=False).S
            middle = time.process_time()
            factors = factorise(matrix, Truncation(64))[0]
            share = (time.process_time() - middle) / (middle - start)
            excess = (matrix - factors[:]).double().norm() / values[64:].double().norm() - 1
            print(f"{rows:5} x {columns:5}, decay {decay:4}: error {excess:+.2%} in {share:.1%} of a full SVD's CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["speed", "tools", "memory", "svd"])
    parser.add_argument("--only", default="", help="a regular expression for the sides and jobs to run")
    parser.add_argument("--rounds", type=int, default=3, help="of `speed`")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    parts: dict[str, Callable[[], None]] = {
        "speed": partial(speed, arguments.folder, arguments.only, arguments.rounds),
        "tools": partial(tools, arguments.folder, arguments.only),
        "memory": partial(memory, arguments.folder, arguments.only),
        "svd": svd,
    }
    for part in arguments.parts:
        print(f"{part}, on {torch.get_num_threads()} threads, at load {os.getloadavg()[0]:.1f}", flush=True)
        parts[part]()


if __name__ == "__main__":
    main()
