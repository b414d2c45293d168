"""The patches of several LoRAs that meet in one weight, brought to one shape so that they can be combined."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch

from modelutils.errors import ModelUtilsError
from modelutils.lora.keys import Shape, flat
from modelutils.lora.layout import Parameter
from modelutils.lora.output import Output, may_hide_kernel
from modelutils.lora.targets import Member
from modelutils.maths import deltas
from modelutils.maths.slabs import Matrix, fit
from modelutils.storage.lowbit import Decoder, Weight
from modelutils.storage.source import Ref, Tensors

Weighted = tuple[Member, float]  # with its strength
_UNIVERSAL_ROOTS = ("diffusion_model.", "lora_unet_", "text_encoders.", "lora_te")  # loaded for every family


@dataclass(frozen=True)
class Layer:
    members: Sequence[Weighted]
    root: str
    shape: Shape
    base: tuple[Parameter, Weight] | None = None  # only if some patch depends on the weight itself

    @property
    def reads(self) -> list[Ref]:
        own = [ref for member, _ in self.members for ref in member.patch.parts.values()]
        return own + (self.base[1].refs if self.base else [])

    @property
    def by_input(self) -> list[list[Weighted]]:
        return [list(group) for _, group in groupby(self.members, lambda pair: pair[0].input)]

    @property
    def ranks(self) -> list[int]:
        """Of each input's change, or nothing unless all are plain factors."""
        if self.base or any(member.patch.kind != "lora" for member, _ in self.members):
            return []
        return [sum(member.patch.rank for member, _ in group) for group in self.by_input]

    def output(self, dtype: torch.dtype) -> Output:
        members = [member for member, _ in self.members]
        exact = any(member.parameter or not may_hide_kernel(member.patch) for member in members)
        return Output(self.root, self.shape, dtype, members[0].patch.bias, any(m.patch.grows for m in members), exact)

    def stacked(self, tensors: Tensors) -> Matrix:
        """The change from loading all the inputs, one after another."""
        return self._changes([self.members], tensors)[0]

    def deltas(self, tensors: Tensors) -> list[Matrix]:
        """The change from loading each input alone."""
        return self._changes(self.by_input, tensors)

    def _changes(self, groups: Sequence[Sequence[Weighted]], tensors: Tensors) -> list[Matrix]:
        if self.base:
            original = fit(self.base[0].within(self.base[1].decode(tensors)), self.shape)
        changes: list[Matrix] = []
        for group in groups:
            if self.base and (len(groups) == 1 or any(member.patch.needs_base for member, _ in group)):
                weight = original.clone(memory_format=torch.contiguous_format)
                for member, strength in group:
                    member.apply(weight, tensors, strength)
                changes.append(weight.sub_(original).reshape(flat(self.shape)))
            else:
                changes.append(deltas.add([member.spread(tensors, strength, self.shape) for member, strength in group]))
        return changes


def layers(group: Sequence[Weighted], decoder: Decoder | None) -> Iterator[Layer]:
    """One layer for the patches of a target, or one for each part of a fused weight if no input fuses them."""
    members = [member for member, _ in group]
    parameter, dependent = members[0].parameter, any(member.patch.needs_base for member in members)
    for member in members:
        member.patch.require_usable()
        if parameter and decoder:
            member.require_fit(parameter.shape, decoder.source.name)
        elif member.patch.needs_base:
            raise ModelUtilsError(
                f"{member.patch.name} in {member.patch.source.name} is a DoRA, an OFT or a GLoRA, or replaces a "
                "weight, so its change depends on the model; name a model that has this layer with --base"
            )
    whole = [member for member in members if member.whole]
    grown = [member.patch.shape for member in whole if member.patch.grows]
    if parameter and decoder and (whole or dependent or parameter.bias):
        base = (parameter, decoder.require(parameter.key)) if dependent else None
        yield Layer(group, parameter.root, tuple(map(max, zip(parameter.shape, *grown, strict=False))), base)
    elif whole:
        # The plainest patch tells the weight's shape: one that does not grow it, and shows its kernel.
        model = min(whole, key=lambda m: (m.patch.grows, math.prod(m.patch.shape), -len(m.patch.shape))).patch
        for member in members:
            member.require_fit(model.shape, model.source.name)
        root = min((member.root for member in whole), key=lambda root: not root.startswith(_UNIVERSAL_ROOTS))
        yield Layer(group, root, tuple(map(max, zip(model.shape, *grown, strict=False))))
    else:
        parts = defaultdict(list)
        for member, strength in group:
            own = replace(member, start=None, swapped=False, parameter=None)
            parts[member.start, member.patch.shape[0]].append((own, strength))
        for part in parts.values():
            yield from layers(part, None)
