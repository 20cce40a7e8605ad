"""A progress bar that appears only once the work takes a while."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def shown(items: Collection[Item], description: str) -> Iterable[Item]:
    return tqdm(items, description, unit="case", delay=1, mininterval=1, leave=False)
