"""Arguments of the public functions, as people write them."""

from collections.abc import Iterable, Mapping
from typing import TypeVar, cast

Item = TypeVar("Item")


def as_list(given: Item | Iterable[Item] | None) -> list[Item]:
    """One value, several, or none. A string is one value, and so is a mapping."""
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        return list(given)
    return [] if given is None else [cast(Item, given)]
