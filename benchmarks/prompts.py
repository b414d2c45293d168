"""Whole prompts through the server, beside stock ComfyUI: samplers, model patches, step caches, video and training.

A prompt is timed from its text to its saved picture, on a model that is already loaded, and its latent is compared.
"""

import argparse
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.results import COARSE_TOLERANCE, difference
from testbed.seeded import write_checkpoints
from testbed.server import Outcome, Server, Servers, Workflow, conclude, node, text_to_image

Node = Callable[..., dict[str, Any]]
"""Like `node`, with ComfyUI's defaults for the inputs that are left out."""

TWO_DEVICES = {"PYTORCH_VULKAN_DEVICE": ","}  # the best GPU, twice


@dataclass(frozen=True)
class Settings:
    model: str = "sdxl"
    size: int = 1024
    steps: int = 20
    seed: int = 1
    sampler: str = "euler"
    patch: str = ""  # the class of a node that takes and returns a model
    tiny: bool = False

    def shrunk(self) -> "Settings":
        model = "sd15" if self.model == "sdxl" else self.model
        return replace(self, model=model, size=48, steps=min(self.steps, 6), tiny=True)


def picture(settings: Settings, usual: Node) -> Workflow:
    sampling: dict[str, Any] = {"seed": settings.seed, "steps": settings.steps, "sampler_name": settings.sampler}
    made = text_to_image(f"{settings.model}.safetensors", settings.size, settings.size, **sampling)
    made["positive"]["inputs"]["text"] += f", number {settings.seed}"
    del made["probe"], made["pixels"]
    if settings.patch:
        made["patch"] = usual(settings.patch, model=["loader", 0])
        made["sampler"]["inputs"]["model"] = ["patch", 0]
    return made


def hires_fix(settings: Settings, usual: Node) -> Workflow:
    """A second pass, of half the steps, at one and a half times the size."""
    made = picture(settings, usual)
    made["first"] = made["sampler"]
    made["larger"] = usual("LatentUpscaleBy", samples=["first", 0], scale_by=1.5)
    second = {"latent_image": ["larger", 0], "denoise": 0.5, "steps": settings.steps // 2}
    made["sampler"] = node("KSampler", **made["first"]["inputs"] | second)
    return made


def video(settings: Settings, usual: Node) -> Workflow:
    """It has no text encoder, and saves one frame, as encoding a seeded model's noise would outlast the rest."""
    width, height, length, tokens = (32, 32, 5, 8) if settings.tiny else (832, 480, 33, 512)
    made = picture(settings, usual)
    made["positive"] = node("SeededText", tokens=tokens, width=4096, serial=settings.seed)
    made["negative"] = node("ConditioningZeroOut", conditioning=["positive", 0])
    made["start"] = usual("EmptyHunyuanLatentVideo", width=width, height=height, length=length)
    made["frame"] = usual("ImageFromBatch", image=["decode", 0])
    made["save"]["inputs"]["images"] = ["frame", 0]
    return made


def training(settings: Settings, usual: Node) -> Workflow:
    """Train LoRA on one picture."""
    links = {"model": ["loader", 0], "latents": ["start", 0], "positive": ["positive", 0]}
    made = picture(settings, usual)
    return {name: made[name] for name in ("loader", "positive", "start")} | {
        "train": usual("TrainLoraNode", **links, steps=settings.steps, seed=settings.seed),
        "losses": node("PreviewAny", source=["train", 1]),
    }


@dataclass(frozen=True)
class Case:
    settings: Settings = Settings()
    workflow: Callable[[Settings, Node], Workflow] = picture
    most: float | None = None  # our time over CUDA's
    repeatable: bool = True  # or else CUDA draws other noise, or rounding decides which steps are skipped


# One of each kind: ancestral, two calls a step, multistep, Brownian noise, CFG++, solvers with tables, and adaptive.
RANDOM_SAMPLERS = ("euler_ancestral", "dpmpp_2m_sde", "dpmpp_sde_gpu", "lcm", "er_sde", "sa_solver", "dpm_adaptive")
SAMPLERS = ("euler", "heun", "dpmpp_2m", "euler_cfg_pp", "lms", "deis", "res_multistep", "ddim")
PATCHES = ("SelfAttentionGuidance", "PatchModelAddDownscale", "FreSca", "RescaleCFG", "APG")
RANDOM_PATCHES = ("HyperTile", "TomePatchModel", "EasyCache", "LazyCache")

CASES = {
    "FreeU": Case(Settings(patch="FreeU_V2"), most=1.25),
    "PAG": Case(Settings(patch="PerturbedAttentionGuidance"), most=1.25),
    "uni_pc": Case(Settings(sampler="uni_pc"), most=1.25),
    "four steps": Case(Settings(steps=4), most=1.1),
    "a pack's patch": Case(Settings(patch="PackPatch"), most=1.5),
    **{name: Case(Settings(sampler=name), repeatable=name in SAMPLERS) for name in SAMPLERS + RANDOM_SAMPLERS},
    **{name: Case(Settings(patch=name), repeatable=name in PATCHES) for name in PATCHES + RANDOM_PATCHES},
    "hires fix": Case(workflow=hires_fix),
    "CFG split": Case(Settings(patch="MultiGPU_WorkUnits")),
    "Wan video": Case(Settings("wan", steps=6), video),
    "SD 1.5 training step": Case(Settings("sd15", size=512, steps=6), training, most=2, repeatable=False),
    "SDXL training step": Case(Settings(steps=6), training, most=2, repeatable=False),
}


def usual_node(server: Server, kind: str, **given: Any) -> dict[str, Any]:
    defaults = {}
    for name, (form, *details) in server.get(f"/object_info/{kind}")[kind]["input"]["required"].items():
        described = details[0] if details else {}
        choices = form if isinstance(form, list) else described.get("options", [None])
        defaults[name] = described.get("default", choices[0])
    return node(kind, **defaults | given)


def measure(server: Server, case: Case, rounds: int) -> tuple[float, Outcome]:
    """The shortest time, and the last prompt. Training's is that of one step, without the set-up."""

    def run(**changes: Any) -> Outcome:
        return server.run(case.workflow(replace(case.settings, **changes), functools.partial(usual_node, server)))

    steps = case.settings.steps
    run(steps=3)  # loads the model and compiles the kernels
    outcomes = [run(seed=2 + number) for number in range(rounds if case.most else 1)]
    seconds = min(outcome.seconds for outcome in outcomes)
    if case.workflow is training:
        seconds = (seconds - run(steps=1).seconds) / (steps - 1)
    return seconds, outcomes[-1]


def compare(name: str, case: Case, ours: Server, stock: Server, rounds: int) -> dict[str, bool]:
    """Prints the case's line, and returns its checks."""
    (theirs, expected), (seconds, outcome) = measure(stock, case, rounds), measure(ours, case, rounds)
    calls, ratio = outcome.calls, seconds / theirs
    checks = {f"{name} runs wholly on the GPU": outcome.ran_on_gpu}
    notes = [*calls.get("not_replayed", {}).values(), *calls["cpu"]]
    if case.repeatable:
        error = difference(outcome.tensor("latent"), expected.tensor("latent"))
        checks[f"{name} differs by {error:.2%}"] = error <= COARSE_TOLERANCE
    elif case.workflow is not training:
        checks[f"{name} gives finite numbers"] = bool(np.isfinite(outcome.tensor("latent")).all())
    if case.most and not case.settings.tiny:
        checks[f"{name} takes {ratio:.2f} of the reference's time, and may take {case.most}"] = ratio <= case.most
    replayed = calls["replayed"] / max(sum(calls["gpu"].values()), 1)
    print(f"{name:24} {seconds:7.3f} {theirs:7.3f} {ratio:6.2f} {replayed:9.0%}  {'; '.join(notes)}", flush=True)
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prompts", description=__doc__)
    parser.add_argument("only", nargs="?", default="", metavar="REGEX", help=f"to choose among {', '.join(CASES)}")
    parser.add_argument("--reference", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rounds", type=int, default=2, help="timed prompts for each case that has a limit")
    parser.add_argument("--tiny", action="store_true", help="shrunk models and pictures, to try this out")
    options = parser.parse_args()
    cases = {
        name: replace(case, settings=case.settings.shrunk()) if options.tiny else case
        for name, case in CASES.items()
        if re.search(options.only, name)
    }
    if not cases:
        parser.error(f"no case matches {options.only}")

    checks: dict[str, bool] = {}
    with Servers() as group:
        stock, usual = group.start_stock(options.reference), group.start()
        servers = {name: group.start(environment=TWO_DEVICES) if name == "CFG split" else usual for name in cases}
        write_checkpoints(group.models, *{case.settings.model for case in cases.values()}, tiny=options.tiny)
        for server in (stock, *servers.values()):
            server.get("/system_stats")  # none is still starting while another is timed
        print(f"{'seconds':24} {'ours':>7} {options.reference:>7} {'ratio':>6} {'replayed':>9}")
        for name, case in cases.items():
            try:
                checks |= compare(name, case, servers[name], stock, options.rounds)
            except RuntimeError as error:
                checks[f"{name}: {error}"] = False
    return conclude(checks)


if __name__ == "__main__":
    raise SystemExit(main())
