"""Which Python code a call runs, and whether any of it is a stranger's."""

import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

Namespace = dict[str, Any]

_TRUSTED = sys.stdlib_module_names | {
    *("comfy", "comfy_kitchen", "einops", "numpy", "torch"),
    *("cffi", "comfyui_vulkan", "platformdirs", "qlinear_op", "vk_runtime", "vulkan"),
}


def stranger(namespaces: Iterable[Namespace]) -> str | None:
    """The first that is not ComfyUI's core, ours, or a library that those use."""
    names = (namespace.get("__name__", "unnamed code") for namespace in namespaces)
    strangers = (name for name in names if name.partition(".")[0] not in _TRUSTED)
    return next((name for name in strangers if not name.startswith("namedtuple_")), None)


@contextmanager
def noting_namespaces() -> Iterator[Collection[Namespace]]:
    """Gives the globals of the functions that this thread calls meanwhile."""
    namespaces = {}

    def note(frame: FrameType, *_: Any) -> None:
        namespaces[id(frame.f_globals)] = frame.f_globals

    with _on_calls(note):
        yield namespaces.values()


if sys.version_info >= (3, 12):
    _TOOL = 4  # a number that Python has not set aside for debuggers and their kin

    def can_note() -> bool:
        return sys.monitoring.get_tool(_TOOL) is None

    @contextmanager
    def _on_calls(note: Callable[..., None]) -> Iterator[None]:
        """Each function reports only its first call, so the rest run at full speed."""
        monitoring, thread = sys.monitoring, threading.get_ident()

        def on_start(*_: Any) -> Any:
            if threading.get_ident() != thread:
                return None
            note(sys._getframe(1))
            return monitoring.DISABLE

        monitoring.use_tool_id(_TOOL, "comfyui-vulkan")
        try:
            monitoring.register_callback(_TOOL, monitoring.events.PY_START, on_start)
            monitoring.restart_events()
            monitoring.set_events(_TOOL, monitoring.events.PY_START)
            yield
        finally:
            monitoring.set_events(_TOOL, 0)
            monitoring.register_callback(_TOOL, monitoring.events.PY_START, None)
            monitoring.free_tool_id(_TOOL)

else:

    def can_note() -> bool:
        return sys.gettrace() is None

    @contextmanager
    def _on_calls(note: Callable[..., None]) -> Iterator[None]:
        sys.settrace(note)
        try:
            yield
        finally:
            sys.settrace(None)
