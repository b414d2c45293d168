"""A cached plan is right in whatever state of the process it is launched."""

import threading

import pytest
import torch
from torch.nn import functional

from runtime.checks import seeded
from vk_runtime.backend import planning
from vk_runtime.kernels.core.notation import compute
from vk_runtime.kernels.core.storage import Arithmetic

pytestmark = pytest.mark.usefixtures("device")

FOLLOW_THE_DEFAULT_DTYPE = {
    "arange": lambda x: torch.arange(0, 2, 0.3, device=x.device),
    "linspace": lambda x: torch.linspace(0, 1, 7, device=x.device),
    "eye": lambda x: torch.eye(3, device=x.device),
    "quotient": lambda x: x / 3,
    "product with a float": lambda x: x * 0.3,
    "sine": torch.sin,
    "logsumexp": lambda x: x.logsumexp(0),
}


@pytest.mark.parametrize("function", FOLLOW_THE_DEFAULT_DTYPE.values(), ids=FOLLOW_THE_DEFAULT_DTYPE)
def test_a_change_of_the_default_dtype_is_followed(function):
    x = torch.arange(5)
    try:
        for dtype in (torch.bfloat16, torch.float32, torch.bfloat16):
            torch.set_default_dtype(dtype)
            torch.testing.assert_close(function(x.to("vk")).cpu(), function(x))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("distance", [20, 45, 100])
def test_a_scratch_buffer_waits_for_a_distant_reader(distance):
    @planning.planned
    def operator(plan, x):
        def add(a, b):
            return plan.elementwise(plan.empty_like(x), compute("a + b", Arithmetic.FLOAT, a=a, b=b))

        unread_for_long, read_twice = add(x, x), add(x, x)
        total = add(read_twice, x)
        for _ in range(distance):
            total = add(total, x)
        return add(add(total, unread_for_long), read_twice)

    x = torch.arange(8.0) + distance
    assert operator(x.to("vk")).cpu().equal(x * (distance + 7))


@pytest.mark.parametrize("write", [lambda y: y.add_(1), lambda y: y.copy_(y + 1)], ids=["add", "copy"])
def test_a_write_survives_another_thread_rearranging_its_block(write, monkeypatch):
    """The reader gets its turn each time the writer has looked its blocks up."""
    y = functional.conv2d(seeded(2, 8, 4, 4).to("vk"), seeded(8, 8, 1, 1).to("vk"))
    expected, add, turns = y.cpu(), planning._Call.add, []

    def add_and_yield(call, *arguments):
        add(call, *arguments)
        if not turns and call.tensors and call.tensors[0] is target:
            turns.append(threading.Thread(target=lambda: y[1].view(-1) * 2))
            turns[0].start()
            turns[0].join()

    target = y[0]
    monkeypatch.setattr(planning._Call, "add", add_and_yield)
    write(target)
    write(expected[0])
    assert turns and y.cpu().equal(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_copies_keep_subnormal_numbers(dtype):
    x = torch.full((4, 4), torch.finfo(dtype).tiny / 4, dtype=dtype)
    assert x.all() and x.to("vk").t().contiguous().cpu().equal(x)
