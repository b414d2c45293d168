"""A tool's options as a node's widgets, and back. `web/modelutils.js` reads what stands under `modelutils` in each."""

import re
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, replace
from typing import Any

from comfy_api.latest import io

from modelutils import TOOLS, Tool
from modelutils.nodes import artifact_paths
from modelutils.tools.options import Choice, File, Files, Flag, Lines, Number, PerInput, Variants
from modelutils.tools.tool import Declared, declared

SLOTS = range(1, 9)  # a list of files becomes this many widgets
NONE = "none"
_NAMES = {"overwrite", *(entry.name for tool in TOOLS for entry in declared(tool))}


def _slot(name: str, number: int) -> str:
    return f"{name.removesuffix('s')}_{number}"


def in_node_terms(text: str) -> str:
    """Messages speak of flags and commands. A node has widgets and other nodes in their place."""

    def widget(flag: re.Match[str]) -> str:
        return f'"{name}"' if (name := flag[1].replace("-", "_")) in _NAMES else flag[0]

    for tool in TOOLS:
        title = tool.title.format("Model")
        for command in (f"`modelutils {tool.command}`", f"`{tool.command}`"):
            text = text.replace(command, f"the {title} node")
    return re.sub(r"(?<![\w-])--([a-z][\w-]*)", widget, text)


@dataclass(frozen=True)
class Widgets:
    tool: type[Tool]
    category: str

    @property
    def default_name(self) -> str:
        return self.tool.command.replace(" ", "_")

    def inputs(self) -> Iterator[io.Input]:
        """A saved workflow lists values in this order, so it never changes but by growing at the end."""
        entries = declared(self.tool)
        for entry in entries:
            if isinstance(entry.option, Files):
                yield from self._slots(entry, [other for other in entries if isinstance(other.option, PerInput)])
            elif entry.positional:
                yield self._widget(entry)
        if not self.tool.analysis:
            tooltip = (
                f"The file to write in models/{self.tool.output_category or self.category}. May include subfolders."
            )
            yield io.String.Input("output_name", default=self.default_name, optional=True, tooltip=tooltip)
            tooltip = "Replace the file if it exists, and was made from other inputs or options."
            yield io.Boolean.Input("overwrite", default=False, optional=True, tooltip=tooltip)
        named = [entry for entry in entries if not entry.positional and not isinstance(entry.option, PerInput)]
        yield from (self._widget(entry) for entry in named if entry.option.since == 1)
        tooltip = "Where to compute. gpu is the device that ComfyUI samples on."
        yield io.Combo.Input("device", ["cpu", "gpu"], default="cpu", optional=True, tooltip=tooltip, advanced=True)
        yield from map(self._widget, sorted((e for e in named if e.option.since > 1), key=lambda e: e.option.since))

    def options(self, values: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in values.items() if value not in (None, "")}
        options: dict[str, Any] = {}
        used: list[int] = []
        for name, option, _, _ in declared(self.tool):
            if isinstance(option, Files):
                used = [slot for slot in SLOTS if given.get(_slot(name, slot), NONE) != NONE]
                options[name] = [artifact_paths.input_path(self._folders(option), given[_slot(name, n)]) for n in used]
            elif isinstance(option, PerInput):
                options[name] = [given.get(_slot(name, n), given.get(_slot("strength", n), 1.0)) for n in used]
            elif isinstance(option, File):
                if given.get(name, NONE) != NONE:
                    options[name] = artifact_paths.input_path(self._folders(option), given[name])
            elif name in given:
                options[name] = given[name]
        return options

    def _slots(self, files: Declared, numbers: list[Declared]) -> Iterator[io.Input]:
        """Each file is offered once the one before it is chosen, and its numbers once it is."""
        for slot in SLOTS:
            file = Declared(_slot(files.name, slot), files.option, MISSING if slot == 1 else None, False)
            yield self._widget(file, {"after": _slot(files.name, slot - 1)} if slot > 2 else {})
            for name, option, _, _ in numbers:
                default, advanced = (1.0, False) if name == "strength" else (None, True)
                number = Declared(_slot(name, slot), replace(option, advanced=advanced), default, False)
                yield self._widget(number, {"after": file.name})

    def _widget(self, entry: Declared, hints: dict[str, Any] | None = None) -> io.Input:
        name, option, default, _ = entry
        if isinstance(option, Variants):
            hints = {"variants": {choice: vars(variant) for choice, variant in option.variants.items()}}
        common = {"tooltip": in_node_terms(option.help), "optional": default is not MISSING}
        common |= {"advanced": option.advanced, "extra_dict": {"modelutils": hints or {}}}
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
                return io.Float.Input(name, default=default, min=option.low, max=option.high, step=0.01, **common)
        # A number that may stay unset is text too, since a number widget cannot be empty.
        return io.String.Input(name, default="", multiline=isinstance(option, Lines), **common)

    def _folders(self, option: File) -> list[str]:
        folders = list(dict.fromkeys(folder or self.category for folder in option.folders))
        return folders + ["diffusers"] * ("checkpoints" in folders)
