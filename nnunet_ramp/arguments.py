"""Arguments of the public functions, as people write them."""

from collections.abc import Iterable, Mapping
from typing import Any


def as_list(given: object) -> list[Any]:
    """One value, several, or none. A string is one value, and so is a mapping."""
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        return list(given)
    return [] if given is None else [given]
