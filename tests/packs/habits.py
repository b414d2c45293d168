"""What node packs that were written for CUDA do. The tests install this file as one."""

import io
import time

import pytest
import safetensors.torch
import torch
from torch import nn

import vk_runtime
from runtime.checks import seeded

GPU = torch.device("vk", 0)


def chooses_the_gpu():
    from torch.cuda import is_available

    assert is_available() and torch.cuda.device_count() == 1
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).eval(), seeded(1, 8, 6, 6)
    expected = network(x)
    vk_runtime.statistics.take()
    for moved in (
        lambda each: each.to(device),
        lambda each: each.cuda(),
        lambda each: each.to("cuda:0", torch.float32),
    ):
        torch.testing.assert_close(moved(network.cpu())(moved(x)).cpu(), expected)
    assert vk_runtime.statistics.take()["gpu"]["convolution"] >= 3


def makes_tensors():
    x = torch.ones(2)
    with torch.device("cuda"):
        made = [torch.ones(2)]
    for device in ("cuda", "cuda:0", torch.device("cuda"), torch.device("cuda", 0), torch.cuda.current_device()):
        made += [torch.ones(2, device=device), torch.ones_like(x, device=device), x.new_ones(2, device=device)]
        made += [torch.as_tensor([1.0, 1], device=device), torch.linspace(1, 1, 2, device=device)]
        made += [x.to(device=device, non_blocking=True), x.to(device, non_blocking=True), x.cuda(device)]
    made += [torch.cuda.FloatTensor([1, 1]), x.half().type(torch.cuda.FloatTensor), x.type("torch.cuda.FloatTensor")]
    assert {(tensor.device, tensor.dtype, *tensor.tolist()) for tensor in made} == {(GPU, torch.float32, 1, 1)}
    assert isinstance(made[0], torch.cuda.FloatTensor) and not isinstance(x, torch.cuda.FloatTensor)
    assert x.type() == "torch.FloatTensor" and x.type(torch.int32).dtype == x.to(x.int()).dtype == torch.int32
    assert nn.LazyLinear(2).to("cuda").weight.device == GPU
    with pytest.raises(RuntimeError, match="There is no vk:1"):
        x.to("cuda:1")


def draws_from_a_seed():
    expected = torch.randn(40, generator=torch.Generator().manual_seed(3))
    assert torch.randn(40, device="cuda", generator=torch.Generator("cuda").manual_seed(3)).cpu().equal(expected)
    torch.cuda.manual_seed_all(3)
    state = torch.cuda.get_rng_state()
    assert torch.randn(40, device="cuda").cpu().equal(expected)
    torch.cuda.set_rng_state(state)
    assert torch.randn(40, device="cuda").cpu().equal(expected)


def autocasts():
    x = torch.eye(8, device="cuda")

    @torch.cuda.amp.autocast(enabled=False)
    def in_fp32():
        return (x @ x).dtype

    for context, dtype in {
        torch.autocast("cuda"): torch.float16,
        torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16): torch.bfloat16,
        torch.cuda.amp.autocast(): torch.float16,
        torch.autocast("cuda", dtype=torch.float32): torch.float32,  # as Wan's own code does
    }.items():
        with context:
            assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == dtype
            assert (x.half() @ x).dtype == dtype and in_fp32() == torch.float32
    assert not torch.is_autocast_enabled()


def watches_memory():
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats("cuda")
    before = torch.cuda.memory_allocated()
    assert torch.cuda.max_memory_allocated() == before
    block = torch.ones(1 << 20, device="cuda")
    torch.cuda.synchronize(torch.device("cuda"))
    assert torch.cuda.memory_allocated("cuda:0") >= before + block.nbytes
    stats, (free, total) = torch.cuda.memory_stats(0), torch.cuda.mem_get_info(torch.device("cuda:0"))
    assert torch.cuda.max_memory_reserved() >= torch.cuda.memory_reserved() >= stats["active_bytes.all.current"] > 0
    properties = torch.cuda.get_device_properties(block.device)
    assert 0 < free <= total == properties.total_memory
    assert properties.name == torch.cuda.get_device_name() == torch.vk.get_device_name()
    assert torch.cuda.is_bf16_supported() and torch.cuda.get_device_capability() < (8, 9)  # or fp8 would be chosen


def swaps_blocks():
    """Each block is fetched on a second stream while the one before it runs."""
    blocks, x = [nn.Linear(64, 64) for _ in range(3)], seeded(4, 64)
    expected = nn.Sequential(*blocks)(x)
    copies, (start, end) = torch.cuda.Stream(device="cuda"), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began = time.perf_counter()
    start.record()
    x = x.pin_memory().cuda(non_blocking=True)
    for block in blocks:
        with torch.cuda.device(0), torch.cuda.stream(copies):
            block.to("cuda", non_blocking=True).weight.record_stream(copies)
            arrived = copies.record_event()
        torch.cuda.current_stream().wait_event(arrived)
        x = block(x)
        block.to("cpu", non_blocking=True)
    end.record()
    assert end.query() and 0 < start.elapsed_time(end) <= 1000 * (time.perf_counter() - began)
    torch.testing.assert_close(x.cpu(), expected)


def loads_files(folder):
    import comfy.model_management
    import comfy.utils

    x, paths = seeded(4, 4), [str(folder / name) for name in ("a.safetensors", "a.pt")]
    safetensors.torch.save_file({"x": x}, paths[0])
    torch.save({"x": x}, paths[1])
    loaded = [safetensors.torch.load_file(paths[0], device="cuda"), torch.load(paths[1], map_location="cuda")]
    loaded += [torch.load(paths[1], map_location={"cpu": "cuda:0"})]  # as a file that was saved from CUDA says
    for device in (comfy.model_management.get_torch_device(), torch.device("cuda")):
        loaded += [comfy.utils.load_torch_file(path, device=device) for path in paths]
    assert all(each["x"].device == GPU and each["x"].cpu().equal(x) for each in loaded)


def loads_with_transformers(folder):
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=16, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    (model := BertModel(config).eval()).save_pretrained(folder)
    tokens = torch.tensor([[1, 5, 2]])
    for device in ("vk", "cuda"):
        loaded = BertModel.from_pretrained(folder, device_map=device)
        assert loaded.device == GPU
        torch.testing.assert_close(loaded(tokens.cuda())[0].cpu(), model(tokens)[0])


def _ramp(x):
    return x.to(torch.float32) + torch.linspace(0, 1, 8, device=x.device) + x.new_ones(8)


def compiles():
    x = seeded(8)
    torch.testing.assert_close(torch.compile(_ramp, fullgraph=True)(x.cuda()).cpu(), _ramp(x))


def uses_torchscript():
    x = seeded(8)
    torch.testing.assert_close(torch.jit.script(_ramp)(x.cuda()).cpu(), _ramp(x))
    torch.jit.save(torch.jit.trace(layer := nn.Linear(8, 4), x), script := io.BytesIO())
    traced = torch.jit.load(io.BytesIO(script.getvalue()), map_location="cuda")
    torch.testing.assert_close(traced(x.cuda()).cpu(), layer(x))


def scales_gradients():
    for scaler in (torch.amp.GradScaler(), torch.amp.GradScaler("cuda"), torch.cuda.amp.GradScaler()):
        assert scaler.scale(torch.ones(1).cuda()).item() == 65536


def is_not_lured():
    with pytest.raises(ImportError):
        import triton  # noqa: F401
    assert not torch.ones(1).cuda().is_cuda
    for launch in (lambda: torch.cuda.current_stream().cuda_stream, torch.cuda.current_blas_handle):
        with pytest.raises(RuntimeError, match="If it brings CUDA kernels, it cannot run here"):
            launch()


def finds_no_cuda():
    assert not torch.cuda.is_available()
    torch.cuda.empty_cache()
    x = torch.ones(1)
    for habit in (x.cuda, lambda: x.to("cuda"), lambda: torch.ones(1, device="cuda:0")):
        with pytest.raises(RuntimeError, match="start ComfyUI without COMFYUI_VULKAN_CUDA_ALIAS=off"):
            habit()
