"""What one run of ComfyUI was asked for, and what it got."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakSet

from comfyui_vulkan.fingerprints import Guard

if TYPE_CHECKING:
    from comfyui_vulkan.selection import Selection

Mode = Literal["auto", "force", "off"]


@dataclass
class Session:
    """The state that patches share."""

    mode: Mode
    comfyui: Path
    data: Path | None = None
    release: str | None = None  # "latest" or a tag, if we have fetched this ComfyUI
    aside: dict[str, str] = field(default_factory=dict)  # the patches that have stood aside, wholly or in part, and why
    reported: set[str] = field(default_factory=set)  # those that the log has named
    guards: WeakSet[Guard] = field(default_factory=WeakSet)
    recomputed: Counter[str] = field(default_factory=Counter)  # during the current prompt, by what was computed again
    not_replayed: dict[str, str] = field(default_factory=dict)  # likewise: the reason, by network
    on_cpu: str | None = None  # likewise: what sent it to the CPU
    node_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # likewise
    last_prompt: dict[str, Any] = field(default_factory=dict)
    check_files: Callable[[], None] = lambda: None  # raises if a file of the running prompt has changed
    _why_cpu: str | None = None

    @cached_property
    def selection(self) -> "Selection":
        """The GPUs in use. They are chosen late, as choosing imports PyTorch."""
        from comfyui_vulkan.selection import Selection, select

        return Selection(why_cpu=self._why_cpu) if self._why_cpu else select(self.mode)

    def leave_gpu(self, why: str) -> None:
        self._why_cpu = why
        vars(self).pop("selection", None)
