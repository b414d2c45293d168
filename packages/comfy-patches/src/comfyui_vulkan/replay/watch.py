"""Notices when code runs after which a captured graph may be wrong: a custom node's, or any that changes a model.

What such code does is not examined, as no list of effects could be complete. Python reports each call of a function.
In the threads that sample, all untrusted code counts. In the others, such as the server's, only a node pack's does.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any

from comfyui_vulkan.replay.trust import Trust

_TOOL = 4  # a number of sys.monitoring that is not set aside for debuggers and their kin
_CALLS = (sys.monitoring.events.PY_START, sys.monitoring.events.PY_RESUME)


class Watch:
    """Created by the thread that samples. Its callers up to `root` wait until sampling ends, so they do not count."""

    def __init__(self, trust: Trust, mutators: Mapping[CodeType, Callable[[FrameType], bool]], root: FrameType) -> None:
        """`mutators` are trusted functions that change models, each with a test of whether a call really does."""
        self._trust = trust
        self._root = id(root)  # the frame itself would keep its models in memory for as long as the watch
        self._mutators = {id(code): test for code, test in mutators.items()}
        self._mutator_files = {code.co_filename for code in mutators}
        self._harmless_files: set[str] = set()
        self._sampling = {threading.get_ident()}
        self.finding: str | None = "unwatched code runs"
        """The first such code that has run since `reset`."""

    def waiting_stranger(self) -> str | None:
        """Looks for code that can go on without being called, as a custom sampler's loop or a pack's thread does."""
        for thread, frame in sys._current_frames().items():
            while frame is not None and id(frame) != self._root:
                if stranger := self._stranger(frame, thread):
                    return f"{stranger} runs between its steps"
                frame = frame.f_back  # type: ignore[assignment]
        return None

    def _stranger(self, frame: FrameType, thread: int) -> str | None:
        if thread in self._sampling:
            return self._trust.stranger_behind(frame.f_code, frame.f_globals)
        return self._trust.pack(frame.f_code.co_filename)

    def _look_at(self, frame: FrameType) -> bool:
        """Returns whether the function's later calls can be ignored until the next reset."""
        code, thread = frame.f_code, threading.get_ident()
        if test := self._mutators.get(id(code)):
            if thread in self._sampling and test(frame):
                self.finding = self.finding or "the model changes"
            return False
        if stranger := self._stranger(frame, thread):
            self.finding = self.finding or f"{stranger} runs"
        elif thread in self._sampling and code.co_filename not in (*self._mutator_files, "<string>"):
            self._harmless_files.add(code.co_filename)
        return bool(stranger) or thread in self._sampling or code.co_filename in self._harmless_files

    def start(self) -> bool:
        """Returns False if a debugger, a profiler or another watch is in the way."""
        if sys.monitoring.get_tool(_TOOL) is not None:
            return False
        sys.monitoring.use_tool_id(_TOOL, "comfyui-vulkan")
        for event in _CALLS:
            sys.monitoring.register_callback(_TOOL, event, self._on_call)
        sys.monitoring.set_events(_TOOL, sum(_CALLS))
        return True

    def stop(self) -> None:
        sys.monitoring.set_events(_TOOL, 0)
        for event in _CALLS:
            sys.monitoring.register_callback(_TOOL, event, None)
        sys.monitoring.free_tool_id(_TOOL)

    def reset(self) -> None:
        self.finding = None
        sys.monitoring.restart_events()

    def count_this_thread_as_sampling(self) -> None:
        self._sampling.add(threading.get_ident())

    def _on_call(self, code: CodeType, offset: int) -> Any:
        """Most functions report only their first call, so the others cost nothing."""
        return sys.monitoring.DISABLE if self._look_at(sys._getframe(1)) else None
