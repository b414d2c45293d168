"""Decides, for each call of a network during one run of a sampler, whether to run, capture or replay it.

A call is replayed if its arguments are like those of a captured one, and the watch has seen nothing since that
capture began. The network's Python would then do what it did before, as only ComfyUI's own code has run, and that
has changed no model.
"""

import functools
import random
import sys
import threading
import time
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from comfyui_vulkan.replay.arguments import Arguments, Opaque, StepCache
from comfyui_vulkan.replay.trust import Trust
from comfyui_vulkan.replay.watch import Watch
from vk_runtime import Graph, capture

LEAST_HOST_SHARE = 0.25
"""Of a call's time, that its Python must take for replay to pay. From about here on the host is the slower in a
model's small layers and at each step's start, where the GPU then waits for it."""
_MOST_CALLS = 64  # different sets of arguments in one run
_EAGER_CALLS = 4  # how many of those are captured before they have been seen to recur
_ATTEMPTS = 2  # captures in a row that may come to nothing. The first can meet a cache that is being filled

_warm: WeakKeyDictionary[Module, set[Any]] = WeakKeyDictionary()
"""The shapes that each network has run on, so that its plans are made and its weights rearranged."""


@dataclass
class _Call:
    graph: Graph[Any] | None = None
    residuals_left: tuple[int, ...] = ()
    wasted: int = 0
    """Captures since the last replay."""


class Replayer:
    def __init__(
        self, watch: Watch, trust: Trust, poll: Callable[[], None], always: bool, reasons: MutableMapping[str, str]
    ) -> None:
        """`poll` is called throughout a replay, and may raise. `reasons` receives why a network is not replayed."""
        self._watch, self._trust, self._poll, self._reasons = watch, trust, poll, reasons
        self._always = always
        self._calls: dict[tuple[Module, Any], _Call] = {}
        self._host_bound: set[Module] = set()
        self._given_up: set[Module] = set()
        self._replayed: set[Module] = set()
        self._obstacles: dict[Module, str] = {}
        """Why the latest capture failed."""
        self._generation = 0
        """Grows whenever all graphs are dropped."""
        self._lock = threading.Lock()

    def call(self, network: Module, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._watch.count_this_thread_as_sampling()
        function = functools.partial(method, network, *args, **kwargs)
        if network in self._given_up:
            return function()
        try:
            arguments = self._examine(args, kwargs)
        except Opaque as obstacle:
            self._give_up(network, str(obstacle))
            return function()
        with self._lock:
            self._drop_stale_graphs()

        shapes = tuple((tensor.shape, tensor.dtype) for tensor in arguments.tensors)
        is_new = (network, arguments.key) not in self._calls
        call = self._calls.setdefault((network, arguments.key), _Call())
        if len(self._calls) > _MOST_CALLS:
            self._give_up(network, "its arguments keep changing")
        elif is_new and (shapes not in _warm.get(network, ()) or len(self._calls) > _EAGER_CALLS):
            return self._warm_up(network, function, arguments, shapes)
        elif call.graph and (result := self._replay(call, call.graph, arguments)) is not None:
            self._replayed.add(network)
            return result
        elif call.wasted < _ATTEMPTS:
            return self._capture(network, call, function, arguments)
        del arguments  # which would keep the residuals in VRAM
        return function()

    def finish(self) -> None:
        """Gives a reason for each network that was called and never replayed."""
        for network in {network for network, _ in self._calls} - self._replayed:
            self._report(network, self._obstacles.get(network, "too few of its calls are alike"))

    def _examine(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if torch.is_grad_enabled():
            raise Opaque("gradients are being computed")
        if stranger := self._watch.waiting_stranger():
            raise Opaque(stranger)
        if type(options := kwargs.get("transformer_options")) is dict:
            _make_steps_alike(options)
        arguments = Arguments(args, kwargs, self._trust)
        if not arguments.tensors:
            raise Opaque("it runs on the CPU")
        return arguments

    def _warm_up(self, network: Module, function: Callable[[], Any], arguments: Arguments, shapes: Any) -> Any:
        """A network that keeps an argument may recognise it later, and then skip work that another would need."""
        references = list(map(sys.getrefcount, arguments.tensors))
        result = function()
        if any(map(int.__gt__, map(sys.getrefcount, arguments.tensors), references)):
            self._give_up(network, "it keeps its arguments")
        else:
            _warm.setdefault(network, set()).add(shapes)
        return result

    def _replay(self, call: _Call, graph: Graph[Any], arguments: Arguments) -> Any:
        result = graph.replay(arguments.tensors, self._poll)
        if result is None:
            call.graph = None
        else:
            call.wasted = 0
            for residuals, left in zip(arguments.residuals, call.residuals_left, strict=True):
                del residuals[left:]
        return result

    def _capture(self, network: Module, call: _Call, function: Callable[[], Any], arguments: Arguments) -> Any:
        device, timed = arguments.tensors[0].device, not self._always and network not in self._host_bound
        if timed:
            torch.vk.synchronize(device)  # type: ignore[attr-defined]
        call.wasted += 1
        with self._lock:
            if self._drop_stale_graphs():
                self._watch.reset()
            generation, random_state, start = self._generation, random.getstate(), time.perf_counter()
        result, graph = capture(function, arguments.tensors)

        if finding := self._watch.finding:
            graph = f"{finding} during its steps"
        elif generation != self._generation:
            graph = "another thread changed a model"
        elif random.getstate() != random_state or not _are_unchanged(arguments):
            graph = "a patch keeps a state"
        if isinstance(graph, str):
            self._obstacles[network] = graph
            if finding or call.wasted == _ATTEMPTS:
                self._report(network, graph)
            return result
        if timed:
            torch.vk.synchronize(device)  # type: ignore[attr-defined]
            if graph.host_seconds < LEAST_HOST_SHARE * (time.perf_counter() - start):
                self._give_up(network, "the GPU is slower than the model's Python, so replay would save nothing")
                return result
            self._host_bound.add(network)
        call.graph, call.residuals_left = graph, tuple(map(len, arguments.residuals))
        return result

    def _drop_stale_graphs(self) -> bool:
        """Returns whether the watch has seen anything."""
        if not (finding := self._watch.finding):
            return False
        self._generation += 1
        for (network, _), call in list(self._calls.items()):
            if call.graph:
                call.graph = None
                self._report(network, f"{finding} between its steps")
        return True

    def _give_up(self, network: Module, reason: str) -> None:
        self._report(network, reason)
        self._given_up.add(network)
        self._calls = {key: call for key, call in list(self._calls.items()) if key[0] is not network}

    def _report(self, network: Module, reason: str) -> None:
        self._reasons.setdefault(type(network).__name__, reason)


def _make_steps_alike(options: dict[str, Any]) -> None:
    # Some samplers pass a slice of their schedule, which lies elsewhere in its block at each step.
    sigmas = options.get("sigmas")
    if type(sigmas) is torch.Tensor and sigmas.untyped_storage().nbytes() != sigmas.nbytes:
        options["sigmas"] = sigmas.clone()
    if type(options.get("easycache")).__module__.endswith("nodes_easycache"):
        options["easycache"] = StepCache(options["easycache"])


def _are_unchanged(arguments: Arguments) -> bool:
    try:
        return arguments.are_unchanged()
    except Opaque:
        return False
