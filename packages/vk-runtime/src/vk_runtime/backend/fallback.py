"""Runs any operator on the CPU: correct, and slow."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import devices, private, statistics
from .private import Operator
from .tensors import is_ours
from .transfer import copy, download, upload


def on_cpu(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str | None) -> Any:
    """Counts the call under `reason`, unless the CPU is where the operator is meant to run."""
    parameters = private.schema(operator).arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | dict(kwargs)
    place = next(
        (value.device for value in private.leaves(given) if isinstance(value, Tensor) and is_ours(value)), None
    )
    if isinstance(given.get("device"), torch.device) and given["device"].type == devices.NAME:
        place, kwargs = given["device"], {**kwargs, "device": torch.device("cpu")}
    assert place is not None

    copies: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def fetch(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = download(tensor) if is_ours(tensor) else tensor
            originals[id(copies[id(tensor)])] = tensor
        return copies[id(tensor)]

    cpu_args, cpu_kwargs = private.map_tensors(fetch, (list(args), dict(kwargs)))
    # A number that was wrapped in a tensor arrives as a number again, which only the packet can match.
    unwrapped = any(
        str(parameter.type) == "Tensor" and not isinstance(given.get(parameter.name), Tensor | None)
        for parameter in parameters
    )
    results = (operator.overloadpacket if unwrapped else operator)(*cpu_args, **cpu_kwargs)
    if reason is not None:  # after the call, so that wrong arguments get PyTorch's own error
        statistics.fell_back(operator.name(), reason)

    for parameter in parameters:
        # Batch norm updates its running statistics without saying so.
        if (parameter.alias_info and parameter.alias_info.is_write) or parameter.name.startswith("running_"):
            for tensor in private.leaves(given.get(parameter.name)):
                if isinstance(tensor, Tensor) and is_ours(tensor):
                    changed = copies[id(tensor)]
                    copy(tensor if tensor.shape == changed.shape else tensor.resize_(changed.shape), changed)
    return private.map_tensors(
        lambda tensor: originals[id(tensor)] if id(tensor) in originals else upload(tensor, place), results
    )


def without_kernel(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    return on_cpu(operator, args, kwargs, "no kernel")
