"""Files that are not what they claim, and seeded fuzzing of everything that is parsed."""

import contextlib
import io
import json
import os

import pytest
import safetensors
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from safetensors.torch import save as serialise

from modelutils import (
    Compare,
    Convert,
    Inspect,
    LoraApply,
    LoraExtract,
    LoraMerge,
    LoraResize,
    Merge,
    ModelUtilsError,
    patterns,
)
from modelutils.lora import keys
from modelutils.storage.source import Source

from .samples import ROOT, SUFFIXES, pair

GOOD = serialise({"a": torch.ones(4), "b": torch.ones(2, 3).half()}, {"k": "v"})
ENTRY = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}


def fuzz(examples):
    checks = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=checks)


def framed(header, data=4):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data)


def pickled(**options):
    torch.save({"a": torch.ones(1)}, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


BAD = {
    "is empty": b"",
    "is truncated:": GOOD[:-1],
    "truncated inside its header": GOOD[:30],
    "is corrupt:": GOOD + b"\0",
    "an HTML page": b"\n<!DOCTYPE html><html>Sign in</html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "a pickle checkpoint": pickled(),
    "pickle checkpoint": pickled(_use_new_zipfile_serialization=False),
    "GGUF": b"GGUF\3\0\0\0" + bytes(20),
    "not a safetensors file": b'{"error": "Unauthorized"}',
    "corrupt header": framed('{"a": '),
    "while decoding a JSON array": framed('{"a": ' + "[" * 100_000),
    "appears twice": framed(f'{{"a": {json.dumps(ENTRY)}, "a": {json.dumps(ENTRY)}}}'),
    "overlaps": framed({"a": ENTRY, "b": ENTRY}),
    "do not fit its shape": framed({"a": ENTRY | {"shape": [2]}}),
    "offsets of a": framed({"a": ENTRY | {"data_offsets": [-4, 0]}}),
    "F6_E2M3": framed({"a": ENTRY | {"dtype": "F6_E2M3"}}),
    "table of strings": framed({"a": ENTRY, "__metadata__": {"k": 1}}),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_named_before_any_work(message, save, tmp_path):
    good, bad = save({"a": torch.ones(4)}), tmp_path / "bad.safetensors"
    bad.write_bytes(BAD[message])
    with pytest.raises(ModelUtilsError, match=rf"bad\.safetensors .*{message}"):
        Merge(good, bad).run(tmp_path / "out.safetensors", progress=lambda *_: pytest.fail("work began"))
    assert set(tmp_path.iterdir()) == {good, bad}


def test_a_header_over_100_mb(tmp_path):
    path = tmp_path / "huge.safetensors"
    path.write_bytes((100_000_001).to_bytes(8, "little") + b'{"a')
    os.truncate(path, 100_000_100)
    with pytest.raises(ModelUtilsError, match="limit of 100 MB"):
        Inspect(path).run()


def test_paths_that_are_not_files(tmp_path):
    for path, message in {tmp_path: "is not a file", tmp_path / "absent": "does not exist"}.items():
        with pytest.raises(ModelUtilsError, match=message):
            Inspect(path).run()


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "float8_e5m2"])
def test_one_value_that_is_not_finite_is_an_error_that_names_its_tensor(value, dtype, save, tmp_path):
    key, sound = "blocks.0.proj.weight", torch.ones(12, 10)
    sound[0, :2] = torch.tensor([-57344, 57344])  # the largest of e5m2
    spoilt = sound.clone()
    spoilt[-1, -1] = value
    good, bad = (save({key: weight.to(getattr(torch, dtype)), "other": [1.0]}) for weight in (sound, spoilt))
    tools = [
        Merge(good, bad, mode="enhanced-dare"),
        LoraExtract(bad, good),
        Convert(bad, dtype="bf16" if dtype == "float16" else "fp16"),
    ]
    for tool in [*tools, LoraApply(bad, [save(pair())], requantize=True), Compare(good, bad)]:
        with pytest.raises(ModelUtilsError, match=f"{key} in {bad.name} holds NaN or infinity"):
            tool.run(None if tool.analysis else tmp_path / "out.safetensors")
    Merge(good, bad, exclude="proj").run(tmp_path / "out.safetensors")
    Compare(good, good).run()


def test_a_nan_in_a_lora_is_an_error_and_one_in_a_noise_schedule_is_not(save, run):
    lora = pair(dtype=torch.float8_e4m3fn)
    lora[f"{ROOT}.lora_up.weight"][0, 0] = torch.nan
    for tool in (LoraMerge([save(lora)]), LoraResize(save(lora))):
        with pytest.raises(ModelUtilsError, match=r"lora_up\.weight in .* holds NaN"):
            run(tool)
    model = save({"w": [1.0], "sqrt_recip_alphas_cumprod": [torch.inf], "model_ema.num_updates": torch.inf})
    assert run(Merge(model, model))["model_ema.num_updates"] == torch.inf and not Compare(model, model).run().notes


@pytest.mark.parametrize("pattern", [r"(\w+\.?)+bias", r"(\w|\w\w|\.)+\1bias", r"((x{999}){999}){999}"])
def test_a_pattern_that_backtracks_without_end_is_answered_or_refused(pattern, save, run, monkeypatch):
    monkeypatch.setattr(patterns, "_PATIENCE", 0.2)
    layer = "model.diffusion_model.output_blocks.0.1.transformer_blocks.0.attn1.to_out.0"
    path = save({f"{layer}.weight": [1.0], f"{layer}.bias": [1.0]})
    try:
        assert f"{layer}.weight" in run(Merge(path, path, discard=pattern))
    except ModelUtilsError as error:
        assert "takes too long" in str(error) or "repeats too often" in str(error)


def accepted_only_if_safetensors_reads_the_same(data, path):
    path.write_bytes(data)
    with contextlib.suppress(ModelUtilsError):
        source = Source(path)
        ours, theirs = source.read(list(source.specs)), dict(safetensors.deserialize(data))
        assert {key: bytes(value.flatten().view(torch.uint8).tolist()) for key, value in ours.items()} == {
            key: bytes(value["data"]) for key, value in theirs.items()
        }


@fuzz(300)
@given(st.integers(0, len(GOOD)), st.integers(0, 3), st.binary(max_size=3) | st.sampled_from([b"0", b"1", b"-", b" "]))
def test_fuzzed_header_bytes(tmp_path, position, removed, inserted):
    accepted_only_if_safetensors_reads_the_same(GOOD[:position] + inserted + GOOD[position + removed :], tmp_path / "f")


VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 2, 4, -1, 2**47, 2**70, 4.0, "F32", "U8", "F4", "\ud800"]),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.text(max_size=1), items, max_size=1),
    max_leaves=4,
)


@fuzz(300)
@given(st.dictionaries(st.sampled_from(list(ENTRY)), VALUES), st.none() | VALUES, st.sampled_from([0, 4]))
def test_fuzzed_header_values(tmp_path, changes, metadata, size):
    header = {"a": ENTRY | changes, "__metadata__": metadata}
    accepted_only_if_safetensors_reads_the_same(framed(header, size), tmp_path / "f")


ROOTS = ["lora_unet_a", "diffusion_model.a", "a", "transformer.transformer_blocks.0.attn.to_k", "lora_te2_", "", "."]
ROLES = [".alpha", ".dora_scale", ".lora_mid.weight", ".reshape_weight", ".diff", ".diff_b", ".set_weight", ".x"]
FORMS = [*SUFFIXES, (".lokr_w1", ".lokr_w2"), (".lokr_w1", ".lokr_w2_a", ".lokr_w2_b", ".lokr_t2"), ()]
FORMS += [tuple(f".hada_w{n}_{side}" for n in "12" for side in "ab")]
FORMS += [(".oft_blocks",), tuple(f".{name}.weight" for name in ("a1", "a2", "b1", "b2"))]
ROLES += [".lora_magnitude_vector", ".rescale"]
SHAPES = st.sampled_from(
    [(2, 2)] * 9 + [(), (1,), (2,), (1, 1), (2, 1), (1, 2), (0, 2), (2, 2, 1, 1), (2, 2, 3), (1, 2, 2)]
)


@st.composite
def loras(draw):
    tensors = {}
    for root in draw(st.lists(st.sampled_from(ROOTS), min_size=1, max_size=2)):
        for suffix in [*draw(st.sampled_from(FORMS)), *draw(st.lists(st.sampled_from(ROLES), max_size=2))]:
            tensors[root + suffix] = torch.ones(draw(SHAPES) if suffix != ".alpha" or draw(st.booleans()) else ())
    return tensors


@fuzz(150)
@given(loras(), loras())
def test_fuzzed_keys_are_used_reported_or_refused(save, tmp_path, first, second):
    one, two = save(first), save(second)
    with contextlib.suppress(ModelUtilsError):
        lora = keys.parse(Source(one))
        assert sorted([*(ref.key for patch in lora.patches for ref in patch.parts.values()), *lora.ignored]) == sorted(
            first
        )
    base = save(
        {"a.weight": torch.ones(2, 2), "a.bias": torch.ones(2), "double_blocks.0.img_attn.qkv.weight": torch.ones(6, 2)}
    )
    merges = [LoraMerge([one, two]), LoraMerge([one, two], method="cwb", base=base)]
    for tool in [*merges, LoraApply(base, [one, two]), LoraResize(one, rank=1)]:
        with contextlib.suppress(ModelUtilsError):
            tool.run(tmp_path / "out.safetensors", overwrite=True)
            assert load_file(tmp_path / "out.safetensors")
    for tool in (Inspect(one), Compare(one, two, cwb=True)):
        with contextlib.suppress(ModelUtilsError):
            tool.run()


PIECES = [
    "(",
    ")",
    "(a)",
    "(.)",
    " ",
    "\n",
    "#",
    ":",
    ",",
    "=",
    "alpha",
    "a",
    "b",
    "1",
    ".5",
    "-",
    "e9",
    "*",
    "[",
    "\\",
    "é",
]


@fuzz(400)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.sampled_from(["", "(a) a:"]), st.booleans())
def test_fuzzed_rules_are_obeyed_or_refused(tmp_path, text, start, glob):
    path = tmp_path / "model.safetensors"
    path.write_bytes(GOOD)
    with contextlib.suppress(ModelUtilsError):
        tool = Merge(path, path, rules=start + text, glob=glob)
        tool.run(dry_run=True)
        assert all(line.startswith("(") and any(mark in line for mark in ":=") for line in tool.rules)
    with contextlib.suppress(ModelUtilsError):
        Merge(path, path, exclude=text, glob=glob).run(dry_run=True)
