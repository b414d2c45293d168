"""check_torch.py VERSION: fails unless PyTorch has that version and was built with USE_VULKAN."""

import sys

import torch

found = torch.__version__.partition("+")[0]
if found != sys.argv[1]:
    sys.exit(f"PyTorch is {found}, not {sys.argv[1]}.")
# torch.is_vulkan_available() would also need a device.
if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::add.Tensor", "Vulkan"):
    sys.exit("PyTorch was built without USE_VULKAN.")
