"""What is timed."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Self

FORMATS = ("fp8", "int8", "convrot", "Q4_K")


@dataclass(frozen=True)
class Workload:
    """Euler steps of a diffusion model, or whole runs of its VAE, its text encoders or an upscaler."""

    name: str
    architecture: str
    width: int
    height: int
    frames: int = 1
    batch: int = 1
    tokens: int = 77
    cfg: float = 1.0
    steps: int = 5  # timed, after the first
    task: str = "sample"  # a function of tasks.py
    controlnet: bool = False
    loras: int = 0
    weights: str = ""  # a low-bit format, or else 16 bits
    sage: bool = False  # int8 attention
    tiny: bool = False

    @property
    def label(self) -> str:
        frames = f"x{self.frames}" if self.frames > 1 else ""
        size = f"{self.tokens} tokens" if self.task == "encode" else f"{self.width}x{self.height}{frames}"
        return " ".join([*["tiny"] * self.tiny, self.name, size, *self._variations])

    @property
    def _variations(self) -> list[str]:
        loras = f"{self.loras} LoRA{'s' * (self.loras > 1)}"
        named = {f"batch {self.batch}": self.batch > 1, self.weights: self.weights, "int8 attention": self.sage}
        return [name for name, is_on in (named | {"ControlNet": self.controlnet, loras: self.loras}).items() if is_on]

    @property
    def has_peer(self) -> bool:
        """Whether stable-diffusion.cpp is timed too. It is given full-size models without ControlNets or LoRAs."""
        known = self.architecture in ("sd15", "sdxl", "flux") and self.task in ("sample", "decode")
        return known and self.batch == 1 and not (self.tiny or self.controlnet or self.loras)

    def peer_file(self, side: str) -> str:
        """The peer gets its own fastest format, whichever ours is: fp16, but for Flux without matrix cores."""
        is_quantised = (self.architecture, side) == ("flux", "sdcpp-portable")
        return f"{self.architecture}.{'gguf' if is_quantised else 'safetensors'}"

    def output(self, folder: Path, side: str) -> Path:
        """Where a side's result is kept. A reference's also serves later runs."""
        return folder / f"{side} {self.label} {self.steps} steps.npy"

    def resized(self) -> Self:
        """At another resolution and with a longer prompt."""
        return dataclasses.replace(self, width=self.width - 32, height=self.height + 32, tokens=self.tokens + 77)

    def shrunk(self) -> Self:
        return dataclasses.replace(self, width=64, height=64, frames=min(self.frames, 5), tokens=16, steps=1, tiny=True)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("sd15", "sd15", 512, 512, cfg=7.0, steps=10),
        Workload("sdxl", "sdxl", 1024, 1024, cfg=7.0),
        Workload("flux", "flux", 1024, 1024, tokens=256),
        Workload("vae512", "sd15", 512, 512, task="decode"),
        Workload("vae1024", "sd15", 1024, 1024, steps=3, task="decode"),
        Workload("zimage", "zimage", 1024, 1024, tokens=64),
        Workload("krea2", "krea2", 1024, 1024, tokens=64),
        Workload("wan", "wan", 832, 480, frames=33, tokens=512),
        Workload("wan14b", "wan-14b", 832, 480, frames=33, tokens=512, steps=3),
        Workload("qwen-image", "qwen-image", 1024, 1024, tokens=64, steps=3),
        Workload("wan22", "wan22-i2v", 832, 480, frames=33, tokens=512, steps=3),
        Workload("ltx2", "ltx2", 768, 512, frames=97, tokens=256, steps=3),
        Workload("h3", "h3", 832, 480, frames=39, tokens=256, steps=3),
        Workload("ltx-vae", "ltx2", 768, 512, frames=33, steps=1, task="decode"),
        Workload("h3-vae", "h3", 832, 480, frames=22, steps=1, task="decode"),
        Workload("wan-vae", "wan", 832, 480, frames=33, steps=1, task="decode"),
        Workload("clip", "sdxl", 0, 0, steps=10, task="encode"),
        Workload("t5", "flux", 0, 0, tokens=256, steps=3, task="encode"),
        Workload("upscale", "esrgan", 512, 512, steps=3, task="upscale"),
    )
}
