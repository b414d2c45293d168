"""The alphas that PEFT and the trainers built on it keep in settings instead of tensors. ComfyUI reads none of them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from modelutils.errors import ModelUtilsError
from modelutils.patterns import Expression
from modelutils.storage.lowbit import json_table
from modelutils.storage.source import ADAPTER_CONFIG, Source

_TABLES = (ADAPTER_CONFIG, "lora_config", "peft_config")  # metadata that holds PEFT's settings as JSON
_LOOSE = ("lora_alpha", "use_rslora")  # and those of them that some trainers write as metadata of their own
RANK_METADATA = (*_TABLES, *_LOOSE, "lora_rank", "ss_network_dim", "ss_network_alpha", "ss_network_args")
_COMPONENT = re.compile(r"(?:(unet|transformer|text_encoder(?:_\d)?|diffusion_model)\.)?(?:base_model\.model\.)?")


class StatedAlphas:
    def __init__(self, source: Source) -> None:
        self._name = source.name
        metadata = {} if "alpha_normalized" in source.metadata else source.metadata
        self._settings: dict[str, Any] = {name: metadata[name] for name in _LOOSE if name in metadata}
        if table := next((name for name in _TABLES if name in metadata), None):
            self._settings |= json_table(metadata[table], f"{table} in {source.name}")
        self._expressions: dict[str, Expression] = {}

    def scale(self, root: str, rank: int) -> float:
        """alpha / rank, or for rsLoRA alpha / √rank. 1 if nothing is stated."""
        prefix = _COMPONENT.match(root)
        assert prefix
        settings = self._of_component(prefix[1] or "")
        try:
            special = settings.get("alpha_pattern") or {}
            module = root[prefix.end() :]
            alpha = next((special[key] for key in special if self._names(key, module)), settings.get("lora_alpha"))
            if alpha is None:
                return 1.0
            if not math.isfinite(alpha := float(alpha)):
                raise ValueError(alpha)
        except (TypeError, ValueError) as error:
            raise ModelUtilsError(f"the settings of {self._name} state an alpha that is no number: {error}") from None
        return alpha / (math.sqrt(rank) if str(settings.get("use_rslora")).lower() == "true" else rank)

    def _of_component(self, component: str) -> Mapping[str, Any]:
        """Diffusers puts the component's name before each setting, as before each key."""
        denoiser = not component.startswith("text_encoder")
        for prefix in (f"{component}.", *("transformer.", "unet.") * denoiser):
            if f"{prefix}lora_alpha" in self._settings:
                return {name.removeprefix(prefix): v for name, v in self._settings.items() if name.startswith(prefix)}
        return self._settings

    def _names(self, key: str, module: str) -> bool:
        """As PEFT has it: a regular expression for the end of a module's name. Most are plain names."""
        if re.fullmatch(r"[\w.]+", key):
            return f".{module}".endswith(f".{key}")
        if key not in self._expressions:
            self._expressions[key] = Expression(rf"(?:^|\.)(?:{key})$", key)
        return self._expressions[key].finds(module)
