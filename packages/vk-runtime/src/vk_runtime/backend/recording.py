"""Graph capture for callers that do not know what a function computes on the host."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from .graph import Graph, capture


def record[Result](
    function: Callable[[], Result], inputs: Sequence[Tensor], weights: Iterable[Tensor] = ()
) -> tuple[Result, Graph[Result] | None]:
    """As `capture`, but the graph is None if it cannot be had, or if anything but `weights` was uploaded."""
    result, graph = capture(function, inputs)
    storages = {weight.untyped_storage().data_ptr() for weight in weights}
    if isinstance(graph, Graph) and all(each.untyped_storage().data_ptr() in storages for each in graph.uploaded):
        return result, graph
    return result, None
