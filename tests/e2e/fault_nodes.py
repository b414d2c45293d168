"""Custom nodes that break the GPU on purpose, at the level of the driver, or that were written for CUDA."""

import gc
import itertools
import os
from pathlib import Path
from unittest import mock

import comfy.cldm.cldm
import comfy.controlnet
import comfy.model_management as management
import comfy.ops
import torch
from aiohttp import web
from server import PromptServer

import vk_runtime
from comfyui_vulkan.patches.recovery import Recovery
from vk_runtime.backend import devices
from vk_runtime.backend.graph import Graph
from vk_runtime.driver.api import vk
from vk_runtime.driver.errors import OutOfDeviceMemory
from vk_runtime.driver.memory import Pool
from vk_runtime.driver.queue import Queue
from vk_runtime.driver.transfer import Transfers

hoard, litter, cancelled = [], [], []
[recovery] = [found for found in gc.get_objects() if type(found) is Recovery]


def replace(owner, name):
    def install(replacement):
        original = getattr(owner, name)
        mock.patch.object(owner, name, lambda *args: replacement(original, *args)).start()

    return install


def lose_device(times=1, submissions=5):
    """Each device is lost at one of its submissions, until that has happened `times` times."""
    count = itertools.count(1)

    @replace(vk, "vkQueueSubmit")
    def submit(original, *args):
        losses, rest = divmod(next(count), submissions)
        if rest == 0 and losses <= times:
            raise vk_runtime.DeviceLost("injected")
        return original(*args)


def lose_idle_device():
    devices.gpu().device.commands.lost = vk_runtime.DeviceLost("injected")


def lose_device_in_a_replay():
    count = itertools.count()

    @replace(Graph, "replay")
    def replay(original, *args):
        if next(count) == 1:
            lose_device(submissions=1)
        return original(*args)


def break_kernels(kind):
    keep_what_recovery_learns()

    @replace(Queue, "_record")
    def record(original, queue, launch):
        if launch.step.kind == kind:
            error = vk_runtime.VulkanError("injected")
            error.kind = kind
            raise error
        return original(queue, launch)


def refuse_allocations(period, phase):
    count = itertools.count()

    @replace(Pool, "allocate")
    def allocate(original, pool, nbytes):
        if pool is devices.gpu().device.vram and next(count) % period == phase:
            raise OutOfDeviceMemory("injected")
        return original(pool, nbytes)


def leave_free(mebibytes):
    """Stands in for another program."""
    torch.vk.empty_cache()
    vram = devices.gpu().device.vram
    hoard.append(vram.allocate(torch.vk.mem_get_info()[0] - (mebibytes << 20)))


def exhaust_host_memory(times):
    """The next `times` prompts, or attempts at one, find no host memory for their first upload."""

    @replace(Transfers, "upload")
    def upload(original, *args):
        nonlocal times
        if times:
            times -= 1
            raise vk_runtime.OutOfHostMemory("injected")
        return original(*args)


def cancel_at_upload(number):
    count = itertools.count(1)

    @replace(Transfers, "upload")
    def upload(original, *args):
        if next(count) == number:
            management.interrupt_current_processing()
        return original(*args)


def cancel_in_mid_kernel(kind):
    """Presses Cancel in the first launch of that kind that takes over eight dispatches.

    Each of its dispatches is as short as can be, and is submitted alone, so that the machine's speed does not matter.
    """
    cancelled.clear()

    @replace(Queue, "_record")
    def record(original, queue, launch):
        if launch.step.kind != kind:
            return original(queue, launch)
        with mock.patch.multiple("vk_runtime.driver.commands", LONGEST_DISPATCH=0, _LONGEST_BATCH=0):
            original(queue, launch)
        if 8 * launch.next_group < launch.step.groups and not cancelled:
            cancelled.append(launch)
            management.interrupt_current_processing()


def share_of_cancelled_kernel():
    torch.vk.synchronize()
    launch = cancelled.pop()
    return launch.next_group / launch.step.groups


def shrink_ram(gibibytes):
    mock.patch("comfyui_vulkan.patches.workload._ram", return_value=gibibytes << 30).start()


def unplug():
    """The device is lost, and cannot be opened again."""
    lose_device()
    keep_what_recovery_learns()
    mock.patch.object(vk, "vkCreateDevice", side_effect=vk_runtime.VulkanError("unplugged")).start()


def keep_what_recovery_learns():
    """So that mend() can undo what otherwise lasts until a restart."""
    session = recovery._session
    for state in (recovery._strikes, session.selection.gpus[0].verdicts):
        mock.patch.dict(state).start()
    for owner, name in ((session, "selection"), (management, "cpu_state"), (management, "vram_state")):
        mock.patch.object(owner, name, getattr(owner, name)).start()
    mock.patch.dict(os.environ, VKRT_STRICT="0").start()


def mend():
    mock.patch.stopall()
    litter.clear()
    while hoard:
        span = hoard.pop()
        span.returns.append(span)
    for gpu in devices.opened():
        if gpu.disabled or gpu.dropped:
            gpu.disabled.clear()
            gpu.dropped.clear()
            devices.changed()


def litter_the_heap():
    """Leaves 200 MB of resident holes, between blocks that stay."""
    blocks = [bytes([1]) * 100_000 for _ in range(4000)]
    litter[:] = blocks[::2]


def allocated_vram():
    torch.vk.synchronize()
    return torch.vk.memory_allocated()


def loaded_from(file):
    return [model for model in management.loaded_models() if file in str(model.cached_patcher_init)]


def negate_last_layer(file):
    """As custom nodes do it, behind the back of PyTorch's version counter."""
    [patcher] = [found for found in loaded_from(file) if hasattr(found.model, "diffusion_model")]
    weight = patcher.model.diffusion_model.out[2].weight
    assert weight.device.type == "vk"
    weight.data.neg_()


def evict_and_find_weights(file):
    """Asks the kernel where each weight lies."""
    patchers = loaded_from(file)
    management.unload_all_models()
    maps = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(file)]
    ranges = [range(*(int(bound, 16) for bound in bounds.split("-"))) for bounds in maps]
    found = {"in the file": 0, "elsewhere": 0}
    for weight in itertools.chain(*(patcher.model.parameters() for patcher in patchers)):
        found["in the file" if any(weight.data_ptr() in span for span in ranges) else "elsewhere"] += weight.nbytes
    return found | vk_runtime.statistics.take()


def keep_house_for_cuda():
    device = management.get_torch_device()
    torch.cuda.empty_cache()
    torch.cuda.ipc_collect()
    ones = torch.ones(4, 4).pin_memory().to(device, non_blocking=True)
    for name in ("cuda", device.type):
        with torch.autocast(name):
            assert (ones @ ones).sum().item() == 64
    torch.cuda.synchronize()
    assert torch.cuda.is_available()


CUDA_HABITS = {
    "housekeeping": keep_house_for_cuda,
    "kernel": lambda: torch.cuda.current_stream().cuda_stream,
}


@PromptServer.instance.routes.post("/faults/{name}")
async def call(request):
    """Calls a function of this file between prompts. A prompt of its own would make ComfyUI drop the models."""
    arguments = await request.json()
    with torch.inference_mode():
        return web.json_response(globals()[request.match_info["name"]](**arguments))


class WrittenForCuda:
    RETURN_TYPES = ()
    OUTPUT_NODE = True
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"habit": (list(CUDA_HABITS),)}}

    def run(self, habit):
        CUDA_HABITS[habit]()
        return ()


class LoudControlNet:
    """A small seeded ControlNet in fp16, in which the hint overflows before the last layer brings it back."""

    RETURN_TYPES = ("CONTROL_NET",)
    FUNCTION = "make"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def make(self, model):
        config = model.model.model_config.unet_config | {"hint_channels": 3}
        del config["out_channels"]
        network = comfy.cldm.cldm.ControlNet(**config, operations=comfy.ops.disable_weight_init)
        generator = torch.Generator().manual_seed(0)
        for parameter in network.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) / parameter[0].numel() ** 0.5)
        for layer, factor in ((0, 1000), (2, 1000), (12, 1e-3), (14, 1e-3)):
            network.input_hint_block[layer].weight *= factor
        return (comfy.controlnet.ControlNet(network, load_device=model.load_device),)


NODE_CLASS_MAPPINGS = {"WrittenForCuda": WrittenForCuda, "LoudControlNet": LoudControlNet}
