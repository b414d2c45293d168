"""`--device vk` gives the CPU's results, with the GPU doing the work."""

import pytest
import torch

import vk_runtime
from modelutils import Compare, Convert, EmbeddingMerge, Graft, LoraApply, LoraExtract, LoraMerge, LoraResize, Merge
from modelutils.maths import sparsify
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
def test_merge(mode, models, agree, monkeypatch):
    monkeypatch.setattr(sparsify, "_SAMPLE", 256)
    agree(Merge(*models[: MODES[mode].models[-1] if mode in MODES else 3], mode=mode, dtype="fp32"), "elementwise")


@pytest.mark.parametrize("method", ["concatenate", "weighted-sum", "dare-ties", "cwb", "delta-cwb", "lodestone"])
def test_lora_merge(method, loras, agree):
    agree(LoraMerge(loras, method=method), "elementwise" if method == "concatenate" else "linear", change)


def test_apply(models, loras, save, agree):
    dora = save(pair(shape=SHAPE) | {f"{ROOT}.dora_scale": torch.rand(SHAPE[0], 1) + 8})
    oft = save({f"{ROOT}.oft_blocks": torch.randn(24, 4, 4) / 4})
    agree(LoraApply(models[0], [*loras, dora, oft], strength=0.5, dtype="fp32"), "linear")


@pytest.mark.parametrize("options", [{}, {"dora": True}, {"learn": 2}])
def test_extract(options, models, agree):
    tool = LoraExtract(models[1], models[0], rank=3, **options, dtype="fp32")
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


@pytest.mark.parametrize("dtype", ["Q8_0", "Q6_K", "Q5_K", "int8-convrot"])
def test_quantise_and_decode(dtype, device, save, run, tmp_path):
    weight = torch.randn(16, 256)
    tool = Convert(save({KEY: weight}), dtype=dtype)
    vk_runtime.statistics.take()
    tool.run(path := tmp_path / f"small{tool.suffixes[0]}", device="vk")
    assert vk_runtime.statistics.take()["gpu"]["reduction"] > 0
    expected = tool.run(path.with_stem("cpu")).error("quantisation error")
    assert error(run(Convert(path, dtype="fp32"), device="vk")[KEY], weight) == pytest.approx(expected, rel=1e-2)


def test_graft(save, agree):
    base, donor = (save({KEY: torch.randn(shape)}) for shape in (SHAPE, (40, 50)))
    agree(Graft(base, donor, key_map=f"{KEY} -> {KEY}"), "linear")


def test_embeddings(save, agree):
    inputs = [save({KEY: torch.randn(rows, 16)}) for rows in (5, 3, 4)]
    agree(EmbeddingMerge(inputs, preset="diverse_sim_medn_rn_dsc_softcb", coalesce=True), "linear")


def test_compare(device, models):
    vk_runtime.statistics.take()
    assert Compare(*models[:2], cwb=True).run(device="vk").document == Compare(*models[:2], cwb=True).run().document
    assert vk_runtime.statistics.take()["gpu"]["reduction"] > 0
