"""Finds one model's tensors in another file of the same architecture, however either spells or fuses them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError
from modelutils.lora.layout import Layout, Parameter, Target
from modelutils.storage.lowbit import Decoder, Weight
from modelutils.storage.source import Ref, Source, Tensors


class Piece(NamedTuple):
    """Some rows of a stored tensor, or of its transpose."""

    key: str
    shape: tuple[int, ...]
    start: int | None = None
    transposed: bool = False
    swapped: bool = False  # the two halves of the rows change places

    @staticmethod
    def of(parameter: Parameter, swapped: bool = False) -> "Piece":
        return Piece(parameter.key, parameter.shape, parameter.start, parameter.transposed, swapped)

    def cut_from(self, stored: Tensor) -> Tensor:
        rows = stored.T if self.transposed else stored
        rows = rows if self.start is None else rows[self.start : self.start + self.shape[0]]
        return rows.roll(len(rows) // 2, 0) if self.swapped else rows


@dataclass(frozen=True)
class Operand:
    """A tensor as one input has it: whole, or in pieces to be stacked."""

    decoder: Decoder
    pieces: Sequence[Piece]
    shape: tuple[int, ...]

    @staticmethod
    def stored(decoder: Decoder, key: str) -> "Operand":
        return Operand(decoder, [Piece(key, decoder.shape(key))], decoder.shape(key))

    @staticmethod
    def of(layout: Layout, parameter: Parameter) -> "Operand":
        return Operand(layout.decoder, [Piece.of(parameter)], parameter.shape)

    @staticmethod
    def stacked(decoder: Decoder, pieces: Sequence[Piece]) -> "Operand | None":
        """None unless there are pieces, and they fit together."""
        if not pieces or (pieces[1:] and any(not p.shape or p.shape[1:] != pieces[0].shape[1:] for p in pieces)):
            return None
        shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:]) if pieces[1:] else pieces[0].shape
        return Operand(decoder, pieces, shape)

    @property
    def refs(self) -> list[Ref]:
        return [Ref(self.decoder.source, piece.key) for piece in self.pieces]

    @property
    def decodable(self) -> bool:
        return all(self.decoder.find(piece.key) for piece in self.pieces)

    @property
    def weights(self) -> list[Weight]:
        return [self.decoder.require(piece.key) for piece in self.pieces]

    @property
    def reads(self) -> list[Ref]:
        return [ref for weight in self.weights for ref in weight.refs]

    def values(self, tensors: Tensors) -> Tensor:
        """In the stored dtype if that is an ordinary float, and perhaps in the stored tensor's memory."""
        parts = [piece.cut_from(w.values(tensors)) for piece, w in zip(self.pieces, self.weights, strict=True)]
        return (torch.cat(parts) if parts[1:] else parts[0]).reshape(self.shape)

    def __str__(self) -> str:
        return str(self.refs[0])


class Counterparts:
    """Where the tensors of `ours` lie in `theirs`."""

    def __init__(self, ours: Layout, theirs: Layout) -> None:
        self._ours, self._theirs = ours, theirs
        self._alike = {parameter.target: parameter for parameter in theirs.contents}
        self._translated: dict[Target, list[tuple[float, Piece]]] = defaultdict(list)
        for parameter in theirs.parameters:
            for target, place in theirs.translations(parameter):
                start = (place.start or 0) * sum(parameter.shape[:1])
                self._translated[target].append((start, Piece.of(parameter, place.swapped)))
        self._parts: dict[str, list[Parameter]] = defaultdict(list)
        for parameter in ours.contents:
            self._parts[parameter.key].append(parameter)

    def of_key(self, key: str) -> Operand | None:
        """Laid out as our file stores it."""
        if key in self._theirs.source.specs:
            return Operand.stored(self._theirs.decoder, key)
        parts = self._parts[key]
        found = [operand for parameter in parts if (operand := self.of_parameter(parameter))]
        if not found or len(found) < len(parts):
            return None
        pieces = [piece for operand in found for piece in operand.pieces]
        if parts[0].transposed:
            pieces = [piece._replace(shape=piece.shape[::-1], transposed=not piece.transposed) for piece in pieces]
        return Operand.stacked(self._theirs.decoder, pieces) if found[1:] or parts[0].transposed else found[0]

    def of_parameter(self, parameter: Parameter) -> Operand | None:
        operand = Operand.stacked(self._theirs.decoder, self._pieces(parameter))
        # A 1x1 convolution in one spelling may be a linear layer in the other.
        if operand and {operand.shape, parameter.shape} == {operand.shape[:2], (*operand.shape[:2], 1, 1)}:
            return replace(operand, shape=parameter.shape)
        return operand

    def _pieces(self, parameter: Parameter) -> list[Piece]:
        if alike := self._alike.get(parameter.target):
            return [Piece.of(alike)]
        for target, place in self._ours.translations(parameter):
            if (fused := self._alike.get(target)) and place.start is None:
                return [Piece.of(fused, place.swapped)]
            if fused and place.start is not None and fused.shape and parameter.shape:
                start = round(place.start * parameter.shape[0])
                rows = max(0, min(parameter.shape[0], fused.shape[0] - start))
                return [Piece(fused.key, (rows, *fused.shape[1:]), start)]
        return [piece for _, piece in sorted(self._translated.get(parameter.target, []), key=lambda pair: pair[0])]


def matched(sources: Sequence[Source]) -> dict[str, list[Operand | None]]:
    """Each tensor under the name that the first file has for it, or would have, with what every file holds of it."""
    layouts = [Layout(source) for source in sources]
    taken: list[set[str]] = [set() for _ in sources]
    rows: dict[str, list[Operand | None]] = {}
    for index, layout in enumerate(layouts):
        later = [Counterparts(layout, other) for other in layouts[index + 1 :]]
        for key in layout.keys:
            if key in taken[index]:
                continue
            others = [counterparts.of_key(key) for counterparts in later]
            for keys, operand in zip(taken[index + 1 :], others, strict=True):
                keys.update(piece.key for piece in (operand.pieces if operand else ()))
            name = layouts[0].wrapper + key.removeprefix(layout.wrapper) if key in layout.wrapped else key
            rows.setdefault(name, [*[None] * index, Operand.stored(layout.decoder, key), *others])
    for index, source in enumerate(sources):
        if not any(row[0] and row[index] for row in rows.values()):
            raise ModelUtilsError(f"{sources[0].name} and {source.name} have no tensor name in common")
    return rows
