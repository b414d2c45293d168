"""`--device vk` gives the CPU's results, with the GPU doing the work."""

import pytest
import torch

import vk_runtime
from modelutils import Compare, Convert, EmbeddingMerge, LoraApply, LoraExtract, LoraMerge, LoraResize, Merge
from modelutils.maths.modes import MODES

from .samples import ROOT, change, error, pair, with_spectrum

KEY = "blocks.0.proj.weight"
SHAPE = (96, 80)


@pytest.fixture
def models(save):
    base = torch.randn(SHAPE)
    return [save({KEY: (base + with_spectrum([9.0, 7, 5, 0.5], SHAPE) * moved).half()}) for moved in (0, 1, 1)]


@pytest.fixture
def loras(save):
    return [save(pair(shape=SHAPE, rank=rank, alpha=1.0)) for rank in (4, 6)]


@pytest.fixture
def agree(device, run):
    """Under VKRT_STRICT=1, so any operator that fell back to the CPU would raise."""

    def check(tool, kind, result=lambda output: output[KEY]):
        vk_runtime.statistics.take()
        ours = run(tool, device="vk")
        assert vk_runtime.statistics.take()["gpu"][kind] > 0
        assert error(result(ours), result(run(tool))) < 1e-4

    return check


@pytest.mark.parametrize("mode", [*MODES, "cwb"])
def test_merge(mode, models, agree):
    agree(Merge(*models[: MODES[mode].models[-1] if mode in MODES else 3], mode=mode, dtype="fp32"), "elementwise")


@pytest.mark.parametrize("method", ["concatenate", "weighted-sum", "dare-ties", "cwb", "delta-cwb", "lodestone"])
def test_lora_merge(method, loras, agree):
    agree(LoraMerge(loras, method=method), "elementwise" if method == "concatenate" else "linear", change)


def test_apply(models, loras, save, agree):
    dora = save(pair(shape=SHAPE) | {f"{ROOT}.dora_scale": torch.rand(SHAPE[0], 1) + 8})
    agree(LoraApply(models[0], [*loras, dora], strength=0.5, dtype="fp32"), "linear")


@pytest.mark.parametrize("dora", [False, True])
def test_extract(dora, models, agree):
    tool = LoraExtract(models[1], models[0], rank=3, dora=dora, dtype="fp32")
    agree(tool, "linear", lambda lora: change(lora, "diffusion_model.blocks.0.proj"))


def test_resize(loras, agree):
    agree(LoraResize(loras[1], rank=2), "linear", change)


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_quantise(dtype, models, agree):
    agree(
        Convert(models[0], dtype=dtype),
        "reduction",
        lambda small: small[f"{KEY}_scale"].flatten()[0] * small[KEY].float().abs().mean(1),
    )


def test_embeddings(save, agree):
    inputs = [save({KEY: torch.randn(rows, 16)}) for rows in (5, 3, 4)]
    agree(EmbeddingMerge(inputs, preset="diverse_sim_medn_rn_dsc_softcb", coalesce=True), "linear")


def test_compare(device, models):
    vk_runtime.statistics.take()
    assert Compare(*models[:2], cwb=True).run(device="vk").document == Compare(*models[:2], cwb=True).run().document
    assert vk_runtime.statistics.take()["gpu"]["reduction"] > 0
