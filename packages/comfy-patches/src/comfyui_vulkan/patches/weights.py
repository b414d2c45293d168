"""Weights stay in their files: RAM holds no copy of its own, whether a model is on the GPU or has been evicted.

A layer takes the file's memory-mapped tensor as its parameter. Its copy on the GPU remembers that tensor, so eviction
reads nothing back.
"""

import ctypes
import os
import platform
import threading
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from comfyui_vulkan.log import log
from comfyui_vulkan.patches.recovery import forget_models
from comfyui_vulkan.patching import Editor
from comfyui_vulkan.vulkan import vk


@dataclass(eq=False)
class MappedFile:
    """Lives as long as a tensor that is mapped from it."""

    path: str
    status: os.stat_result

    def was_overwritten(self) -> bool:
        """A file that was deleted, or replaced by another, lives on for those who have mapped it."""
        try:
            now = os.stat(self.path)
        except OSError:
            return False
        then = self.status
        return os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)


_files: WeakSet[MappedFile] = WeakSet()


def mark_as_mapped(path: str, tensors: list[Tensor]) -> None:
    """For loaders: says that these tensors are windows on a private mapping of the file."""
    file = MappedFile(path, os.stat(path))
    _files.add(file)
    for tensor in tensors:
        _notes(tensor)["mapped_file"] = file


def _notes(tensor: Tensor) -> dict[str, Any]:
    """Attributes of the storage behind a plain or a quantised tensor, which all its views share."""
    return vars(_bits(tensor).untyped_storage())


def _bits(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_qdata", tensor)


def note_mapped_files(utils: ModuleType, edit: Editor) -> None:
    @edit.wrap(utils)
    def load_torch_file(original: Any, ckpt: str, *args: Any, **kwargs: Any) -> Any:
        loaded = original(ckpt, *args, **kwargs)
        if ckpt.lower().endswith((".safetensors", ".sft")):
            tensors = (loaded[0] if isinstance(loaded, tuple) else loaded).values()
            # A copy, as under --disable-mmap, has memory that PyTorch can resize.
            mark_as_mapped(ckpt, [t for t in tensors if t.is_cpu and not t.untyped_storage().resizable()])
        return loaded


def load_without_copying(ops: ModuleType, edit: Editor) -> None:
    edit.expect(ops, "disable_weight_init")
    for layer in vars(ops.disable_weight_init).values():
        if isinstance(layer, type) and issubclass(layer, torch.nn.Module):

            @edit.wrap(layer)
            def _load_from_state_dict(original: Any, self: Any, state_dict: Any, prefix: str, *args: Any) -> None:
                for name, parameter in self.named_parameters(recurse=False):
                    if _claim(source := state_dict.get(prefix + name), parameter):
                        parameter.data = source  # PyTorch then skips the copy onto itself
                original(self, state_dict, prefix, *args)


def _claim(source: Any, parameter: Tensor) -> bool:
    """Whether a file's tensor can stand in for a parameter. It does so only once, as either may be written to."""
    if type(source) is not Tensor or "mapped_file" not in _notes(source) or source.data_ptr() % source.itemsize:
        return False
    claimed = _notes(source).setdefault("claimed", set())
    if _layout(source) != _layout(parameter) or not parameter.is_cpu or source.data_ptr() in claimed:
        return False
    claimed.add(source.data_ptr())
    return True


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def start_in_the_file(management: ModuleType, edit: Editor) -> None:
    """ComfyUI would build a model on a roomy GPU at once, and its weights would not know where they came from."""

    @edit.wrap(management)
    def unet_inital_load_device(original: Any, parameters: int, dtype: torch.dtype) -> torch.device:
        return management.unet_offload_device()

    @edit.wrap(management)
    def text_encoder_initial_device(original: Any, load_device: Any, offload_device: Any, model_size: int = 0) -> Any:
        return offload_device


def evict_without_reading_back(model_patcher: ModuleType, edit: Editor) -> None:
    """Also lets Cancel stop an upload, which from a hard disk takes minutes."""
    management = model_patcher.comfy.model_management
    cancellable = threading.local()

    @edit.wrap(torch.nn.Module)
    def to(original: Any, self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not isinstance(device := args[0], torch.device):
            return original(self, *args, **kwargs)
        if getattr(cancellable, "now", False):
            management.throw_exception_if_processing_interrupted()
        return self._apply(lambda tensor: _move(tensor, device))

    @edit.wrap(model_patcher.ModelPatcher)
    def load(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            cancellable.now = True
            return original(self, *args, **kwargs)
        except management.InterruptProcessingException:
            self.detach()  # or half a model, with half a LoRA in it, would stay on the GPU unaccounted for
            raise
        finally:
            cancellable.now = False


def _move(tensor: Tensor, device: torch.device) -> Tensor:
    route = tensor.device.type, device.type
    if route == ("vk", "cpu") and (origin := _notes(tensor).get("origin")):
        source, state = origin
        if state == _state(tensor):
            return source.detach()
    moved = tensor.to(device)
    if route == ("cpu", "vk") and tensor.layout is torch.strided and tensor.numel() and "mapped_file" in _notes(tensor):
        _notes(moved)["origin"] = tensor.detach(), _state(moved)
    return moved


def _state(tensor: Tensor) -> tuple[Any, ...]:
    """Changes when the tensor is written to, and tells it from other views of its storage."""
    return vk.write_count(_bits(tensor)), _bits(tensor).storage_offset(), *_layout(tensor)


def drop_overwritten_files(execution: ModuleType, edit: Editor) -> None:
    """A mapping shows a file's new contents, which would mix with the old ones on the GPU."""

    @edit.wrap(execution.PromptExecutor)
    def execute(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        if changed := [file for file in list(_files) if file.was_overwritten()]:
            log.info("%s has changed on disk, so the models are loaded again.", changed[0].path)
            _files.difference_update(changed)
            forget_models(execution, self)
        original(self, *args, **kwargs)


def return_freed_ram(execution: ModuleType, edit: Editor) -> None:
    """The parameters that a file's tensors replace leave gigabytes of holes in glibc's heap.

    Pictures pass through one hole after another, and each stays resident until glibc is told to let it go.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)

    @edit.wrap(execution.PromptExecutor)
    def execute(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        libc.malloc_trim(ctypes.c_size_t(0))
