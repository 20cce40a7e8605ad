"""Work on many cases, holding a few at a time."""

import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from nnunet_ramp.storage.workers import map_cases

Result = TypeVar("Result")


def for_each_case(work: Callable[[str], Result], cases: Iterable[str], title: str) -> dict[str, Result]:
    """As many at once as nnU-Net would take, but on threads: the work is in NumPy and ITK, and trainers call this."""
    cases = list(cases)
    workers = int(os.environ.get("nnUNet_def_n_proc", 8))  # noqa: SIM112
    return dict(zip(cases, map_cases(work, cases, title, workers=workers, threads=True), strict=True))
