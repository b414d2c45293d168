"""The one exception that users are meant to see."""

from collections.abc import Collection
from itertools import islice


class ModelUtilsError(Exception):
    """A fault in the input or its surroundings. The message names the cause and, where there is one, the remedy."""


def some(names: Collection[str], most: int = 3) -> str:
    """The first few of many names, for a message."""
    rest = len(names) - most
    return ", ".join(islice(names, most)) + (f" and {rest} more" if rest > 0 else "")
