"""How flash attention shares out its work: the blocks to choose from, by engine and head size."""

from dataclasses import dataclass

from ...driver.adapter import Adapter
from ..gemm.engines import Engine, Tile


@dataclass(frozen=True)
class MatrixBlock:
    rows: int
    keys: int
    subgroups: int


@dataclass(frozen=True)
class PortableBlock:
    tile: Tile
    slice: int = 16
    """How many keys, or pairs of keys, meet their values at a time."""

    @property
    def rows(self) -> int:
        return self.tile.rows


Block = MatrixBlock | PortableBlock

# By the largest head that they serve, the fastest on an H100 first. The last is the leanest.
_MATRIX = {
    48: [(128, 128, 8), (128, 64, 4), (128, 64, 8), (64, 64, 4), (128, 32, 8), (64, 32, 4)],
    64: [(128, 128, 8), (64, 64, 4), (128, 64, 8), (128, 32, 8), (64, 32, 4)],
    96: [(128, 64, 8), (64, 64, 4), (128, 32, 8), (64, 32, 4), (128, 16, 8)],
    128: [(128, 64, 8), (128, 32, 8), (64, 64, 4), (64, 32, 4), (64, 16, 4)],
    160: [(64, 32, 4), (64, 16, 4)],
}
_PORTABLE = {
    48: [(128, 64, 8, 16, 8), (64, 64, 8, 8, 8), (128, 64, 8, 32, 8), (64, 64, 16, 16, 8), (64, 32, 8, 16, 8)],
    64: [(64, 64, 16, 16, 8), (128, 64, 16, 16, 8), (128, 64, 16, 32, 8), (64, 128, 16, 16, 16), (64, 64, 16, 16, 16)],
    96: [(64, 64, 16, 16, 8), (128, 64, 16, 32, 8), (64, 128, 16, 16, 16), (64, 64, 16, 16, 16)],
    128: [(64, 64, 16, 16, 8), (64, 128, 16, 16, 16), (128, 128, 16, 16, 16), (64, 64, 16, 16, 16)],
    160: [(64, 128, 16, 16, 16), (64, 64, 16, 16, 16)],
}
HEAD_SIZES = tuple(_MATRIX)
LARGEST_HEAD = HEAD_SIZES[-1]


def _head_class(size: int) -> int:
    return next(largest for largest in HEAD_SIZES if size <= largest)


def subject(engine: Engine, size: int) -> str:
    return f"attention on {engine.name.lower()}, heads up to {_head_class(size)}"


def candidates(adapter: Adapter, engine: Engine, size: int) -> list[Block]:
    matrix = engine is Engine.MATRIX
    if adapter.kind == "cpu":  # which takes minutes to compile the others
        return [MatrixBlock(32, 8, 4) if matrix else PortableBlock(Tile(32, 64, 8, 8, 16, rolled=True))]
    if matrix:
        return [MatrixBlock(rows, keys, subgroups) for rows, keys, subgroups in _MATRIX[_head_class(size)]]
    return [PortableBlock(Tile(*sizes)) for sizes in _PORTABLE[_head_class(size)]]
