"""Each name that PyTorch keeps private still does what the runtime takes it to do."""

import inspect
import re
from pathlib import Path

import torch
from torch.utils.dlpack import to_dlpack
from torch.utils.flop_counter import FlopCounterMode

import vk_runtime
from vk_runtime.backend import private

aten = torch.ops.aten


def test_no_other_module_names_one():
    pattern = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-z]|\._(schema|op_dk)\b")
    sources = Path(vk_runtime.__file__).parent.rglob("*.py")
    assert [file.name for file in sources if pattern.search(file.read_text("utf-8"))] == ["private.py"]


def test_register_device():
    assert torch.device("vk:1").type == "vk" and torch.vk is vk_runtime.backend.module


def test_operators_and_their_schemas():
    assert isinstance(aten.add.out, private.Operator)
    first, _, alpha, out = private.schema(aten.add.out).arguments
    assert (first.name, str(first.type), first.alias_info, alpha.default_value) == ("self", "Tensor", None, 1)
    assert out.is_out and out.alias_info.is_write


def test_is_composite_and_is_dispatched():
    assert private.is_composite(aten.linear.default) and not private.is_composite(aten.mm.default)
    assert private.is_dispatched(aten.add.Tensor) and not private.is_dispatched(aten.add.int)


def test_decompositions():
    x = torch.tensor([[1.0, 2], [3, 4]])
    assert private.decompose(aten.linear.default, x, x).equal(x @ x.T)
    assert private.decomposition(aten.trace.default)(x) == 5


def test_below_autograd():
    assert not private.below_autograd(aten.neg.default, torch.ones(1, requires_grad=True)).requires_grad


def test_cpu_kernel():
    assert private.cpu_kernel(aten.view.default)(torch.empty(6, device="meta"), (2, 3)).stride() == (3, 1)


def test_from_dlpack():
    x = torch.ones(3)
    assert private.from_dlpack(to_dlpack(x)).data_ptr() == x.data_ptr()


def test_trees():
    assert private.leaves(([1], {"a": (2, None)})) == [1, 2, None]
    found, rebuild = private.flatten({"a": [1, 2]})
    assert found == [1, 2] and rebuild([3, 4]) == {"a": [3, 4]}
    assert private.map_tensors(len, {"a": [torch.ones(3), "b"]}) == {"a": [3, "b"]}


def test_lazy_flags():
    z = torch.tensor([1 + 2j])
    for flagged, stored in ((z.conj(), z), (z.conj().imag, z.imag)):
        assert private.without_lazy_flags(flagged).equal(stored)
        private.copy_lazy_flags(flagged, target := stored.clone())
        assert target.equal(flagged)


def test_make_scriptable():
    assert torch.jit._builtins._find_builtin(torch.ones) == "aten::ones"


def test_inductor_is_the_default_backend():
    assert private.Inductor.compiler_name == "inductor"
    assert private.Inductor.__name__ in inspect.getsource(torch.compile)


def test_modes_are_active():
    assert not private.modes_are_active()
    for mode in (torch.overrides.BaseTorchFunctionMode(), FlopCounterMode(display=False)):
        with mode:
            assert private.modes_are_active()


def test_transforms_are_active():
    seen = []
    torch.vmap(lambda x: seen.append(private.transforms_are_active()) or x)(torch.ones(1))
    assert seen == [True] and not private.transforms_are_active()
