"""`torch.vk`, under a name that guarantees that the runtime has been imported."""

from typing import Any

import torch

import vk_runtime  # noqa: F401  (registers the device)

vk: Any = torch.get_device_module("vk")
