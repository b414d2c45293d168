"""Runs any operator on the CPU: correct, and slow."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..driver.capture import refuse
from . import devices, private, slabs, statistics
from .private import Operator
from .tensors import host_view, is_ours, is_oversized
from .transfer import copy, download, upload

_HALVES = (torch.float16, torch.bfloat16)
_SLOW_IN_HALVES = frozenset(
    f"aten::{name}"
    for name in (
        *("convolution", "convolution_backward", "scaled_dot_product_attention"),
        *("linear", "mm", "bmm", "mv", "addmm", "baddbmm", "addbmm", "addmv"),
    )
)
"""Most processors run these many times faster in fp32."""
_LACKS_HALVES = re.compile(r"not implemented for '(Half|BFloat16)'")


def _half_dtype(values: Any) -> torch.dtype | None:
    """The 16-bit type of all the floating-point tensors, if they have one."""
    dtypes = {
        value.dtype for value in private.leaves(values) if isinstance(value, Tensor) and value.is_floating_point()
    }
    return dtypes.pop() if len(dtypes) == 1 and not dtypes.isdisjoint(_HALVES) else None


def _fetch(tensor: Tensor) -> Tensor:
    if not is_ours(tensor):
        return tensor
    return host_view(tensor) if is_oversized(tensor) else download(tensor)


def _call(function: Callable[..., Any], args: Any, kwargs: Any, copies: dict[int, Tensor], widened: Any) -> Any:
    """Replaces the copies that have the dtype `widened` by ones in fp32."""
    copies |= {key: tensor.float() for key, tensor in copies.items() if tensor.dtype == widened}
    args, kwargs = private.map_tensors(lambda tensor: copies[id(tensor)], (list(args), dict(kwargs)))
    return function(*args, **kwargs)


def on_cpu(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str | None) -> Any:
    """Counts the call under `reason`, unless the CPU is where the operator is meant to run."""
    if reason in slabs.REASONS and (result := slabs.on_gpu(operator, args, kwargs)) is not NotImplemented:
        return result
    refuse(f"{operator.name()} runs on the CPU")
    parameters = private.schema(operator).arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | dict(kwargs)
    originals = {id(value): value for value in private.leaves(given) if isinstance(value, Tensor)}
    place = next((tensor.device for tensor in originals.values() if is_ours(tensor)), None)
    if isinstance(given.get("device"), torch.device) and given["device"].type == devices.NAME:
        place, kwargs = given["device"], {**kwargs, "device": torch.device("cpu")}
    assert place is not None

    # A number that was wrapped in a tensor arrives as a number again, which only the packet can match.
    unwrapped = any(
        str(parameter.type) == "Tensor" and not isinstance(given.get(parameter.name), Tensor | None)
        for parameter in parameters
    )
    function = operator.overloadpacket if unwrapped else operator
    copies = {key: _fetch(tensor) for key, tensor in originals.items()}
    widened = _half_dtype(given) if operator.name() in _SLOW_IN_HALVES else None
    try:
        results = _call(function, args, kwargs, copies, widened)
    except RuntimeError as error:
        if not (_LACKS_HALVES.search(str(error)) and (widened := _half_dtype(given))):
            raise
        results = _call(function, args, kwargs, copies, widened)
    if reason is not None:  # after the call, so that wrong arguments get PyTorch's own error
        statistics.fell_back(operator.name(), reason)

    for parameter in parameters:
        # Batch norm updates its running statistics without saying so.
        if (parameter.alias_info and parameter.alias_info.is_write) or parameter.name.startswith("running_"):
            for tensor in private.leaves(given.get(parameter.name)):
                if isinstance(tensor, Tensor) and (changed := copies[id(tensor)]) is not tensor:
                    tensor = tensor if tensor.shape == changed.shape else tensor.resize_(changed.shape)
                    copy(tensor, changed) if is_ours(tensor) else tensor.copy_(changed)

    returned = {id(copies[key]): tensor for key, tensor in originals.items()}

    def hand_back(result: Tensor) -> Tensor:
        if id(result) in returned:
            return returned[id(result)]
        if result.layout != torch.strided:
            raise NotImplementedError(f"The {devices.NAME} device has no {result.layout} tensors.")
        return upload(result.to(widened) if widened and result.dtype == torch.float32 else result, place)

    return private.map_tensors(hand_back, results)


def without_kernel(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    return on_cpu(operator, args, kwargs, "no kernel")
