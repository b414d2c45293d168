"""Operators without a kernel, as a custom node might call them."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import vk_runtime
from runtime.checks import assert_close, seeded
from vk_runtime.backend import fallback


@pytest.fixture(autouse=True)
def lenient(open_device):
    open_device(VKRT_STRICT="0")
    vk_runtime.statistics.take()


def test_the_answer_is_right_and_counted():
    x = seeded(4, 8)
    result = torch.digamma(x.to("vk").t())
    assert result.device.type == "vk" and result.cpu().equal(torch.digamma(x.t()))
    assert list(vk_runtime.statistics.take()["cpu"].items()) == [("aten::digamma.out: no kernel", 1)]


def test_strict_forbids_it(monkeypatch):
    monkeypatch.setenv("VKRT_STRICT", "1")
    with pytest.raises(NotImplementedError, match=r"digamma.*no kernel"):
        torch.ones(2).to("vk").digamma()


def test_writes_reach_views_and_outputs():
    def results(x):
        x[1].digamma_()
        values, places = torch.cummax(x, 1, out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64)))
        return x.cpu(), values.cpu(), places.cpu()

    torch.testing.assert_close(results(seeded(4, 8).to("vk")), results(seeded(4, 8)), rtol=0, atol=0)


def test_a_number_in_place_of_a_tensor():
    x = seeded(8)
    assert torch.div(x.to(torch.complex64).to("vk"), 2j).device.type == "vk"
    torch.vk.disable("elementwise", "a test")
    assert (x.to("vk") * 2.5).cpu().equal(x * 2.5)
    assert vk_runtime.statistics.take()["cpu"] == {"aten::mul.Tensor: a test": 1}


def test_a_kind_that_is_switched_off_is_not_decomposed():
    torch.vk.disable("attention", "a test")
    x = seeded(1, 2, 8, 8)
    result = functional.scaled_dot_product_attention(*[x.to("vk")] * 3)
    assert_close(result, functional.scaled_dot_product_attention(*[x.double()] * 3))
    counts = vk_runtime.statistics.take()
    assert counts["cpu"] == {"aten::scaled_dot_product_attention: a test": 1} and not counts["gpu"]


def test_an_operator_of_another_library():
    with torch.library._scoped_library("a_node", "DEF") as library:
        library.define("halves(Tensor[] tensors) -> (Tensor, int)")
        library.impl("halves", lambda tensors: (torch.from_numpy(tensors[1].numpy() / 2), len(tensors)), "CPU")
        result, count = torch.ops.a_node.halves([torch.ones(1).to("vk"), torch.ones(2).to("vk")])
    assert (result.device.type, result.tolist(), count) == ("vk", [0.5, 0.5], 2)


def test_a_dtype_that_the_cpu_lacks_is_computed_in_fp32():
    x = seeded(4, 8, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="not implemented for 'Half'"):
        torch.pdist(x)
    result = torch.pdist(x.to("vk"))
    assert result.dtype == torch.float16
    assert_close(result, torch.pdist(x.double()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_products_and_convolutions_are_computed_in_fp32(dtype, monkeypatch):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.overloadpacket in (torch.ops.aten.convolution, torch.ops.aten.mm):
                seen.append(args[0].dtype)
            return operator(*args, **kwargs or {})

    def watched(*args, call=fallback._call):
        with Watch():
            return call(*args)

    def results(image, kernel):
        return functional.conv2d(image, kernel), image[0, 0] @ image[0, 1]

    monkeypatch.setattr(fallback, "_call", watched)
    for kind in ("convolution", "linear"):
        torch.vk.disable(kind, "a test")
    inputs = seeded(1, 4, 8, 8, dtype=dtype), seeded(2, 4, 3, 3, dtype=dtype)
    actual = results(*(tensor.to("vk") for tensor in inputs))
    assert seen == [torch.float32] * 2
    for result, expected in zip(actual, results(*(tensor.double() for tensor in inputs)), strict=True):
        assert result.dtype == dtype
        assert_close(result, expected)


def test_sparse_tensors_are_refused():
    with pytest.raises(NotImplementedError, match="sparse"):
        torch.ones(2).to("vk").to_sparse()
