"""Random programs give the same bits fused and unfused, whatever they alias, overwrite and free."""

import random

import pytest
import torch
from torch.nn import functional

import vk_runtime
from runtime.checks import seeded
from vk_runtime.backend import devices
from vk_runtime.driver import queue as queue_module

pytestmark = pytest.mark.usefixtures("device")


def apart(target, other):
    """An operand that overlaps the target only in part would make the result undefined, on any device."""
    shares = target.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
    return other.clone() if shares and target.stride() != other.stride() else other


STATEMENTS = [
    lambda a, b: a + b,
    lambda a, b: a + b,
    lambda a, b: a * 0.75,
    lambda a, b: a * b[:1],
    lambda a, b: a.half().float(),
    lambda a, b: a.clone(),
    lambda a, b: a.t(),
    lambda a, b: a[:],
    lambda a, b: a.add_(apart(a, b)),
    lambda a, b: a.mul_(0.75),
    lambda a, b: a.copy_(apart(a, b)),
    lambda a, b: torch.add(a, apart(b, a), out=b) if a.stride() == b.stride() else a,
    lambda a, b: (a[4:].mul_(0.75), b)[1],
    lambda a, b: (a[:4].copy_(b[4:] + 1), a)[1],
    lambda a, b: (a[4:].copy_(a[:4]), a)[1],
    lambda a, b: (a.copy_(torch.ones(8, 8)), b)[1],
    lambda a, b: torch.cat([a[4:] * 0.75, b[:4]]),
    lambda a, b: a - b.sum(1, keepdim=True) / 8,
    lambda a, b: functional.linear(a.contiguous(), b.contiguous()),
]


def run(seed, device, lengths, count):
    """With few variables, most results are soon overwritten or freed. With more, some wait long for their reader."""
    choose = random.Random(seed)
    variables = [seeded(8, 8, seed=number).to(device) / 2 for number in range(count)]
    latest = 0
    for line in range(choose.choice(lengths)):
        operands = [latest, choose.randrange(count)]
        choose.shuffle(operands)
        latest = choose.choice([latest, choose.randrange(count)])
        variables[latest] = choose.choice(STATEMENTS)(*(variables[number] for number in operands))
        if line > 12:
            variables[latest].clamp_(-3, 3)
    return [variable.cpu() for variable in variables]


def compare(seeds, lengths, count):
    queue, launches = devices.gpu().device.queue, {}
    results = {}
    for fusing in (False, True):
        queue.fusing = fusing
        vk_runtime.statistics.take()
        results[fusing] = [run(seed, "vk", lengths, count) for seed in seeds]
        launches[fusing] = sum(vk_runtime.statistics.take()["gpu"].values())
    for seed, unfused, fused in zip(seeds, results[False], results[True], strict=True):
        named = f"program {seed}: {{}}".format
        torch.testing.assert_close(fused, unfused, rtol=0, atol=0, msg=named)
        if max(lengths) <= 12:  # a GEMM's last place may tip a rounding to fp16, which a long program would amplify
            torch.testing.assert_close(fused, run(seed, "cpu", lengths, count), rtol=2e-3, atol=2e-3, msg=named)
    assert launches[True] < 0.85 * launches[False]


def test_random_programs():
    compare(range(70), [4, 8, 12], 3)


def test_random_programs_longer_than_the_queue_holds():
    compare(range(4), [2 * (queue_module._LOOKAHEAD + queue_module._BURST)], 8)


def test_an_intermediate_that_nobody_holds_takes_no_memory():
    x = torch.ones(1 << 18).to("vk")
    torch.vk.synchronize()
    torch.vk.reset_peak_memory_stats()
    before = torch.vk.memory_allocated()
    result = (x * 2 + x) * 2
    assert result.cpu().eq(6).all()
    assert torch.vk.max_memory_allocated() == before + result.nbytes


def test_an_input_is_read_before_it_is_overwritten():
    x, y = torch.ones(8, 8).to("vk"), torch.ones(8, 8).to("vk")
    doubled = x + x
    x.mul_(5)
    y.add_(doubled)
    del doubled
    assert y.cpu().eq(3).all() and x.cpu().eq(5).all()
