"""Train LoRA with less Python: a step is tens of thousands of small operators."""

import copy
import sys
import uuid
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from comfyui_vulkan.patching import Editor
from comfyui_vulkan.replay.replayer import Replayer
from comfyui_vulkan.replay.run import replaying

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_ALREADY_CHOSEN = -1  # a size of data set that no option has, so that none is indexed again


def fuse_adam(train: ModuleType, edit: Editor) -> None:
    @edit.wrap(train)
    def _create_optimizer(original: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = original(*args, **kwargs)
        if type(optimizer) in _ADAMS and train.comfy.model_management.get_torch_device().type == "vk":
            groups = [group | {"fused": True, "foreach": None} for group in optimizer.param_groups]
            return type(optimizer)(groups, fused=True)
        return optimizer


def replay_training_steps(train: ModuleType, edit: Editor) -> None:
    """A graph holds a batch's forward and backward pass, and returns its loss and gradients."""
    replayers: dict[Any, Replayer] = {}

    @edit.wrap(train.TrainSampler)
    def sample(original: Any, self: Any, model_wrap: Any, sigmas: Tensor, *args: Any, **kwargs: Any) -> Any:
        if sigmas.device.type != "vk":
            return original(self, model_wrap, sigmas, *args, **kwargs)
        networks = [model_wrap.inner_model.diffusion_model]
        with replaying(networks, self.total_steps, sys._getframe(), edit.session.not_replayed) as replayer:
            if replayer:
                replayers[self] = replayer
            try:
                return original(self, model_wrap, sigmas, *args, **kwargs)
            finally:
                replayers.pop(self, None)

    @edit.restate(train.TrainSampler)
    def fwd_bwd(
        original: Any,
        self: Any,
        model_wrap: Any,
        batch_sigmas: Tensor,
        batch_noise: Tensor,
        batch_latent: Tensor,
        cond: list[dict[str, Any]],
        indicies: list[int],
        extra_args: dict[str, Any],
        dataset_size: int,
        bwd: bool = True,
    ) -> Any:
        batch = batch_sigmas, batch_noise, batch_latent
        if not bwd or self not in replayers:
            return original(self, model_wrap, *batch, cond, indicies, extra_args, dataset_size, bwd)
        # The batch's share of the data set becomes an argument, so that one graph serves all captions of a length.
        prompts = [cond[index] | {"uuid": uuid.UUID(int=place)} for place, index in enumerate(indicies)]
        prompts = _moved(prompts, batch_latent.device, train.CONDRegular)
        options = train.make_batch_extra_option_dict(extra_args, indicies, full_size=dataset_size)
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

        def both_passes(_: Any, sigmas: Tensor, noise: Tensor, latent: Tensor, prompts: Any, options: Any) -> Any:
            places = list(range(len(prompts)))
            # Autograd's own thread would escape the capture and the watch.
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                loss = original(
                    self, model_wrap, sigmas.detach(), noise, latent, prompts, places, options, _ALREADY_CHOSEN
                )
            return loss.detach(), _take_gradients(parameters)

        earlier, network = _take_gradients(parameters), model_wrap.inner_model.diffusion_model
        with torch.no_grad():
            loss, gradients = replayers[self].call(network, both_passes, (*batch, prompts, options), {})
            for parameter, total, gradient in zip(parameters, earlier, gradients, strict=True):
                parameter.grad = gradient if total is None else total if gradient is None else total.add_(gradient)
        return loss


def _moved(value: Any, device: torch.device, holder: type) -> Any:
    """A copy whose tensors are on the device, where a graph takes them as inputs. A `holder` has its own in `cond`."""
    if type(value) is Tensor:
        return value.to(device)
    if type(value) is list:
        return [_moved(item, device, holder) for item in value]
    if type(value) is dict:
        return {key: _moved(item, device, holder) for key, item in value.items()}
    if isinstance(value, holder) and isinstance(vars(value)["cond"], Tensor):
        value = copy.copy(value)
        vars(value)["cond"] = vars(value)["cond"].to(device)
    return value


def _take_gradients(parameters: list[Tensor]) -> list[Tensor | None]:
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return gradients
