"""The places where PyTorch assumes more of a device than Python can give it."""

import copy
import io
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import vk_runtime
from runtime.checks import check, seeded, with_torchscript

pytestmark = pytest.mark.usefixtures("device")

CRASHES = """
import copy, torch, vk_runtime

x = torch.arange(6.0).to("vk")
storage = x.untyped_storage()
assert copy.deepcopy(x).tolist() == x.tolist()
assert storage.clone().cpu().tolist() == copy.copy(storage).cpu().tolist() == storage.cpu().tolist()
assert storage.new().device == x.new(3).device == x.storage().clone().device == x.device
for device in ("vk", "vk:0", x.device, 0):
    assert torch.UntypedStorage(4, device=device).nbytes() == 4
    assert torch.UntypedStorage([1, 2], device=device).tolist() == [1, 2]
assert torch.ones(2).untyped_storage().to(device=x.device).device == x.device
storage.byteswap(torch.float32)
assert x.cpu().numpy().byteswap().tolist() == list(range(6))
for grow in (lambda: storage.resize_(100), lambda: x.set_(storage, 0, (100,), (1,))):
    try:
        grow()
    except RuntimeError:
        continue
    raise AssertionError("a storage grew")

z = torch.tensor([1 + 2j, 3 - 4j])
assert z.to("vk").conj().cpu().equal(z.conj()) and z.conj().to("vk").cpu().equal(z.conj())
assert z.to("vk").conj().imag.tolist() == [-2, 4]
pending = torch.ones(8, device="vk") * 2  # still queued at exit
"""


def test_what_would_crash_the_process():
    result = subprocess.run([sys.executable, "-c", CRASHES], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "Exception ignored" not in result.stderr


def test_tensors_are_plain_and_views_share_memory():
    x = torch.zeros(4, 8).to("vk")
    assert type(x) is torch.Tensor
    views = x.view(-1), x.t(), x.unfold(1, 2, 2), x.view(torch.int32), torch.view_as_complex(x.view(4, 4, 2))
    assert {view.data_ptr() for view in views} == {x.data_ptr()}
    row = x[1]
    del x, views
    assert row.add_(1).tolist() == [1] * 8


def test_modules_keep_their_parameters_when_they_move():
    layer = nn.Linear(8, 8)
    weight, values = layer.weight, layer.weight.detach().clone()
    assert layer.to("vk").weight is weight and weight.device.type == "vk"
    weight.data = weight.data.to("cpu")
    assert weight.is_cpu and weight.equal(values)


def test_non_blocking_copies_are_complete():
    x = seeded(8)
    there = x.to("vk", non_blocking=True)
    expected = x.clone()
    x.zero_()
    assert there.to("cpu", non_blocking=True).equal(expected)


def test_pinning_is_ignored():
    made = (
        torch.ones(2).pin_memory(),
        torch.ones(2, pin_memory=True),
        torch.tensor([1.0, 1], pin_memory=True),
        torch.empty_like(torch.empty(2, device="vk"), device="cpu", pin_memory=True).fill_(1),
        *torch.utils.data.DataLoader(torch.ones(2), batch_size=2, pin_memory=True),
    )
    assert [tensor.tolist() for tensor in made] == [[1, 1]] * 5


def test_the_factories_still_serve_the_rest_of_pytorch():
    with torch.device("meta"):
        assert torch.empty(2).is_meta
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros


@with_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_factories_can_be_scripted():
    def function(x):
        return torch.zeros_like(x) + torch.ones(2)

    assert torch.jit.script(function)(torch.ones(2)).tolist() == [1, 1]


def test_compiled_functions_run_eagerly():
    def function(x):
        return x * 2 + torch.ones(8, device=x.device)

    x = seeded(8)
    assert torch.compile(function, fullgraph=True)(x.to("vk")).cpu().equal(function(x))


def test_a_seed_gives_the_numbers_of_the_cpu():
    def draws(device):
        generator = torch.Generator(device=device).manual_seed(1)
        assert isinstance(generator, torch.Generator)
        torch.manual_seed(2)
        return torch.randn(40, device=device, generator=generator), torch.rand(5, device=device)

    assert all(ours.cpu().equal(theirs) for ours, theirs in zip(draws("vk"), draws("cpu"), strict=True))


def test_fork_rng_restores_the_state():
    with torch.random.fork_rng(device_type="vk"):
        first = torch.rand(3, device="vk")
    assert torch.rand(3, device="vk").tolist() == first.tolist()


def test_resizing_keeps_the_contents():
    x = torch.arange(8.0).to("vk")
    assert x.resize_(4, 8)[0].tolist() == list(range(8))
    assert torch.add(x[0], 1, out=torch.empty(0, device="vk")).tolist() == list(range(1, 9))


def test_numbers_and_cpu_scalars_mix_but_cpu_tensors_do_not():
    x = torch.ones(8).to("vk")
    assert (torch.tensor(3.0) * x + 1).tolist() == [4] * 8
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(8)


@pytest.mark.parametrize("zipped", [True, False])
def test_saving_and_loading(zipped):
    def again(value, **options):
        torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=zipped, **options)

    x = seeded(8)
    for loaded in (again(x.to("vk")), again(x, map_location="vk"), pickle.loads(pickle.dumps(x.to("vk")))):
        assert loaded.device.type == "vk" and (loaded + 1).cpu().equal(x + 1)


def test_operators_taken_whole_keep_their_gradients(monkeypatch):
    monkeypatch.delenv("VKRT_STRICT")

    def gradients(device):
        x, kernel = (seeded(*shape).to(device).requires_grad_() for shape in [(1, 8, 8, 8), (8, 8, 1, 1)])
        y = functional.group_norm(functional.conv2d(x, kernel), 2)
        y = functional.layer_norm(functional.linear(y, kernel[..., 0, 0]), [8])
        y.backward(seeded(1, 8, 8, 8, seed=1).to(device))
        return x.grad.cpu(), kernel.grad.cpu()

    torch.testing.assert_close(gradients("vk"), gradients("cpu"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    torch.manual_seed(0)
    layer = kind(8, 8)
    with torch.inference_mode():
        check(lambda x: copy.deepcopy(layer).to(x)(x), seeded(2, 4, 8), kind="elementwise")


def test_the_accelerator_module_means_this_device():
    kept = torch.ones(1024, device="vk")
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_allocated() >= kept.nbytes


@pytest.mark.filterwarnings("ignore:.*autocast")
def test_housekeeping_written_for_cuda_does_no_harm():
    x = torch.eye(8).to("vk")
    torch.cuda.empty_cache()
    with torch.autocast("cuda"):
        assert functional.linear(x, x).cpu().equal(torch.eye(8))


def test_threads_compute_and_free_at_once():
    failures, shared = [], []

    def work(number):
        try:
            for _ in range(100):
                shared.append(x := torch.full((8,), float(number), device="vk") + 1)
                assert x.tolist() == [number + 1] * 8 and torch.vk.mem_get_info()[0] > 0
                del x
                shared.pop(0)  # as likely as not, another thread's
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures and vk_runtime.statistics.take()["gpu"]
