"""Makes a node of each tool, for each kind of file that it applies to."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
from comfy_api.latest import ComfyExtension, io, ui

from modelutils import TOOLS, ModelUtilsError, Tool
from modelutils.nodes import artifact_paths
from modelutils.tools.options import Choice, File, Files, Flag, Lines, Number, PerInput
from modelutils.tools.tool import Declared, declared

SLOTS = range(1, 9)  # a list of files becomes this many widgets
NONE = "none"
_KINDS = {
    "checkpoints": "Checkpoint",
    "diffusion_models": "Diffusion Model",
    "text_encoders": "Text Encoder",
    "loras": "LoRA",
    "embeddings": "Embedding",
}
_generations: dict[Path, int] = {}
_counter = itertools.count(1)


def _slot(name: str, number: int) -> str:
    return f"{name.removesuffix('s')}_{number}"


@dataclass(frozen=True)
class Node:
    tool: type[Tool]
    category: str

    @property
    def id(self) -> str:
        return f"ModelUtils{self.tool.__name__}" + _KINDS[self.category].replace(" ", "") * (
            len(self.tool.categories) > 1
        )

    def schema(self) -> io.Schema:
        outputs = [io.String.Output("report", tooltip="What was done, and any error that remains.")]
        if not self.tool.analysis:
            outputs.insert(0, io.AnyType.Output("name", tooltip="Connect this to a loader's file name."))
        return io.Schema(
            node_id=self.id,
            display_name=self.tool.title.format(_KINDS[self.category]) + " (files)",
            category=f"modelutils/{_KINDS[self.category]}",
            description=self.tool.__doc__,
            inputs=list(self._inputs()),
            outputs=outputs,
            is_output_node=True,
        )

    def _inputs(self) -> Iterator[io.Input]:
        entries = declared(self.tool)
        for entry in entries:
            if isinstance(entry.option, Files):
                yield from self._slots(entry, [other for other in entries if isinstance(other.option, PerInput)])
            elif entry.positional:
                yield self._widget(entry)
        if not self.tool.analysis:
            tooltip = f"The file to write in models/{self._destination}. May include subfolders."
            yield io.String.Input("output_name", default=self._default_name, optional=True, tooltip=tooltip)
            yield io.Boolean.Input("overwrite", default=False, optional=True, tooltip="Replace the file if it exists.")
        yield from (self._widget(e) for e in entries if not e.positional and not isinstance(e.option, PerInput))
        tooltip = "Where to compute. gpu is the device that ComfyUI samples on."
        yield io.Combo.Input("device", ["cpu", "gpu"], default="cpu", optional=True, tooltip=tooltip, advanced=True)

    def _slots(self, files: Declared, numbers: list[Declared]) -> Iterator[io.Input]:
        for slot in SLOTS:
            for name, option, _, _ in (files, *numbers):
                default = 1.0 if name == "strength" else MISSING if slot == 1 and name == files.name else None
                yield self._widget(Declared(_slot(name, slot), replace(option, advanced=slot > 2), default, False))

    def _widget(self, entry: Declared) -> io.Input:
        name, option, default, _ = entry
        common = {"tooltip": option.help, "optional": default is not MISSING, "advanced": option.advanced}
        match option:
            case File():
                names = artifact_paths.input_names(self._folders(option))
                return io.Combo.Input(name, names if default is MISSING else [NONE, *names], **common)
            case Choice():
                return io.Combo.Input(name, list(option.choices), default=default, **common)
            case Flag():
                return io.Boolean.Input(name, default=default, **common)
            case Number(whole=True):
                bounds = {"min": int(option.low), "max": int(option.high)}
                return io.Int.Input(name, default=default, control_after_generate=False, **bounds, **common)
            case Number() if default is not None:
                return io.Float.Input(
                    name, default=default, min=option.low, max=option.high, step=0.01, round=False, **common
                )
        # A number that may stay unset is text too, since a number widget cannot be empty.
        return io.String.Input(name, default="", multiline=isinstance(option, Lines), **common)

    def _folders(self, option: File) -> list[str]:
        return list(dict.fromkeys(folder or self.category for folder in option.folders))

    @property
    def _destination(self) -> str:
        return self.tool.output_category or self.category

    @property
    def _default_name(self) -> str:
        return self.tool.command.replace(" ", "_")

    def _output(self, values: dict[str, Any]) -> tuple[Path, str]:
        return artifact_paths.output_path(self._destination, values.get("output_name", self._default_name))

    def _options(self, values: dict[str, Any]) -> dict[str, Any]:
        """The tool's options, from the values of the widgets."""
        given = {name: value for name, value in values.items() if value not in (None, "", NONE)}
        options: dict[str, Any] = {}
        used: list[int] = []
        for name, option, _, _ in declared(self.tool):
            if isinstance(option, Files):
                used = [slot for slot in SLOTS if _slot(name, slot) in given]
                options[name] = [artifact_paths.input_path(self._folders(option), given[_slot(name, n)]) for n in used]
            elif isinstance(option, PerInput):
                options[name] = [given.get(_slot(name, n), given.get(_slot("strength", n), 1.0)) for n in used]
            elif name in given and isinstance(option, File):
                options[name] = artifact_paths.input_path(self._folders(option), given[name])
            elif name in given:
                options[name] = given[name]
        return options

    def execute(self, **values: Any) -> io.NodeOutput:
        path, name = None, None
        if not self.tool.analysis:
            path, name = self._output(values)
        bar = comfy.utils.ProgressBar(1)

        def progress(done: int, total: int) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            bar.update_absolute(done, max(total, 1))

        device = str(comfy.model_management.get_torch_device()) if values.get("device") == "gpu" else "cpu"
        tool = self.tool(**self._options(values))
        report = str(tool.run(path, overwrite=values.get("overwrite", False), device=device, progress=progress))
        if name is None:
            return io.NodeOutput(report, ui=ui.PreviewText(report))
        report = report.replace(str(path), name)
        return io.NodeOutput(name, report, ui=ui.PreviewText(report))

    def fingerprint(self, **values: Any) -> list[object]:
        """Changes when an input file does, or when the output has been deleted: then the node must run again."""
        marks: list[object] = []
        with suppress(ModelUtilsError, AttributeError):  # `execute` reports these, or the value is a link
            for value in self._options(values).values():
                paths = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, Path)]
                marks += [(path.stat().st_mtime_ns, path.stat().st_size) for path in paths]
            path, _ = self._output(values)
            if not path.exists():
                _generations[path] = next(_counter)
            marks.append(_generations.get(path))
        return marks

    def build(self) -> type[io.ComfyNode]:
        methods = {
            "define_schema": classmethod(lambda cls: self.schema()),
            "execute": classmethod(lambda cls, **values: self.execute(**values)),
            "fingerprint_inputs": classmethod(lambda cls, **values: self.fingerprint(**values)),
        }
        return type(self.id, (io.ComfyNode,), methods)


class ModelUtilsExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [Node(tool, category).build() for tool in TOOLS for category in tool.categories]


async def comfy_entrypoint() -> ComfyExtension:
    return ModelUtilsExtension()
