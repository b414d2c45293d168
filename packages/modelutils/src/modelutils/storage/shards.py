"""Which files make up a model: one, the shards of an index, or those of a Diffusers or PEFT folder."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from modelutils.errors import ModelUtilsError, some

PIPELINE_INDEX = "model_index.json"
_SHARD = re.compile(r"(?P<model>.*)-\d{5}-of-(?P<count>\d{5})(?P<end>(\.\w+)?\.safetensors)")
_JSON_LIMIT = 100_000_000
_DENOISERS = ("unet", "transformer")


class Shards(NamedTuple):
    prefixes: dict[Path, str]  # what goes before the keys of each file
    listed: tuple[str, ...] = ()  # the keys that an index promises


def find(path: Path) -> Shards:
    """Any shard stands for all of its model's, and a folder for the one model or the pipeline in it."""
    if not path.exists():
        raise ModelUtilsError(f"{path} does not exist")
    if path.name == PIPELINE_INDEX:
        return _pipeline(path.parent)
    if path.is_dir():
        return _pipeline(path) if (path / PIPELINE_INDEX).exists() else find(_model_in(path))
    if not path.is_file():
        raise ModelUtilsError(f"{path} is not a file")
    if re.search(r"\.index(\.\w+)?\.json$|^index\.json$", path.name):
        return _indexed(path)
    if shard := _SHARD.fullmatch(path.name):
        names = (f"{shard['model']}-{n + 1:05}-of-{shard['count']}{shard['end']}" for n in range(int(shard["count"])))
        return Shards(_present(path, {path.name, *names}))
    return Shards({path: ""})


def adapter_config(path: Path) -> Path | None:
    """The settings that PEFT saves beside an adapter's weights."""
    config = path.with_name("adapter_config.json")
    return config if config.is_file() else None


def json_table(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _JSON_LIMIT:
            raise ValueError("it is over the limit of 100 MB")
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelUtilsError(f"{path} is not a JSON table: {error}") from None


def _indexed(index: Path) -> Shards:
    homes = json_table(index).get("weight_map")
    if not (isinstance(homes, dict) and homes and all(isinstance(name, str) for name in homes.values())):
        raise ModelUtilsError(f"{index} has no weight_map that lists its shards")
    names = set(homes.values())
    if strays := [name for name in names if not name or name != os.path.basename(name)]:
        raise ModelUtilsError(f"{index} lists shards outside its own folder: {some(strays)}")
    return Shards(_present(index, names), tuple(homes))


def _present(part: Path, names: set[str]) -> dict[Path, str]:
    if missing := sorted(name for name in names if not (part.parent / name).is_file()):
        raise ModelUtilsError(f"{part} belongs to a model in {len(names)} shards; download the rest: {some(missing)}")
    return {part.parent / name: "" for name in sorted(names)}


def _model_in(folder: Path) -> Path:
    """A file of the folder's one model. `x.safetensors` is preferred to its variants, such as `x.fp16.safetensors`."""
    models: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*.safetensors")):
        shard = _SHARD.fullmatch(path.name)
        models.setdefault((shard["model"] + shard["end"] if shard else path.name).removesuffix(".safetensors"), path)
    chosen = [path for name, path in models.items() if name.rpartition(".")[0] not in models]
    if len(chosen) != 1:
        held = f"several models ({some([path.name for path in chosen])}); name one" if chosen else "no safetensors file"
        raise ModelUtilsError(f"{folder} is not a file, and holds {held}")
    return chosen[0]


def _pipeline(folder: Path) -> Shards:
    """The parts go where ComfyUI's checkpoints have them, and keep Diffusers' names within."""
    parts = [name for name, kind in json_table(folder / PIPELINE_INDEX).items() if isinstance(kind, list) and any(kind)]
    denoisers = [name for name in parts if name.startswith(_DENOISERS)]
    if len(denoisers) != 1:
        raise ModelUtilsError(
            f"{folder} has {len(denoisers)} diffusion models; name the folder of one part, such as transformer"
        )
    prefixes = {denoisers[0]: "model.diffusion_model."}
    prefixes |= {name: f"text_encoders.{name}.transformer." for name in parts if name.startswith("text_encoder")}
    prefixes |= {name: "vae." for name in parts if name == "vae"}
    present = {part.name: part for part in folder.iterdir() if part.is_dir() and any(part.glob("*.safetensors"))}
    if denoisers[0] not in present:
        raise ModelUtilsError(f"{folder / denoisers[0]} holds no safetensors file")
    return Shards(
        {
            file: prefix
            for name, prefix in prefixes.items()
            if name in present  # people often download only the parts that they need
            for file in find(_model_in(present[name])).prefixes
        }
    )
