"""LoRAs and quantised files against stock ComfyUI."""

import itertools
import re
from collections import defaultdict

import pytest
import torch

from modelutils import Convert, LoraApply, LoraExtract, LoraMerge, LoraNormalize, LoraResize, ModelUtilsError

from . import stock
from .samples import PEFT, SUFFIXES, close, error, pair, same_bytes

CONV = "lora_unet_input_blocks_1_0_in_layers_2"
LINEAR = "lora_unet_middle_block_1_transformer_blocks_0_ff_net_2"
CLIP_L, CLIP_G = (f"lora_te{number}_text_model_encoder_layers_1_self_attn_k_proj" for number in (1, 2))


def assert_equal(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert (actual[key].double() - value).abs().max() <= tolerance * max(1, value.abs().max()), key


def every_spelling(model):
    """As few LoRAs as hold every root that ComfyUI knows for the model, none with two for one weight."""
    roots = defaultdict(list)
    for root, target in sorted(model.key_map.items()):
        if len(model.shape(root) or ()) > 1 and ".embeddings." not in root:
            roots[target].append(root)
    suffixes = itertools.cycle(SUFFIXES)
    for column in itertools.zip_longest(*roots.values()):
        lora = {}
        for index, root in enumerate(filter(None, column)):
            lora |= pair(root, model.shape(root), 1 + index % 3, [None, 0.5][index % 2], suffixes=next(suffixes))
        yield lora


@pytest.mark.parametrize("family", stock.CONFIGS)
@pytest.mark.slow
def test_every_spelling_applies_and_merges_as_in_comfyui(family, save, run):
    model = stock.model(family)
    loras = list(every_spelling(model))
    base, paths = save(model.checkpoint), [save(lora) for lora in loras]
    strengths = [(-1) ** index * (0.3 + index / 10) for index in range(len(loras))]
    texts = [0.5 - index / 8 for index in range(len(loras))]
    expected = model.patched(*zip(loras, strengths, texts, strict=True))

    applied = run(LoraApply(base, paths, strength=strengths, text_strength=texts))
    assert not applied.report.notes
    assert_equal(applied, expected)
    for known in (None, base):
        merged = run(LoraMerge(paths, strength=strengths, text_strength=texts, base=known))
        assert_equal(model.patched((merged, 1)), expected)


def glora(*shapes):
    return {f"{name}.weight": shape for name, shape in zip(("a1", "a2", "b1", "b2"), shapes, strict=True)}


def variants(root, shape):
    """One layer in each form that LyCORIS and kohya write."""
    out, inner, *kernel = shape
    columns, alpha = torch.Size(shape[1:]).numel(), {"alpha": torch.tensor(1.5)}
    forms = {
        "loha": {"hada_w1_a": (out, 3), "hada_w1_b": (3, columns), "hada_w2_a": (out, 3), "hada_w2_b": (3, columns)},
        "lokr": {"lokr_w1": (4, 2), "lokr_w2": (out // 4, inner // 2, *kernel)},
        "lokr-factored": {
            "lokr_w1_a": (4, 1), "lokr_w1_b": (1, 2), "lokr_w2_a": (out // 4, 3), "lokr_w2_b": (3, columns // 2),
        },
        "oft": {"oft_blocks": (4, out // 4, out // 4)},
        "boft": {"oft_blocks": (3, out // 2, 2, 2), "rescale": (out, *[1] * len(shape[1:]))},
        "glora": glora((inner, 3), (3, inner), (out, 3), (3, *shape[1:])),
        "glora-old": glora((3, columns), (columns, 3), (3, columns), (out, 3)),
        "flat": {"lora_up.weight": (out, 3), "lora_down.weight": (3, columns)},
    }  # fmt: skip
    if kernel:
        tucker = {"w1_a": (3, out), "w1_b": (3, inner), "t1": (3, 3, *kernel)}
        forms["loha-tucker"] = {f"hada_{name.replace('1', n)}": size for n in "12" for name, size in tucker.items()}
        forms["lokr-tucker"] = {
            "lokr_w1": (1, 1), "lokr_w2_a": (3, out), "lokr_w2_b": (3, inner), "lokr_t2": (3, 3, *kernel),
        }  # fmt: skip
        forms["mid"] = {
            "lora_up.weight": (out, 3, 1, 1), "lora_down.weight": (3, inner, 1, 1), "lora_mid.weight": (3, 3, *kernel),
        }  # fmt: skip
    layers = {
        name: {role: torch.randn(size) / 3 for role, size in form.items()} | alpha for name, form in forms.items()
    }
    ones = [1] * len(kernel)
    for name, size in {"rows": (out, 1, *ones), "columns": (1, inner, *ones)}.items():
        for form in ("flat", "lokr", "glora"):
            layers[f"dora-{name}-{form}"] = layers[form] | {"dora_scale": torch.rand(size) + 0.5}
    layers["diff"] = {"diff": torch.randn(shape) / 8, "diff_b": torch.randn(out)}
    layers["set"] = {"set_weight": torch.randn(shape)}
    return {name: {f"{root}.{role}": value for role, value in layer.items()} for name, layer in layers.items()}


@pytest.fixture(scope="module")
def sdxl():
    return stock.model("SDXL")


@pytest.fixture
def small_base(sdxl, save):
    """The checkpoint, cut down to a few layers so that many runs stay quick."""
    kept = re.compile(r"input_blocks\.1\.0\.in_layers|middle_block.*ff\.net\.2|(layers|resblocks)\.1\.")
    return save({key: value for key, value in sdxl.checkpoint.items() if kept.search(key)})


@pytest.mark.parametrize("form", variants(CONV, (8, 8, 3, 3)))
def test_every_form_of_layer_works_in_every_tool(form, sdxl, small_base, save, run):
    roots = (CONV, LINEAR, CLIP_G)
    lora = {key: value for root in roots for key, value in variants(root, sdxl.shape(root)).get(form, {}).items()}
    other = variants(CONV, sdxl.shape(CONV))["flat"] | pair(CLIP_G, sdxl.shape(CLIP_G), 4)
    path, alone = save(lora), sdxl.patched((lora, 0.7))
    together = sdxl.patched((other, -0.5), (lora, 0.7))

    applied = run(LoraApply(small_base, [save(other), path], strength=[-0.5, 0.7]))
    assert_equal(applied, {key: together[key] for key in applied})
    base = small_base if form.startswith(("dora", "set", "oft", "boft", "glora")) else None
    merged = run(LoraMerge([save(other), path], strength=[-0.5, 0.7], base=base))
    assert not [key for key in merged if key.endswith(".alpha")]
    assert_equal(sdxl.patched((merged, 1)), together)
    assert_equal(sdxl.patched((run(LoraResize(path, rank=64)), 0.7)), alone)
    sdxl.patched((run(LoraResize(path, rank=1)), 1))
    if form not in ("diff", "set", "oft", "boft"):
        assert_equal(sdxl.patched((run(LoraNormalize(path, base=small_base)), 0.7)), alone)


@pytest.mark.parametrize("method", ["weighted-sum", "dare", "ties", "cwb", "delta-cwb", "lodestone"])
@pytest.mark.parametrize("rank", [0, 2])
def test_merges_of_fused_and_separate_attention_load(method, rank, save, run):
    flux = stock.model("Flux")
    fused = pair("lora_unet_double_blocks_0_img_attn_qkv", (384, 128), 4, 2.0)
    separate = {}
    for name in ("to_q", "to_v", "add_k_proj"):
        separate |= pair(f"transformer.transformer_blocks.0.attn.{name}", (128, 128), suffixes=PEFT)
    merged = run(LoraMerge([save(separate), save(fused)], method=method, rank=rank))
    assert len({key.split(".lora_")[0].removesuffix(".diff") for key in merged}) == 2
    changed = {key for key, value in flux.patched((merged, 1)).items() if not value.equal(flux.checkpoint[key])}
    assert changed == {f"model.diffusion_model.double_blocks.0.{side}_attn.qkv.weight" for side in ("img", "txt")}


def test_peft_names_that_comfyui_ignores_are_written_so_that_it_does_not(sdxl, save, run):
    name, shape = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q", (64, 64)
    lora = pair(f"unet.{name}", shape, suffixes=PEFT)
    loadable = {key.replace(f"unet.{name}", f"lora_unet_{name.replace('.', '_')}"): v for key, v in lora.items()}
    for tool in (LoraMerge([save(lora)]), LoraResize(save(lora), rank=2)):
        assert_equal(sdxl.patched((run(tool), 1)), sdxl.patched((loadable, 1)))


def test_a_control_lora_widens_the_input_layer(save, run):
    flux = stock.model("Flux")
    control = pair("img_in", (128, 128), suffixes=PEFT) | {
        "img_in.lora_B.bias": torch.randn(128),
        "single_blocks.0.norm.key_norm.scale": torch.randn(128),
    }
    style = pair("lora_unet_img_in", (128, 64))
    stored = {re.sub(r"_norm\.weight$", "_norm.scale", key): value for key, value in flux.checkpoint.items()}
    expected = flux.patched((style, 1), (control, 1))
    applied = run(LoraApply(save(stored), [save(style), save(control)]))
    assert_equal({key.replace("_norm.scale", "_norm.weight"): value for key, value in applied.items()}, expected)
    assert_equal(flux.patched((run(LoraMerge([save(style), save(control)])), 1)), expected)
    assert_equal(flux.patched((run(LoraResize(save(control))), 1)), flux.patched((control, 1)))


@pytest.mark.parametrize(("family", "dora"), [("SDXL", False), ("SDXL", True), ("SD15", False), ("Flux", True)])
def test_an_extracted_lora_turns_the_base_into_the_tuned_model(family, dora, save, run):
    model = stock.model(family)
    lora = {}
    for root in model.key_map:
        shape = model.shape(root)
        if root.startswith(("diffusion_model.", "text_encoders.")) and shape and not root.endswith("_qkv"):
            if len(shape) == 1:
                lora[f"{root}.diff"] = torch.randn(shape)
            elif "token_embedding" not in root:
                lora |= pair(root, shape, 3)
    tuned = model.patched((lora, 0.1))
    rank = 512 if dora else 3  # a DoRA's direction change is not of low rank
    extracted = run(LoraExtract(save(tuned), save(model.checkpoint), rank=rank, dora=dora, include_1d=True))
    assert any(key.endswith(".dora_scale") for key in extracted) == dora
    assert extracted.report.error() < 1e-4
    assert_equal(model.patched((extracted, 1)), tuned)


def test_a_text_encoder_file_takes_its_own_layers_only(sdxl, save, run):
    prefix = "clip_l.transformer."
    encoder = {key.removeprefix(prefix): value for key, value in sdxl.weights.items() if key.startswith(prefix)}
    lora = pair(CLIP_L, (32, 32)) | pair(CLIP_G, (32, 32)) | pair(LINEAR, sdxl.shape(LINEAR))
    applied, key = run(LoraApply(save(encoder), [save(lora)])), "text_model.encoder.layers.1.self_attn.k_proj.weight"
    close(applied[key], sdxl.patched((lora, 1))[f"conditioner.embedders.0.transformer.{key}"])
    assert list(applied.report.notes.values()) == [{CLIP_G, LINEAR}]


def loaded_weights(path):
    """The weights of a diffusion model as ComfyUI loads and decodes them, and the formats that it saw."""
    model = stock.comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float32}).model.diffusion_model
    modules = {name: module for name, module in model.named_modules() if getattr(module, "weight", None) is not None}
    weights = {f"{name}.weight": module.weight.dequantize().float() for name, module in modules.items()}
    return weights, {getattr(module, "quant_format", None) for module in modules.values()}


@pytest.mark.parametrize(
    ("dtype", "name", "bound"),
    [
        ("fp8", "float8_e4m3fn", 0.03),
        ("fp8-e5m2", "float8_e5m2", 0.06),
        ("int8", "int8_tensorwise", 0.01),
        ("int8-convrot", "int8_tensorwise", 0.01),
    ],
)
def test_comfyui_loads_quantised_files_and_those_baked_into(dtype, name, bound, save, run):
    flux, prefix, key = stock.model("Flux"), "model.diffusion_model.", "single_blocks.0.linear1.weight"
    small = run(Convert(save(flux.checkpoint), dtype=dtype))
    weights, formats = loaded_weights(small.path)
    assert formats == {name, None}
    assert max(error(value, flux.checkpoint[prefix + key]) for key, value in weights.items()) < bound
    assert bound / 2 < small.report.error("quantisation error") < bound
    decoded = run(Convert(small.path, dtype="fp32"))
    assert decoded.keys() == flux.checkpoint.keys()
    close(decoded[prefix + key], weights[key], 1e-6)

    lora = pair("lora_unet_single_blocks_0_linear1", weights[key].shape, 4)
    with pytest.raises(ModelUtilsError, match="--requantize"):
        run(LoraApply(small.path, [save(lora)]))
    baked = run(LoraApply(small.path, [save(lora)], strength=0.003, requantize=True))
    wanted = 0.003 * lora["lora_unet_single_blocks_0_linear1.lora_up.weight"] @ next(iter(lora.values()))
    after = loaded_weights(baked.path)[0][key]
    assert baked.report.error("requantisation error") == pytest.approx(error(after, weights[key] + wanted), rel=1e-2)
    # The change is far below one step, and yet survives.
    assert ((after - weights[key]) * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.1)
    same_bytes(baked[prefix + "single_blocks.0.linear2.weight"], small[prefix + "single_blocks.0.linear2.weight"])


def test_comfyui_decodes_every_quantised_layer(save, run):
    for family in ("SD15", "Flux", "HunyuanVideo", "SD3", "PixArtAlpha", "AuraFlow", "ZImage", "Krea2", "QwenImage"):
        model, prefix = stock.model(family), "model.diffusion_model."
        small = run(Convert(save(model.checkpoint), dtype="int8"))
        config = type(model.config)(stock.CONFIGS[family])
        config.set_inference_dtype(torch.float32, None)
        config.quant_config = stock.comfy.utils.detect_layer_quantization(small, prefix)
        loaded = config.get_model({}, device=stock.CPU).load_model_weights(dict(small), prefix).diffusion_model
        for key in small.report.counts["quantised"]:
            weight = loaded.get_submodule(key.removeprefix(prefix).removesuffix(".weight")).weight
            assert error(weight.dequantize(), model.checkpoint[key]) < 0.02, key


def test_rotated_int8_is_decoded_as_comfy_kitchen_does(save, run):
    flux, layer = stock.model("Flux"), "model.diffusion_model.single_blocks.0.linear1"
    settings = b'{"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 64}'
    rotated = run(Convert(save(flux.checkpoint), dtype="int8"))
    path = save(rotated | {f"{layer}.comfy_quant": torch.tensor(list(settings), dtype=torch.uint8)})
    expected = loaded_weights(path)[0]["single_blocks.0.linear1.weight"]
    assert error(expected, flux.checkpoint[f"{layer}.weight"]) > 1
    close(run(Convert(path, dtype="fp32"))[f"{layer}.weight"], expected)
