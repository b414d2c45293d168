"""Runs on a simulated Iris Xe that is taken to have twice its registers. Prints what its kernels then spill."""

import json
from dataclasses import replace

import torch
import torch.nn.functional as F

from benchmarks.cards.simulation import Card
from vk_runtime.backend import devices
from vk_runtime.driver.executables import spills

card, found = Card("IrisXe", accumulators_per_thread=64), {}
adapter = card.gpu.device.adapter
for heeded in (False, True):
    card.gpu.device.adapter = replace(adapter, reports_spills=heeded)
    devices.changed()
    matrix, heads = (torch.empty(shape, dtype=torch.half, device="vk") for shape in ((4096, 4096), (1, 8, 1024, 40)))
    for name, function, operands in (
        ("gemm", F.linear, [matrix] * 2),
        ("attention", F.scaled_dot_product_attention, [heads] * 3),
    ):
        [launch] = card.launches(lambda: function(*operands))  # noqa: B023
        found.setdefault(name, []).append(spills(launch.binary.statistics))
print(json.dumps(found))
