"""Reads a model's tensors, from safetensors files through unifiedefficientloader (UEL), with a true bound on memory."""

import functools
import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from unifiedefficientloader import UnifiedSafetensorsLoader

from modelutils.errors import ModelUtilsError, some
from modelutils.storage import shards
from modelutils.storage.header import Spec, check_header

ADAPTER_CONFIG = "lora_adapter_metadata"  # where Diffusers keeps PEFT's settings inside a file
PROVENANCE = "modelutils"

# A UEL stream reads a dozen tensors ahead whatever it is told, and its threads block for ever if it is abandoned with
# a full queue. So a stream is asked only for what is needed now, and never for more than its queue holds.
_KEYS_PER_STREAM = 7


class _File(Protocol):
    metadata: dict[str, str]
    specs: dict[str, Spec]
    blocks: dict[str, tuple[str, tuple[int, ...]]]

    def read(self, keys: Sequence[str], into: list[Tensor], pin: bool) -> None: ...
    def release(self, key: str) -> None: ...
    def close(self) -> None: ...


class _SafetensorsFile:
    def __init__(self, path: Path) -> None:
        check_header(path)
        self._loader = loader = UnifiedSafetensorsLoader(str(path), low_memory=True)
        self.metadata: dict[str, str] = dict(loader.metadata() or {})
        keys = loader.keys()
        self.specs = {key: Spec(loader.get_dtype(key), loader.get_shape(key)) for key in keys}
        self.blocks: dict[str, tuple[str, tuple[int, ...]]] = {}

    def read(self, keys: Sequence[str], into: list[Tensor], pin: bool) -> None:
        for start in range(0, len(keys), _KEYS_PER_STREAM):
            self._stream(keys[start : start + _KEYS_PER_STREAM], into, pin)

    def release(self, key: str) -> None:
        self._loader.mark_processed(key)

    def close(self) -> None:
        self._loader.close()

    def _stream(self, keys: Sequence[str], into: list[Tensor], pin: bool) -> None:
        producers: list[threading.Thread] = []

        def requests() -> Iterator[str]:
            producers.append(threading.current_thread())  # UEL never joins the thread that runs this
            yield from keys

        try:
            stream = self._loader.async_stream(requests(), batch_size=1, prefetch_batches=1, pin_memory=pin)
            with closing(stream):
                for batch in stream:
                    into.extend(tensor for _, tensor in batch)
        finally:
            for producer in producers:
                producer.join()


def _open(path: Path) -> _File:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":  # as the length of a header, that would be over the limit
            return _SafetensorsFile(path)
    from modelutils.storage.gguf_file import GGUFFile

    return GGUFFile(path)


def version(path: Path) -> tuple[int, int]:
    """Changes whenever the file does."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def files_of(path: Path) -> list[Path]:
    """Every file that bears on what is read from this path."""
    found = list(shards.find(path).prefixes)
    return [*found, *filter(None, [shards.adapter_config(found[0])])]


class Source:
    """A checked input, in one file or many: its header, and the cursor through which its tensors are read."""

    def __init__(self, path: Path) -> None:
        found = shards.find(path)
        self.path = path
        self.name = (path.resolve().parent if path.name == shards.PIPELINE_INDEX else path).name or path.resolve().name
        self.is_pipeline = any(found.prefixes.values())
        self.metadata: dict[str, str] = {}
        self.specs: dict[str, Spec] = {}
        self.blocks: dict[str, tuple[str, tuple[int, ...]]] = {}  # the type and true shape of GGUF's packed tensors
        self._versions = {file: (file.stat().st_ino, version(file)) for file in found.prefixes}
        self._files: dict[Path, _File] = {}
        self._homes: dict[str, tuple[Path, str]] = {}
        try:
            for file, prefix in found.prefixes.items():
                self._add(file, prefix)
            if absent := [key for key in found.listed if key not in self.specs]:
                raise ModelUtilsError(f"{path} lists tensors that its shards lack: {some(absent)}; download it again")
            self._adopt_adapter_config()
        except BaseException:
            self.close()
            raise

    @property
    def files(self) -> list[Path]:
        return list(self._files)

    @functools.cached_property
    def dtypes(self) -> set[torch.dtype]:
        return {spec.dtype for spec in self.specs.values()}

    @property
    def is_gguf(self) -> bool:
        return not isinstance(self._files[self.files[0]], _SafetensorsFile)

    def read(self, keys: Sequence[str], *, pin: bool = False) -> dict[str, Tensor]:
        """Reads the tensors of one work unit. The caller must `release` them."""
        wanted: dict[Path, list[str]] = defaultdict(list)
        for path, stored in map(self._homes.__getitem__, keys):
            wanted[path].append(stored)
        tensors: dict[Path, list[Tensor]] = {path: [] for path in wanted}
        try:
            for path, names in wanted.items():
                self._files[path].read(names, tensors[path], pin)
                if (path.stat().st_ino, version(path)) != self._versions[path]:  # it is reopened for every read
                    raise ModelUtilsError(f"{path} changed while it was being read")
        except BaseException:
            for path, names in wanted.items():
                for stored in names[: len(tensors[path])]:
                    self._files[path].release(stored)
            tensors.clear()
            raise
        return {key: tensors[self._homes[key][0]].pop(0) for key in keys}

    def release(self, keys: Sequence[str]) -> None:
        for path, stored in map(self._homes.__getitem__, keys):
            self._files[path].release(stored)

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _add(self, path: Path, prefix: str) -> None:
        file = self._files[path] = _open(path)
        if twice := [key for key in file.specs if prefix + key in self.specs]:
            raise ModelUtilsError(f"{path} repeats {some(twice)} of another shard; they are of different models")
        self.metadata = file.metadata | self.metadata
        self.specs |= {prefix + key: spec for key, spec in file.specs.items()}
        self.blocks |= file.blocks
        self._homes |= {prefix + key: (path, key) for key in file.specs}

    def _adopt_adapter_config(self) -> None:
        """As metadata, the settings follow the adapter into whatever is made of it."""
        first = self.files[0]
        config = shards.adapter_config(first)
        named = first.name.startswith(("adapter_model", "pytorch_lora_weights"))
        renamed = all(key.startswith("base_model.model.") for key in self.specs)
        if not config or not (named or renamed) or self.metadata.keys() & {ADAPTER_CONFIG, PROVENANCE}:
            return
        settings = shards.json_table(config)
        # The folder may hold other people's adapters too.
        if named or any(spec.shape[:1] == (settings.get("r"),) for spec in self.specs.values()):
            kept = ("r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "use_dora", "target_modules")
            self.metadata[ADAPTER_CONFIG] = json.dumps({name: settings[name] for name in kept if name in settings})


class Ref(NamedTuple):
    """A tensor that has not been read yet."""

    source: Source
    key: str

    @property
    def spec(self) -> Spec:
        return self.source.specs[self.key]

    def __str__(self) -> str:
        return f"{self.key} in {self.source.name}"


Tensors = dict[Ref, Tensor]
