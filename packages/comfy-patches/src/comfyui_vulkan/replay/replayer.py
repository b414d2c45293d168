"""Repeats the launches of a network's earlier call, for as long as nothing could make its Python act otherwise.

Custom nodes may count steps or change a model at any time. So a call is kept only if it ran none of their code, and is
replayed only while its arguments are alike, and the network's attributes and the code that it ran are still the same.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from comfyui_vulkan.log import log
from comfyui_vulkan.replay import code
from comfyui_vulkan.replay.arguments import Arguments, Opaque
from comfyui_vulkan.replay.snapshot import Snapshot
from vk_runtime.backend.recording import Graph, record

_MOST_CALLS = 32


@dataclass
class _Call:
    key: Any
    graph: Graph[Any] | None = None
    snapshots: tuple[Snapshot, ...] = ()
    residuals_left: list[int] = field(default_factory=list)


class Replayer:
    """Serves one network. `poll` is called throughout a replay, and may raise."""

    def __init__(self, network: torch.nn.Module, poll: Callable[[], None]) -> None:
        self._network, self._poll = network, poll
        self._calls: list[_Call] = []
        self._given_up = False

    def call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The first call with such arguments rearranges weights, so it is the second that is captured."""
        function = functools.partial(method, self._network, *args, **kwargs)
        if self._given_up or not code.can_note() or torch.is_grad_enabled():
            return function()
        try:
            arguments = Arguments(args, kwargs)
        except Opaque:
            self._give_up("a node has patched it")
            return function()
        call = next((call for call in self._calls if call.key == arguments.key), None)
        if call is None:
            self._calls.append(_Call(arguments.key))
            if len(self._calls) > _MOST_CALLS or not arguments.tensors:
                self._give_up("its arguments keep changing, or are not on the GPU")
        elif call.graph is None:
            return self._capture(call, function, arguments)
        else:
            result = call.graph.replay(arguments.tensors, self._poll)
            # A replay changes nothing, so the GPU can be at it while we check.
            if result is not None and all(snapshot.holds() for snapshot in call.snapshots):
                for residuals, left in zip(arguments.residuals, call.residuals_left, strict=True):
                    del residuals[left:]
                return result
            self._give_up("it has changed")
        del arguments  # which would keep the residuals in VRAM
        return function()

    def _capture(self, call: _Call, function: Callable[[], Any], arguments: Arguments) -> Any:
        network, given = Snapshot.of_network(self._network), arguments.snapshot()
        with code.noting_namespaces() as namespaces:
            result, call.graph = record(function, arguments.tensors, network.on_host)
        call.snapshots = network, Snapshot(list(namespaces))
        call.residuals_left = list(map(len, arguments.residuals))
        if stranger := code.stranger(namespaces):
            self._give_up(f"it calls {stranger}")
        elif call.graph is None or not given.holds() or network.includes_any(arguments.tensors):
            self._give_up("it computes on the host, or keeps a state")
        return result

    def _give_up(self, reason: str) -> None:
        log.debug("The steps of %s are not replayed, as %s.", type(self._network).__name__, reason)
        self._given_up = True
        self._calls.clear()
