"""Each format as a loader of the runtime's GEMM."""

from pathlib import Path
from typing import NamedTuple

import torch

from vk_runtime.extension import Argument, Define, Divisor, Loader, Plan, View, element_defines, is_aligned, strided

from ..formats import FORMATS, Packed, tiles_across

_DECODERS = Path(__file__).with_name("decoders")


class Decoder(NamedTuple):
    loader: Loader
    gain: float = 1.0
    """What its values must still be multiplied by."""


def decoder(plan: Plan, weight: Packed[View], dtype: torch.dtype) -> Decoder:
    """For a GEMM in `dtype`. The weight's `scale` and `rotation` are left to the caller."""
    if weight.format == "plain":
        return _plain(weight.data, dtype)
    form = FORMATS[weight.format]
    data = _dense(plan, weight.data, form.alignment)
    arguments: dict[str, Argument] = {"data": data, "pitch": data.shape[1]}
    defines: dict[str, Define] = {}
    file = _DECODERS / form.decoder
    if form.gguf:
        defines = {"LAYOUT": file, "BLOCK": form.block, "BLOCK_BYTES": form.block_bytes}
        file = _DECODERS / "gguf.glsl"
    if weight.block_scale and form.planes:
        group = Divisor(weight.depth // weight.block_scale.shape[1])
        arguments |= {"scales": _dense(plan, weight.block_scale), "group": group, "depth": weight.depth}
        if weight.codebook:
            arguments["codebook"] = _dense(plan, weight.codebook)
        defines = element_defines(weight.block_scale.dtype, aligned=False)
        defines |= {"LOW_BITS": form.planes[0], "HIGH_BITS": sum(form.planes[1:]), "CODEBOOK": bool(weight.codebook)}
    elif weight.block_scale:
        arguments["scales"] = scales = _dense(plan, weight.block_scale)
        if weight.block_zero:
            group = Divisor(weight.depth // scales.shape[0])
            arguments |= {"zeros": _dense(plan, weight.block_zero), "group": group, "rows": weight.rows}
            defines = element_defines(scales.dtype, aligned=False)
        else:
            arguments["tiles_across"] = tiles_across(weight)
    return Decoder(Loader(file, arguments, defines, form.block_bytes / form.block, _span(weight.format)))


def _span(name: str) -> int:
    """The chunks that share a scale, or as many as take 16 bytes."""
    if name in ("nvfp4", "mxfp8", "Q8_0", "Q3_K", "Q6_K"):
        return 2
    return 4 if FORMATS[name].gguf else 1


def fits_fp16(weight: Packed[View]) -> bool:
    """Whether its decoded values keep their precision in fp16. GGUF's are multiples of fp16 numbers."""
    return weight.format not in ("mxfp8", "awq") and weight.data.dtype not in (torch.bfloat16, torch.float32)


def _plain(data: View, dtype: torch.dtype) -> Decoder:
    if data.dtype.itemsize > 1 or not is_aligned(data):
        return Decoder(strided(data))
    # e4m3 arrives 256 times too small. Only in fp16 does that make subnormals, which some multipliers flush.
    small = 256 if data.dtype == torch.float8_e4m3fn else 1
    factor = small if dtype == torch.float16 else 1
    pairs = {torch.float8_e4m3fn: "e4m3_pairs", torch.float8_e5m2: "e5m2_pairs", torch.int8: "i8_pairs"}[data.dtype]
    defines: dict[str, Define] = {"PAIRS": pairs, "FACTOR": factor, "OFFSET": -1152 * (data.dtype == torch.int8)}
    arguments: dict[str, Argument] = {"data": data, "pitch": data.strides[0]}
    return Decoder(Loader(_DECODERS / "bytes.glsl", arguments, defines, 1), small / factor)


def _dense(plan: Plan, view: View, alignment: int = 1) -> View:
    """The view, or a copy if it has gaps or starts at an address that the decoder cannot load from."""
    view = view.reinterpret(torch.uint8) if view.dtype.itemsize == 1 else view
    if view.contiguous and view.offset % alignment == 0:
        return view
    return plan.elementwise(plan.empty(view.shape, view.dtype), view)
