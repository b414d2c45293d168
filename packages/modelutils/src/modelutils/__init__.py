"""Merges, extracts and resizes models and LoRAs in bounded memory.

from modelutils import Merge

report = Merge("a.safetensors", "b.safetensors", alpha=0.3).run("merged.safetensors")
"""

from modelutils.errors import ModelUtilsError
from modelutils.report import Report
from modelutils.tools.analysis import Compare, Inspect
from modelutils.tools.convert import Convert
from modelutils.tools.edit import Prune, Rename
from modelutils.tools.embeddings import EmbeddingCoalesce, EmbeddingMerge
from modelutils.tools.graft import Graft
from modelutils.tools.lora_apply import LoraApply
from modelutils.tools.lora_merge import LoraMerge
from modelutils.tools.lora_rank import LoraExtract, LoraNormalize, LoraResize
from modelutils.tools.merge import Merge
from modelutils.tools.tool import Tool

TOOLS: tuple[type[Tool], ...] = (
    *(Merge, Graft, LoraMerge, LoraApply, LoraExtract, LoraResize, LoraNormalize, EmbeddingMerge, EmbeddingCoalesce),
    *(Inspect, Compare, Rename, Prune, Convert),
)

__all__ = [
    "TOOLS",
    "Compare",
    "Convert",
    "EmbeddingCoalesce",
    "EmbeddingMerge",
    "Graft",
    "Inspect",
    "LoraApply",
    "LoraExtract",
    "LoraMerge",
    "LoraNormalize",
    "LoraResize",
    "Merge",
    "ModelUtilsError",
    "Prune",
    "Rename",
    "Report",
    "Tool",
]
