"""Code that runs inside ComfyUI, beside a node pack that it is no part of."""

import pytest
import torch


def without_gradients(function, *arguments):
    with torch.no_grad():
        function(*arguments)


def finds_no_cuda():
    import comfy.model_management as management
    import comfy_kitchen
    import transformers.utils

    assert not (torch.cuda.is_available() or torch.cuda.device_count() or transformers.utils.is_torch_cuda_available())
    assert not (management.is_nvidia() or management.is_device_cuda(management.get_torch_device()))
    assert not any(map(comfy_kitchen.registry.is_available, ("cuda", "triton")))
    x = torch.eye(8).to("cuda")  # a library does as a pack tells it
    with pytest.warns(UserWarning, match="Disabling autocast"), torch.autocast("cuda"):
        assert (x @ x).dtype == torch.float32
