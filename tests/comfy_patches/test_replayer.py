"""States that a network of ComfyUI's own might keep, which a replay would freeze."""

import pytest
import torch

import vk_runtime
from comfyui_vulkan.replay import code
from comfyui_vulkan.replay.replayer import Replayer

pytestmark = pytest.mark.usefixtures("device")


def stateless(network, x, options):
    return x * 2


def counts_in_itself(network, x, options):
    network.count += 1
    return x * network.count


def counts_in_its_arguments(network, x, options):
    options["seen"].append(None)
    return x * len(options.pop("seen"))


def remembers_its_input(network, x, options):
    if network.last is not x:
        network.last, network.doubled = x, x * 2
    return network.doubled + 1


@pytest.mark.parametrize("forward", [stateless, counts_in_itself, counts_in_its_arguments, remembers_its_input])
def test_results_are_those_without_replay(forward, monkeypatch):
    monkeypatch.setattr(code, "_TRUSTED", code._TRUSTED | {__name__.partition(".")[0]})

    @torch.inference_mode()
    def run(device):
        network, results = torch.nn.Module(), []
        network.count, network.last = 0, None
        replayer = Replayer(network, lambda: None)
        same, other = torch.ones(4, device=device), torch.full((4,), 5.0, device=device)
        for x in (same, same, same, other):
            results.append((replayer.call(forward, (x, options := {"seen": []}), {}).tolist(), options))
        return results

    expected = run("cpu")
    vk_runtime.statistics.take()
    assert run("vk") == expected
    counts = vk_runtime.statistics.take()
    assert counts["gpu"]["elementwise"] and (forward is not stateless or counts["replayed"] == 2)
