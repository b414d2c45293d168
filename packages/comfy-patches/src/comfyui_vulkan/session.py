"""What one run of ComfyUI was asked for, and what it got."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from comfyui_vulkan.selection import Selection

Mode = Literal["auto", "force", "off"]


@dataclass
class Session:
    """The state that patches share."""

    mode: Mode
    comfyui: Path
    data: Path | None = None
    recomputed: Counter[str] = field(default_factory=Counter)  # during the current prompt, by what was computed again
    node_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # likewise
    last_prompt: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def selection(self) -> "Selection":
        """The GPUs in use. They are chosen late, as choosing imports PyTorch."""
        from comfyui_vulkan.selection import select

        return select(self.mode)
