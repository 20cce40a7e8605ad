"""Work on many cases, holding a few at a time."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Result = TypeVar("Result")


def for_each_case(
    work: Callable[[str], Result], cases: Collection[str], description: str | None = None, threads: int | None = None
) -> dict[str, Result]:
    """Threads, not processes: the work is in NumPy and ITK, and a trainer may call this. A description shows a bar."""
    threads = threads or min(int(os.environ.get("nnUNet_def_n_proc", 8)), os.cpu_count() or 1)  # noqa: SIM112
    pool = ThreadPoolExecutor(threads)
    try:
        done = iter(pool.map(work, cases))
        if description is not None:
            done = iter(track(done, description, total=len(cases), console=Console(stderr=True)))
        return dict(zip(cases, done, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
