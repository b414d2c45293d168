"""Times workloads on several sides, one after another on the same GPU, and checks each result."""

import argparse
import dataclasses
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks import results
from benchmarks.protocol import READY, Job, Record
from benchmarks.workloads import FORMATS, WORKLOADS, Workload

# In running order: the module with its arguments, and what it adds to the environment.
SIDES: dict[str, tuple[list[str], dict[str, str]]] = {
    "cuda": (["benchmarks.comfy_side", "cuda"], {}),
    "cpu": (["benchmarks.comfy_side", "cpu"], {}),
    "exact": (["benchmarks.comfy_side", "vk"], {"VKRT_INT8": "off"}),
    "portable-exact": (["benchmarks.comfy_side", "vk"], {"VKRT_TIER": "portable", "VKRT_INT8": "off"}),
    "portable": (["benchmarks.comfy_side", "vk"], {"VKRT_TIER": "portable"}),
    "sdcpp-portable": (["benchmarks.sdcpp_side"], {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}),
    "vulkan": (["benchmarks.comfy_side", "vk"], {}),
    "sdcpp": (["benchmarks.sdcpp_side"], {}),
    "vulkan-8G": (["benchmarks.comfy_side", "vk"], {"VKRT_MEMORY_LIMIT": "8G"}),
    "portable-8G": (["benchmarks.comfy_side", "vk"], {"VKRT_TIER": "portable", "VKRT_MEMORY_LIMIT": "8G"}),
}


def parse_options() -> argparse.Namespace:
    def sides(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(SIDES):
            raise argparse.ArgumentTypeError(f"no side {', '.join(unknown)}; choose from {', '.join(SIDES)}")
        return [side for side in SIDES if side in text.split(",")]

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="+",
        metavar="WORKLOAD",
        help="NAME[:WIDTHxHEIGHT][:BATCH][:FORMAT][:sage][:controlnet][:lora]...[@SIDES], such as sdxl:832x1216 or "
        f"flux:fp8:lora:lora@portable. Names: {', '.join(WORKLOADS)}. Formats: {', '.join(FORMATS)}",
    )
    parser.add_argument("--sides", type=sides, default="vulkan,cuda,sdcpp", help=f"any of {','.join(SIDES)}")
    parser.add_argument("--steps", type=int, help="timed steps or decodes, after the first")
    parser.add_argument("--profile", action="store_true", help="print one step's kernels, from GPU timestamps")
    parser.add_argument("--resize", action="store_true", help="also time a first step at a new size and prompt length")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure here, after each side")
    parser.add_argument("--flags", type=shlex.split, default="", help='for ComfyUI, as in --flags="--force-fp32"')
    parser.add_argument("--tiny", action="store_true", help="shrunk models and pictures, to try the benchmark out")
    parser.add_argument("--timeout", type=float, default=900, help="seconds after which a side is stopped")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(tempfile.gettempdir(), "comfyui-vulkan-benchmarks"),
        help="keeps references, and checkpoints for stable-diffusion.cpp (40 GB for all), between runs",
    )
    options = parser.parse_args()
    try:
        asked = [text.partition("@") for text in options.workloads]
        options.workloads = {_workload(text, options): sides(own) if own else options.sides for text, _, own in asked}
    except (KeyError, ValueError, argparse.ArgumentTypeError) as error:
        parser.error(f"cannot read the workload: {error}")
    options.folder = options.folder.resolve() / ("tiny" if options.tiny else "full")
    return options


def _workload(text: str, options: argparse.Namespace) -> Workload:
    name, *changes = text.split(":")
    workload = WORKLOADS[name].shrunk() if options.tiny else WORKLOADS[name]
    for change in changes:
        if change in FORMATS:
            workload = dataclasses.replace(workload, weights=change)
        elif change == "controlnet":
            workload = dataclasses.replace(workload, controlnet=True)
        elif change == "sage":
            workload = dataclasses.replace(workload, sage=True)
        elif change == "lora":
            workload = dataclasses.replace(workload, loras=workload.loras + 1)
        elif "x" in change:
            width, height = map(int, change.split("x"))
            workload = dataclasses.replace(workload, width=width, height=height)
        else:
            workload = dataclasses.replace(workload, batch=int(change))
    if workload.task != "sample" and (workload.weights or workload.controlnet or workload.loras):
        raise ValueError(f"{text}: only diffusion models take a format, a ControlNet or a LoRA")
    if workload.controlnet and name not in ("sd15", "sdxl", "flux"):
        raise ValueError(f"{text}: there is a ControlNet for sd15, sdxl and flux only")
    return dataclasses.replace(workload, steps=options.steps or workload.steps)


def start(stack: ExitStack, arguments: list[str], environment: dict[str, str]) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", *arguments]
    process = subprocess.Popen(
        command, cwd=Path(__file__).parents[1], env=os.environ | environment, stdin=subprocess.PIPE, text=True
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def run_side(process: subprocess.Popen[str], job: Job, timeout: float) -> dict[str, Record]:
    path = Path(job.records)
    path.write_text("")
    with suppress(subprocess.TimeoutExpired):
        process.communicate(json.dumps(dataclasses.asdict(job)) + "\n", timeout)
    ending = "ran out of time" if process.poll() is None else f"ended with status {process.returncode}"
    process.kill()
    process.wait()
    records = {workload.label: Record(workload.label, error=f"the process {ending}") for workload in job.workloads}
    for line in path.read_text().splitlines():
        record = Record(**json.loads(line))
        records[record.workload] = record
    for workload in job.workloads:
        results.check(records[workload.label], job.side, workload, Path(job.folder))
    return records


def main() -> int:
    options = parse_options()
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    jobs = {side: [each for each, sides in options.workloads.items() if side in sides] for side in SIDES}
    for side in results.PEERS.values():  # sorted, so that the peer loads each checkpoint once
        jobs[side] = sorted((each for each in jobs[side] if each.has_peer), key=lambda each: each.architecture)
    needed = {each.peer_file(side) for side in results.PEERS.values() for each in jobs[side]}
    missing = [name for name in sorted(needed) if not (folder / name).exists()]

    found: dict[str, dict[str, Record]] = {}
    with ExitStack() as stack:
        writing = ["benchmarks.peer_files", str(folder), *missing]
        writer = start(stack, writing, {"OMP_NUM_THREADS": "2"}) if missing else None
        signals = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = {
            side: start(stack, [*SIDES[side][0], *options.flags], SIDES[side][1] | {READY: str(signals / side)})
            for side in jobs
            if jobs[side]
        }
        deadline = time.monotonic() + options.timeout
        for side, process in processes.items():  # self-tests would disturb another side's timing
            while process.poll() is None and not (signals / side).exists() and time.monotonic() < deadline:
                time.sleep(0.05)
        for side, process in processes.items():
            began = time.monotonic()
            if writer and side.startswith("sdcpp"):
                writer.wait()
            job = Job(side, str(folder), str(folder / f"{side}.jsonl"), options.profile, options.resize, jobs[side])
            found[side] = run_side(process, job, options.timeout)
            medians = results.table(jobs[side], {side: found[side]})
            print(f"{side} took {time.monotonic() - began:.0f} s\n{medians}\n", file=sys.stderr, flush=True)
            if options.json:
                options.json.write_text(json.dumps(found, default=dataclasses.asdict, indent=1))
    print(results.table(list(options.workloads), found))
    return int(any(record.error for records in found.values() for record in records.values()))


raise SystemExit(main())
