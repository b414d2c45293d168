"""What is timed."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Workload:
    """Euler steps of a diffusion model, or decodes by its VAE."""

    name: str
    architecture: str
    width: int
    height: int
    frames: int = 1
    batch: int = 1
    tokens: int = 77
    cfg: float = 1.0
    steps: int = 4  # timed, after the first
    decode: bool = False
    weights: str = ""  # a low-bit format, or else 16 bits
    tiny: bool = False

    @property
    def label(self) -> str:
        frames = f"x{self.frames}" if self.frames > 1 else ""
        batch = f" batch {self.batch}" if self.batch > 1 else ""
        return f"{'tiny ' if self.tiny else ''}{self.name} {self.width}x{self.height}{frames}{batch} {self.weights}".strip()

    @property
    def has_peer(self) -> bool:
        """Whether stable-diffusion.cpp is timed too. It takes no shrunk model, and no real batch."""
        return self.architecture in ("sd15", "sdxl", "flux") and self.batch == 1 and not (self.tiny or self.weights)

    def output(self, folder: Path, side: str) -> Path:
        """Where a side's result is kept. A reference's also serves later runs."""
        return folder / f"{side} {self.label} {self.steps} steps.npy"

    def shrunk(self) -> Self:
        return dataclasses.replace(self, width=64, height=64, frames=min(self.frames, 5), tokens=16, steps=1, tiny=True)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("sd15", "sd15", 512, 512, cfg=7.0, steps=10),
        Workload("sdxl", "sdxl", 1024, 1024, cfg=7.0, steps=5),
        Workload("flux", "flux", 1024, 1024, tokens=256, steps=3),
        Workload("vae512", "sd15", 512, 512, steps=5, decode=True),
        Workload("vae1024", "sd15", 1024, 1024, steps=3, decode=True),
        Workload("zimage", "zimage", 1024, 1024, tokens=64, steps=3),
        Workload("krea2", "krea2", 1024, 1024, tokens=64, steps=3),
        Workload("wan", "wan", 832, 480, frames=33, tokens=512, steps=3),
        Workload("wan-vae", "wan", 832, 480, frames=33, steps=1, decode=True),
    )
}
