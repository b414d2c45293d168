"""How a layer that we computed is named and shaped in a LoRA file, so that ComfyUI uses every key."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from modelutils.lora import alpha
from modelutils.lora.diffusers import squash
from modelutils.lora.keys import Patch, Shape, key_for
from modelutils.lora.stated import RANK_METADATA
from modelutils.maths.slabs import LowRank, Matrix
from modelutils.pipeline import Unit, copy
from modelutils.storage.header import Spec
from modelutils.storage.lowbit import FP8, companions
from modelutils.storage.source import Ref, Tensors

_CONVOLUTION = r"(in_layers_2|out_layers_3|skip_connection|_op|conv\w*|input_blocks_0_0|_out_2|patch_embed\w*)$"
_PROJECTION = r"_(1|attentions_\d)_proj_(in|out)$"  # a 1x1 convolution in SD 1.5, linear in SDXL


def without_ranks(metadata: dict[str, str]) -> dict[str, str]:
    """Other programs would scale by the ranks and alphas that trainers record."""
    return {name: value for name, value in metadata.items() if name not in RANK_METADATA}


def exact_dtype(refs: Iterable[Ref]) -> torch.dtype:
    """One that holds every factor exactly. Either 16-bit type holds fp8."""
    dtypes = {ref.spec.dtype for ref in refs} - set(FP8) or {torch.float16}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def may_hide_kernel(patch: Patch) -> bool:
    """Whether a two-axis patch may be for a convolution. LyCORIS always flattens kernels; a few trainers do too."""
    pattern = _CONVOLUTION if patch.kind == "lora" else f"{_CONVOLUTION}|{_PROJECTION}"
    return len(patch.shape) == 2 and patch.kind != "diff" and bool(re.search(pattern, squash(patch.root)))


@dataclass(frozen=True)
class Output:
    """One layer of the file being written."""

    root: str
    shape: Shape
    dtype: torch.dtype
    bias: bool = False
    grows: bool = False
    exact_shape: bool = True

    @property
    def name(self) -> str:
        return f"{self.root}.bias" if self.bias else self.root

    def key(self, role: str) -> str:
        return key_for(self.root, role, bias=self.bias)

    def specs(self, rank: int | None) -> dict[str, Spec]:
        """As factors of at most this rank, or dense."""
        if rank is not None:
            specs = {role: Spec(self.dtype, shape) for role, shape in self._factor_shapes(rank).items()}
        elif self.exact_shape:
            specs = {"value": Spec(self.dtype if len(self.shape) > 1 else torch.float32, self.shape)}
        else:
            specs = {"lokr_w1": Spec(self.dtype, (1, 1)), "lokr_w2": Spec(self.dtype, self.shape)}
        if self.grows:
            specs["reshape_weight"] = Spec(torch.int64, (len(self.shape),))
        return {self.key(role): spec for role, spec in specs.items()}

    def tensors(self, delta: Matrix) -> dict[str, Tensor]:
        if isinstance(delta, LowRank):
            shapes = self._factor_shapes(len(delta.down))
            parts = {"down": delta.down.reshape(shapes["down"]), "up": delta.up.reshape(shapes["up"])}
        elif self.exact_shape:
            parts = {"value": delta.reshape(self.shape)}
        else:  # ComfyUI skips a `.diff` of the wrong shape, but reshapes a LoKr, and [[1]] x delta is one
            parts = {"lokr_w1": torch.ones(1, 1), "lokr_w2": delta}
        if self.grows:
            parts["reshape_weight"] = torch.tensor(self.shape)
        return {self.key(role): tensor for role, tensor in parts.items()}

    def _factor_shapes(self, rank: int) -> dict[str, Shape]:
        return {"down": (rank, *self.shape[1:]), "up": (self.shape[0], rank, *[1] * (len(self.shape) - 2))}


def _keys(patch: Patch, root: str, roles: Iterable[str]) -> dict[str, str]:
    return {role: key_for(root, role, kind=patch.kind, bias=patch.bias, tucker="mid" in patch.parts) for role in roles}


def copied(patch: Patch, root: str) -> list[Unit]:
    """The patch under this root: byte for byte, unless something outside its tensors bears on it."""
    if patch.fault:
        return [copy(ref) for ref in patch.parts.values()]
    if patch.stated_scale != 1 or (patch.grows and "reshape_weight" not in patch.parts):
        patch.require_usable()
        return [rescaled(patch, root, exact_dtype(patch.factors))]
    if any(companions(ref.source, ref.key) for ref in patch.factors):
        patch.require_usable()
    return [copy(patch.parts[role], key) for role, key in _keys(patch, root, patch.parts).items()]


def rescaled(patch: Patch, root: str, dtype: torch.dtype, strength: float = 1.0) -> Unit:
    """The patch in its own form, with alpha and the strength folded in."""
    keys = _keys(patch, root, {*patch.parts, *["reshape_weight"] * patch.grows} - {"alpha"})
    dtype = dtype if len(patch.shape) > 1 else torch.float32
    specs = {
        role: Spec(dtype, ref.spec.shape) if ref in patch.factors else ref.spec for role, ref in patch.parts.items()
    }
    specs["reshape_weight"] = Spec(torch.int64, (len(patch.shape),))

    def compute(tensors: Tensors) -> dict[str, Tensor]:
        parts = alpha.normalised(patch, tensors, 1.0 if patch.kind == "set" else strength)
        parts |= {role: tensors[ref] for role, ref in patch.magnitudes.items()}
        if patch.grows:
            parts["reshape_weight"] = torch.tensor(patch.shape)
        return {keys[role]: tensor for role, tensor in parts.items()}

    return Unit(
        patch.name, list(patch.parts.values()), {key: specs[role] for role, key in sorted(keys.items())}, compute
    )
