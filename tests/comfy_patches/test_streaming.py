"""Which layers a partly loaded model leaves in RAM."""

import itertools
from types import SimpleNamespace

from comfyui_vulkan.patches.streaming import _Layers

MIB = 1 << 20


def by_claim(sizes, patched=()):
    """The layers' numbers, from the first that ComfyUI would offload."""
    castable = SimpleNamespace(comfy_cast_weights=False)
    layers = _Layers((size, size, str(number), castable, {}) for number, size in enumerate(sizes))
    layers.patched = patched
    layers.sort()
    return [int(entry[-3]) for entry in layers]


def test_offloaded_layers_are_spread_whatever_their_number():
    order = by_claim([20 * MIB] * 100 + [60 * MIB] * 100)
    for count in (10, 50, 120):
        places = [-1, *sorted(order[:count]), 200]
        assert max(after - before for before, after in itertools.pairwise(places)) <= 2 * 200 / count + 1


def test_small_huge_and_patched_layers_are_the_last_to_go():
    order = by_claim([2000 * MIB, MIB, *[20 * MIB] * 100], patched={"7.weight"})
    assert set(order[-2:]) == {0, 1} and order[-3] == 7
