"""Weights stay in their files: RAM holds no copy of its own, whether a model is on the GPU or has been evicted.

A layer takes the file's memory-mapped tensor as its parameter. Its copy on the GPU remembers that tensor, so eviction
reads nothing back.
"""

import ctypes
import platform
import threading
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from comfyui_vulkan.mapped_files import is_mapped, mark_as_mapped, notes
from comfyui_vulkan.patches import overwriting
from comfyui_vulkan.patching import Editor
from comfyui_vulkan.vulkan import vk


def _bits(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_qdata", tensor)


def note_mapped_files(utils: ModuleType, edit: Editor) -> None:
    @edit.wrap(utils)
    def load_torch_file(original: Any, ckpt: str) -> Any:
        loaded = original(ckpt)
        tensors = loaded[0] if isinstance(loaded, tuple) else loaded
        watched = overwriting.NAME not in edit.session.aside  # if not, layers get copies, as in ComfyUI
        if watched and isinstance(tensors, dict) and str(ckpt).lower().endswith((".safetensors", ".sft")):
            mark_as_mapped(str(ckpt), list(filter(_is_window, tensors.values())))
        return loaded


def _is_window(value: Any) -> bool:
    """A copy, as under --disable-mmap, has memory that PyTorch can resize."""
    return type(value) is Tensor and value.is_cpu and not value.untyped_storage().resizable()


def load_without_copying(ops: ModuleType, edit: Editor) -> None:
    for layer in vars(ops.disable_weight_init).values():
        if isinstance(layer, type) and issubclass(layer, torch.nn.Module):

            @edit.wrap(layer)
            def _load_from_state_dict(original: Any, self: Any, state_dict: Any, prefix: str) -> Any:
                for name, parameter in self.named_parameters(recurse=False):
                    if _claim(source := state_dict.get(prefix + name), parameter):
                        parameter.data = source  # PyTorch then skips the copy onto itself
                return original(self, state_dict, prefix)


def _claim(source: Any, parameter: Tensor) -> bool:
    """Whether a file's tensor can stand in for a parameter. It does so only once, as either may be written to."""
    if type(source) is not Tensor or not is_mapped(source) or source.data_ptr() % source.itemsize:
        return False
    claimed = notes(source).setdefault("claimed", set())
    if _layout(source) != _layout(parameter) or not parameter.is_cpu or source.data_ptr() in claimed:
        return False
    claimed.add(source.data_ptr())
    return True


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def start_in_the_file(management: ModuleType, edit: Editor) -> None:
    """ComfyUI would build a model on a roomy GPU at once, and its weights would not know where they came from."""
    edit.expect(management, "unet_offload_device")

    @edit.wrap(management)
    def unet_inital_load_device(original: Any) -> torch.device:
        return management.unet_offload_device()

    @edit.wrap(management)
    def text_encoder_initial_device(original: Any, load_device: Any, offload_device: Any) -> Any:
        return offload_device


def evict_without_reading_back(model_patcher: ModuleType, edit: Editor) -> None:
    """Also lets Cancel stop an upload, which from a hard disk takes minutes."""
    management = model_patcher.comfy.model_management
    edit.expect(management, "throw_exception_if_processing_interrupted", "InterruptProcessingException")
    edit.expect(model_patcher.ModelPatcher, "detach")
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
    if route == ("vk", "cpu") and (origin := notes(tensor).get("origin")):
        source, state = origin
        if state == _state(tensor):
            return source.detach()
    moved = tensor.to(device)
    if route == ("cpu", "vk") and tensor.layout is torch.strided and tensor.numel() and is_mapped(tensor):
        notes(moved)["origin"] = tensor.detach(), _state(moved)
    return moved


def _state(tensor: Tensor) -> tuple[Any, ...]:
    """Changes when the tensor is written to, and tells it from other views of its storage."""
    return vk.write_count(_bits(tensor)), _bits(tensor).storage_offset(), *_layout(tensor)


def return_freed_ram() -> None:
    """The parameters that a file's tensors replace leave gigabytes of holes in glibc's heap.

    Pictures pass through one hole after another, and each stays resident until glibc is told to let it go.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
