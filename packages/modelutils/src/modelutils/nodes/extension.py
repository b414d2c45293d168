"""Makes a node of each tool, for each kind of file that it applies to."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
import nodes
from comfy_api.latest import ComfyExtension, io

from modelutils import TOOLS, ModelUtilsError, Report, Tool
from modelutils.nodes import artifact_paths, freshness
from modelutils.nodes.widgets import Widgets, in_node_terms

_KINDS = {
    "checkpoints": "Checkpoint",
    "diffusion_models": "Diffusion Model",
    "text_encoders": "Text Encoder",
    "loras": "LoRA",
    "embeddings": "Embedding",
}


@dataclass(frozen=True)
class Node:
    tool: type[Tool]
    category: str

    @property
    def id(self) -> str:
        return f"ModelUtils{self.tool.__name__}" + _KINDS[self.category].replace(" ", "") * (
            len(self.tool.categories) > 1
        )

    @property
    def _widgets(self) -> Widgets:
        return Widgets(self.tool, self.category)

    def schema(self) -> io.Schema:
        outputs = [io.String.Output("report", tooltip="What was done, and any error that remains.")]
        if not self.tool.analysis:
            outputs.insert(0, io.AnyType.Output("name", tooltip="Connect this to a loader's file name."))
        return io.Schema(
            node_id=self.id,
            display_name=self.tool.title.format(_KINDS[self.category]) + " (files)",
            category=f"modelutils/{_KINDS[self.category]}",
            description=self.tool.__doc__,
            inputs=list(self._widgets.inputs()),
            outputs=outputs,
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    def execute(self, number: str, values: dict[str, Any]) -> io.NodeOutput:
        try:
            tool = self.tool(**self._widgets.options(values))
            recipe = tool.recipe()
            if tool.analysis:
                report, outputs, written = _run(tool, None, values), [], []
            else:
                path, name = self._output(tool, values)
                report, outputs, written = _make(tool, recipe, path, name, values), [name], [path]
        except ModelUtilsError as error:
            raise ModelUtilsError(in_node_terms(str(error))) from None
        freshness.record((self.id, number), recipe, [*tool.inputs, *written])
        lines = [in_node_terms(line) for line in report.summary()]
        text = "\n".join(filter(None, [report.document, report.headline, *(f"  {line}" for line in lines)]))
        shown = {"headline": report.headline or report.title, "lines": lines, "listing": report.listing}
        page = shown | {"tables": report.tables, "written": [str(path.stat().st_mtime_ns) for path in written]}
        return io.NodeOutput(*outputs, text, ui={"text": [text], "modelutils": [page]})

    def _output(self, tool: Tool, values: dict[str, Any]) -> tuple[Path, str]:
        suffix = tool.suffixes[0]
        category = "diffusion_models" if suffix == ".gguf" else tool.output_category or self.category
        return artifact_paths.output_path(category, values.get("output_name", self._widgets.default_name), suffix)

    def fingerprint(self, number: str, values: dict[str, Any]) -> int:
        return freshness.fingerprint((self.id, number), json.dumps(values, sort_keys=True, default=str))

    def build(self) -> type[io.ComfyNode]:
        methods = {
            "define_schema": classmethod(lambda cls: self.schema()),
            "execute": classmethod(lambda cls, **values: self.execute(cls.hidden.unique_id, values)),
            "fingerprint_inputs": classmethod(lambda cls, **values: self.fingerprint(cls.hidden.unique_id, values)),
        }
        return type(self.id, (io.ComfyNode,), methods)


def _make(tool: Tool, recipe: str, path: Path, name: str, values: dict[str, Any]) -> Report:
    if freshness.was_made_by(recipe, path):
        report = Report(f"Reused {name}, which was made from the same inputs and options.")
    else:
        report = _run(tool, path, values, recipe)
        report.headline = report.headline.replace(str(path), name)
    freshness.forget_lora(path, set(nodes.NODE_CLASS_MAPPINGS.values()))
    return report


def _run(tool: Tool, path: Path | None, values: dict[str, Any], recipe: str = "") -> Report:
    bar = comfy.utils.ProgressBar(1)

    def progress(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, max(total, 1))

    device = str(comfy.model_management.get_torch_device()) if values.get("device") == "gpu" else "cpu"
    return tool.run(path, overwrite=values.get("overwrite", False), device=device, progress=progress, recipe=recipe)


class ModelUtilsExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [Node(tool, category).build() for tool in TOOLS for category in tool.categories]


async def comfy_entrypoint() -> ComfyExtension:
    return ModelUtilsExtension()
