"""Every use of a name that PyTorch keeps private. Each has a test, which fails when PyTorch changes it."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.utils import _device, _pytree, backend_registration

Operator = torch._ops.OpOverload
Inductor = torch._TorchCompileInductorWrapper
"""The default backend of torch.compile."""
DeviceContext = _device.DeviceContext
"""What torch.set_default_device() and `with torch.device(...)` make."""

from_dlpack: Callable[[Any], torch.Tensor] = torch._C._from_dlpack
map_tensors = functools.partial(_pytree.tree_map_only, torch.Tensor)
leaves = _pytree.tree_leaves
transforms_are_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
"""Those of torch.func, such as vmap and grad."""

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def flatten(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves of nested lists and dictionaries, and what nests others in the same way."""
    found, structure = _pytree.tree_flatten(tree)
    return found, structure.unflatten


def register_device(name: str, module: ModuleType) -> None:
    backend_registration._setup_privateuseone_for_python_backend(name, module)


def start_cuda() -> None:
    """What PyTorch calls before the first use of a CUDA device."""
    torch.cuda._lazy_init()


def schema(operator: Operator) -> Any:
    return operator._schema


def is_composite(operator: Operator) -> bool:
    """Whether PyTorch differentiates the operator by way of the others that it is written in."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def is_dispatched(operator: Operator) -> bool:
    """False for the overloads that exist only in TorchScript."""
    return torch._C._dispatch_has_kernel(operator.name())


def decompose(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite operator's own C++ definition."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decomposition(operator: Operator) -> Callable[..., Any]:
    """The definition in terms of other operators that PyTorch's compiler uses."""
    return torch._decomp.decomposition_table[operator]


def below_autograd(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*args, **kwargs)


def cpu_kernel(operator: Operator) -> Callable[..., Any]:
    """The CPU's kernel, to be called on our tensors. Only for operators that touch no data."""
    return functools.partial(operator._handle.redispatch_boxed, _CPU_KEYS)


def modes_are_active() -> bool:
    """Whether a TorchFunctionMode or a TorchDispatchMode has been entered on this thread."""
    return torch._C._is_torch_function_mode_enabled() or torch._C._len_torch_dispatch_stack() > 0


def make_scriptable(function: Callable[..., Any], name: str) -> None:
    """TorchScript knows its built-in functions by identity, so it must be told of one that stands in for another."""
    torch.jit._builtins._register_builtin(function, name)


def copy_lazy_flags(source: torch.Tensor, target: torch.Tensor) -> None:
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())


def without_lazy_flags(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the stored numbers of a tensor that is marked as conjugated or negated."""
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return torch._neg_view(tensor) if tensor.is_neg() else tensor
