"""Notices when code runs after which a captured graph may be wrong: a custom node's, or any that changes a model.

What such code does is not examined, as no list of effects could be complete. Python reports each call of a function.
In the threads that sample, all untrusted code counts. In the others, such as the server's, only a node pack's does.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from comfyui_vulkan.replay.trust import Trust

_TOOL = 4  # a number of sys.monitoring that is not set aside for debuggers and their kin


class Watch:
    """Created by the thread that samples. Its callers up to `root` wait until sampling ends, so they do not count."""

    def __init__(self, trust: Trust, mutators: Mapping[CodeType, Callable[[FrameType], bool]], root: FrameType) -> None:
        """`mutators` are trusted functions that change models, each with a test of whether a call really does."""
        self._trust = trust
        self._root = id(root)  # an idle thread may hold the watch for long, which must not keep the frame's models
        self._mutators = {id(code): test for code, test in mutators.items()}
        self._mutator_files = {code.co_filename for code in mutators}
        self._harmless_files: set[str] = set()
        self._sampling = {threading.get_ident()}
        self._stopped = False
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

    if sys.version_info >= (3, 12):
        # sys.monitoring covers all threads. A function reports only its first call, so the others cost nothing.

        def start(self) -> bool:
            """Returns False if a debugger or a profiler is in the way."""
            monitoring, events = sys.monitoring, sys.monitoring.events
            if monitoring.get_tool(_TOOL) is not None:
                return False
            monitoring.use_tool_id(_TOOL, "comfyui-vulkan")
            for event in (events.PY_START, events.PY_RESUME):
                monitoring.register_callback(_TOOL, event, self._on_call)
            monitoring.set_events(_TOOL, events.PY_START | events.PY_RESUME)
            return True

        def stop(self) -> None:
            sys.monitoring.set_events(_TOOL, 0)
            for event in (sys.monitoring.events.PY_START, sys.monitoring.events.PY_RESUME):
                sys.monitoring.register_callback(_TOOL, event, None)
            sys.monitoring.free_tool_id(_TOOL)

        def reset(self) -> None:
            self.finding = None
            sys.monitoring.restart_events()

        def cover_this_thread(self, sampling: bool = False) -> None:
            if sampling:
                self._sampling.add(threading.get_ident())

        @contextmanager
        def resting(self) -> Iterator[None]:
            yield

        def _on_call(self, code: CodeType, offset: int) -> Any:
            return sys.monitoring.DISABLE if self._look_at(sys._getframe(1)) else None

    else:
        # sys.settrace covers one thread, and halves its speed.

        def start(self) -> bool:
            if sys.gettrace() or threading.gettrace():
                return False
            threading.settrace(self._on_call)
            sys.settrace(self._on_call)
            return True

        def stop(self) -> None:
            """Other threads remove the trace function at their next call."""
            self._stopped = True
            threading.settrace(None)
            sys.settrace(None)

        def reset(self) -> None:
            self.finding = None

        def cover_this_thread(self, sampling: bool = False) -> None:
            """For threads that are older than the watch."""
            if sampling:
                self._sampling.add(threading.get_ident())
            sys.settrace(self._on_call)

        @contextmanager
        def resting(self) -> Iterator[None]:
            """Lets this thread run at full speed, while it runs only our code or no graph depends on the watch."""
            sys.settrace(None)
            try:
                yield
            finally:
                sys.settrace(self._on_call)

        def _on_call(self, frame: FrameType, event: str, argument: Any) -> None:
            if self._stopped:
                sys.settrace(None)
            elif frame.f_code.co_filename not in self._harmless_files:
                self._look_at(frame)
