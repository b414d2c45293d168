"""Time and memory of modelutils on seeded SDXL checkpoints, beside sd-mecha and a plain copy.

    python -m benchmarks.modelutils_tools FOLDER [speed] [peaks] [memory] [svd] [--devices vk cpu] [--share N]

Needs the `benchmark` extra of packages/modelutils, Linux, and 28 GB in FOLDER, or an Nth of that. Times exclude imports
and include waiting for the disk. Each measurement of memory is a process of its own.
"""

import argparse
import math
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from unifiedefficientloader import IncrementalSafetensorsWriter

import modelutils as mu
from modelutils.allocator import reuse_freed_memory
from modelutils.maths.lowrank import Truncation, factorise
from modelutils.maths.modes import MODES
from testbed.seeded import weights

Shapes = Mapping[str, tuple[int, ...]]
Work = Callable[[Path], object]  # given the file to write
DIFFUSION = "model.diffusion_model."


def sdxl_shapes(share: int) -> Shapes:
    """One in `share` of the tensors, taken evenly from all sizes."""
    import sd_mecha  # slow, and every measurement of memory imports this file anew

    keys = sd_mecha.extensions.model_configs.resolve("sdxl-sgm").keys()
    shapes = {key: tuple(spec.shape) for key, spec in keys.items() if spec.shape is not None and not spec.optional}
    chosen = set(sorted(shapes, key=lambda key: -math.prod(shapes[key]))[share // 2 :: share])
    return {key: shape for key, shape in shapes.items() if key in chosen}


def seeded_file(path: Path, shapes: Shapes, seed: int, dtype: torch.dtype = torch.float16) -> Path:
    if not path.exists():
        like = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
        with IncrementalSafetensorsWriter(str(path)) as writer:  # takes tensors that share memory
            writer.write_dict(weights(like, dtype, seed))
        _sync(path)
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


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def plain_copy(a: Path, b: Path, output: Path) -> None:
    """Reads both inputs and writes one, through one buffer."""
    buffer = memoryview(bytearray(1 << 22))
    with a.open("rb", 0) as first, b.open("rb", 0) as second, output.open("wb", 0) as out:
        while second.readinto(buffer):
            out.write(buffer[: first.readinto(buffer)])


# The change that sd-mecha adds to A for the same arithmetic, given its methods and the models. `k` is the share kept.
CHANGES: dict[str, Callable[..., Any]] = {
    "add-difference": lambda m, a, b, c: m.subtract(b, c),
    "train-difference": lambda m, a, b, c: m.subtract(b, c),
    "dare-ties": lambda m, a, b: m.ties_sum_with_dropout(  # in 1.1.8, `apply_stock=True` turns that step off
        m.subtract(b, a), probability=0.5, k=0.5, seed=0, apply_stock=True
    ),
    "ties": lambda m, a, b, c: m.ties_sum(m.subtract(b, a), m.subtract(c, a), k=0.5),
}
SHARED_MODES = ("weighted-sum", "slerp", "dare", *CHANGES)


def mecha(tool: mu.Merge, output: Path) -> None:
    """With its default settings, but for the progress bar."""
    import sd_mecha
    from sd_mecha.extensions.builtin.merge_methods import linear
    from tqdm import tqdm

    models = [sd_mecha.model(path, "sdxl-sgm") for path in (tool.a, tool.b, tool.c) if path]
    if tool.mode in CHANGES:
        alpha = sd_mecha.train_difference_mask(*models, alpha=0.5) if tool.mode == "train-difference" else 0.5
        recipe = linear.add_difference(models[0], CHANGES[tool.mode](sd_mecha, *models), alpha=alpha)
    elif tool.mode == "dare":
        recipe = sd_mecha.dropout(*models, probability=0.5, alpha=0.5, seed=0)
    else:
        recipe = getattr(sd_mecha, tool.mode.replace("-", "_"))(*models, alpha=0.5)
    sd_mecha.merge(recipe, output=output, tqdm=partial(tqdm, disable=True))


def jobs(folder: Path, shapes: Shapes, only: str, dtype: torch.dtype = torch.float16) -> Iterator[tuple[str, mu.Tool]]:
    """Every tool and mode, those with a peer first. Each input is made when it is first needed."""
    folder = folder / f"{len(shapes)}-tensors"
    folder.mkdir(exist_ok=True)
    a, b, c, one, two, words = (folder / f"{name}.safetensors" for name in ("a", "b", "c", "one", "two", "words"))
    makers = {path: partial(seeded_file, path, shapes, seed, dtype) for seed, path in enumerate((a, b, c))}
    makers |= {path: partial(seeded_lora, path, shapes, rank) for path, rank in ((one, 32), (two, 64))}
    makers[words] = partial(seeded_file, words, {"clip_l": (75, 768), "clip_g": (75, 1280)}, 0)

    def merge(mode: str) -> mu.Tool:
        return mu.Merge(
            a, b, c if mode == "ties" or (mode in MODES and 2 not in MODES[mode].models) else None, mode=mode
        )

    methods = ("concatenate", "weighted-sum", "cwb", "dare", "ties", "dare-ties", "enhanced-dare-ties", "delta-cwb")
    tools = {
        "merge dare-ties": merge("dare-ties"),
        "lora extract": mu.LoraExtract(b, a, rank=64),
        **{f"merge {mode}": merge(mode) for mode in (*SHARED_MODES, *MODES, "cwb")},
        "lora apply": mu.LoraApply(a, [one, two]),
        "compare": mu.Compare(a, b),
        **{f"convert {name}": mu.Convert(a, dtype=name) for name in ("int8-convrot", "Q4_K", "Q8_0", "fp8", "bf16")},
        "lora resize": mu.LoraResize(two, rank=16),
        "lora extract dora": mu.LoraExtract(b, a, rank=64, dora=True),
        "graft": mu.Graft(a, b),
        **{f"lora merge {name}": mu.LoraMerge([one, two], method=name) for name in (*methods, "lodestone")},
        **{f"convert {name}": mu.Convert(a, dtype=name) for name in ("int8", "Q5_K", "Q6_K")},
        "lora normalize": mu.LoraNormalize(two),
        "embedding merge": mu.EmbeddingMerge([words, words]),
        "embedding coalesce": mu.EmbeddingCoalesce(words),
        "inspect": mu.Inspect(a),
        "rename": mu.Rename(a, old=["^model"], new=["other"], regex=True),
        "prune": mu.Prune(a, discard=["bias"]),
        "lora extract learn 5": mu.LoraExtract(b, a, rank=64, learn=5),
    }
    for name, tool in tools.items():
        if re.search(only, name):
            values = [item for value in vars(tool).values() for item in (value if type(value) is tuple else [value])]
            for path in values:
                if isinstance(path, Path) and not path.exists():
                    makers[path]()
            yield name, tool


def _output(folder: Path, tool: mu.Tool) -> Path:
    return folder / f"out{'.md' if tool.analysis else tool.suffixes[0]}"


def _seconds(work: Work, output: Path) -> float:
    start = time.perf_counter()
    try:
        work(output)
        _sync(output)  # modelutils waits for the disk, so the others must too
        return time.perf_counter() - start
    finally:
        output.unlink(missing_ok=True)


def speed(folder: Path, arguments: argparse.Namespace) -> None:
    """A first round on a GPU includes compiling whatever kernels are not cached yet.

    The allocator is set as the command sets it, for sd-mecha too.
    """
    reuse_freed_memory()
    end = time.monotonic() + arguments.seconds
    for name, tool in jobs(folder, sdxl_shapes(arguments.share), arguments.only):
        sides: dict[str, Work] = {device: partial(tool.run, device=device) for device in arguments.devices}
        if isinstance(tool, mu.Merge) and tool.mode in SHARED_MODES:
            sides["sd-mecha"] = partial(mecha, tool)
        if isinstance(tool, mu.Merge) and tool.mode == "weighted-sum":
            sides["plain copy"] = partial(plain_copy, tool.a, tool.b)
        size = sum(path.stat().st_size for path in tool.inputs) / 1e6
        for side, work in sides.items():
            if time.monotonic() > end:
                return
            if re.search(arguments.sides, f"{name} on {side}"):
                times = [_seconds(work, _output(folder, tool)) for _ in range(arguments.rounds)]
                listed = ", ".join(f"{seconds:.2f}" for seconds in times)
                print(f"{name:32} {side:10} {size / min(times):6.0f} MB/s of {size:.0f} MB, in {listed} s", flush=True)


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _peak_here(tool: mu.Tool, output: Path) -> int:
    reuse_freed_memory()
    imports = _status("VmRSS")
    _seconds(tool.run, output)
    return _status("VmHWM") - imports


def _peak(tool: mu.Tool, folder: Path) -> int:
    """Bytes beyond the imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak_here, tool, _output(folder, tool)).result()


def peaks(folder: Path, arguments: argparse.Namespace) -> None:
    for name, tool in jobs(folder, sdxl_shapes(arguments.share), arguments.only):
        print(f"{name:32} {_peak(tool, folder) / 1e6:5.0f} MB", flush=True)


def memory(folder: Path, arguments: argparse.Namespace) -> None:
    """The worst case for the bound: fp32 files in which every tensor is the largest."""
    shape = (5120, 2560)
    for count in (4, 40):
        shapes = {f"{DIFFUSION}transformer_blocks.{n}.attn.proj.weight": shape for n in range(count)}
        for name, tool in jobs(folder, shapes, arguments.only, torch.float32):
            multiple = _peak(tool, folder) / (4 * math.prod(shape))
            print(f"{name:32} {multiple:.1f} x the largest tensor, with {count} layers", flush=True)


def svd(folder: Path, arguments: argparse.Namespace) -> None:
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
    parts = {part.__name__: part for part in (speed, peaks, memory, svd)}
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--only", default="", help="a regular expression for the jobs to run")
    parser.add_argument("--devices", nargs="+", default=["cpu"])
    parser.add_argument("--sides", default="", help="a regular expression for what to time, as in 'merge ties on vk'")
    parser.add_argument("--share", type=int, default=1, metavar="N", help="use one in N of SDXL's tensors")
    parser.add_argument("--rounds", type=int, default=2, help="of each timing")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no timing after this long")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        print(f"{part}, on {torch.get_num_threads()} threads, at load {os.getloadavg()[0]:.1f}", flush=True)
        parts[part](arguments.folder, arguments)


if __name__ == "__main__":
    main()
