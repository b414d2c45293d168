"""The replayer alone: states that ComfyUI's own code might keep, a pack's threads, and when replay pays."""

import itertools
import runpy
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import vk_runtime
from comfyui_vulkan.replay import replayer as replayer_module
from comfyui_vulkan.replay import run as sampler_run
from comfyui_vulkan.replay.arguments import StepCache
from comfyui_vulkan.replay.replayer import Replayer
from comfyui_vulkan.replay.trust import Trust
from comfyui_vulkan.replay.watch import Watch

pytestmark = pytest.mark.usefixtures("device")


@contextmanager
def sampling(packs="/nowhere", always=True):
    """This folder stands for ComfyUI. Gives the replayer, and the reasons that it reports."""
    trust, reasons = Trust(str(Path(__file__).parent), [str(packs)]), {}
    watch = Watch(trust, sampler_run._mutators(SimpleNamespace(copy_to_param=lambda: None)), sys._getframe(2))
    with torch.inference_mode():
        assert watch.start()
        try:
            yield Replayer(watch, trust, lambda: None, always, reasons), reasons
        finally:
            watch.stop()


def stateless(network, x, options):
    return x * 2


def counts_in_itself(network, x, options):
    network.count += 1
    return x * network.count


def counts_in_its_arguments(network, x, options):
    options["seen"].append(None)
    return x * len(options.pop("seen"))


def counts_in_a_patch(network, x, options):
    return x * options["patch"]()


def counts_in_an_iterator(network, x, options):
    return x * next(options["iterator"])


def counts_in_a_step_cache(network, x, options):
    options["cache"].count += 1
    return x * options["cache"].count


def remembers_its_input(network, x, options):
    if network.last is not x:
        network.last, network.doubled = x, x * 2
    return network.doubled + 1


@pytest.mark.parametrize(
    "forward",
    [
        stateless,
        counts_in_itself,
        counts_in_its_arguments,
        counts_in_a_patch,
        counts_in_an_iterator,
        counts_in_a_step_cache,
        remembers_its_input,
    ],
)
def test_results_are_those_without_replay(forward):
    def run(device):
        network, results, count = torch.nn.Module(), [], 0
        network.count, network.last = 0, None
        extras = {"iterator": itertools.count()} if forward is counts_in_an_iterator else {}
        cache = SimpleNamespace(count=0)

        def patch():
            nonlocal count
            count = (count + 1) % 2
            return count

        with sampling() as (replayer, reasons):
            same, other = torch.ones(4, device=device), torch.full((4,), 5.0, device=device)
            for x in (*[same] * 7, other):
                options = {"seen": [], "patch": patch, "cache": StepCache(cache), **extras}
                results.append((replayer.call(network, forward, (x, options), {}).tolist(), "seen" in options))
        return results, reasons

    expected, _ = run("cpu")
    vk_runtime.statistics.take()
    results, reasons = run("vk")
    counts = vk_runtime.statistics.take()
    assert results == expected and counts["gpu"]["elementwise"]
    assert (counts["replayed"], bool(reasons)) == ((6, False) if forward is stateless else (0, True))


PACK = """
def change(network):
    vars(network)["gain"] = 3

def wait_and_change(network, begun, go, done):
    begun.set()
    go.wait()
    vars(network)["gain"] = 3
    done.set()
"""


@pytest.mark.parametrize("waits", [False, True], ids=["new thread", "waiting thread"])
def test_a_pack_changes_the_model_from_another_thread(tmp_path, waits):
    (tmp_path / "pack.py").write_text(PACK)
    pack, network, results = runpy.run_path(str(tmp_path / "pack.py")), torch.nn.Module(), []
    network.gain = 2
    begun, go, done = events = [threading.Event() for _ in range(3)]
    if waits:
        threading.Thread(target=pack["wait_and_change"], args=(network, *events), daemon=True).start()
        begun.wait()
    with sampling(tmp_path) as (replayer, reasons):
        x = torch.ones(1, device="vk")
        for step in range(6):
            if step == 4 and waits:
                go.set()
                done.wait()
            elif step == 4:
                (thread := threading.Thread(target=pack["change"], args=(network,))).start()
                thread.join()
            results.append(replayer.call(network, lambda network, x: x * network.gain, (x,), {}).item())
    assert results == [2, 2, 2, 2, 3, 3] and reasons == {"Module": "pack.py runs between its steps"}


@pytest.mark.parametrize(("always", "share", "replayed"), [(False, 0.0, 2), (False, 1.1, 0), (True, 1.1, 2)])
def test_auto_replays_only_where_the_host_is_slow(monkeypatch, always, share, replayed):
    monkeypatch.setattr(replayer_module, "LEAST_HOST_SHARE", share)
    network, x = torch.nn.Module(), torch.ones(4, device="vk")
    vk_runtime.statistics.take()
    with sampling(always=always) as (replayer, reasons):
        for _ in range(4):
            replayer.call(network, stateless, (x, {}), {})
    assert vk_runtime.statistics.take()["replayed"] == replayed
    assert replayed or "the GPU is slower" in reasons["Module"]


@pytest.mark.parametrize(("value", "mode"), [("", "auto"), ("Always ", "always"), ("off", "off"), ("0", None)])
def test_the_setting(monkeypatch, value, mode):
    monkeypatch.setenv("COMFYUI_VULKAN_REPLAY", value)
    if mode:
        assert sampler_run.mode() == mode
    else:
        with pytest.raises(ValueError, match="auto, always or off, not '0'"):
            sampler_run.mode()
