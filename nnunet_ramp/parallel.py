"""Work on many cases: on all cores, one case per worker, with a progress bar."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from joblib import Parallel, cpu_count, delayed
from tqdm import tqdm

from nnunet_ramp.atomic import unwinding_on_sigterm
from nnunet_ramp.errors import RampError

Item = TypeVar("Item")
Result = TypeVar("Result")

_FEW_CASES = 32


def map_cases(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    title: str,
    *,
    workers: int | None = None,
    bytes_each: int = 0,
    threads: bool = False,
    unit: str = "case",
) -> list[Result]:
    """`work` on each item, in order. No worker is still writing once this has returned or raised.

    By default there is a worker per core, as far as `bytes_each` of each fit into the machine's memory.
    """
    count = min(workers or cpu_count(), cpu_count(), len(items))
    if workers is None and bytes_each and hasattr(os, "sysconf"):
        count = min(count, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 2 // 3 // bytes_each)
    with unwinding_on_sigterm(), ExitStack() as stack:
        if count <= 1:
            results = map(work, items)
        elif threads or len(items) < _FEW_CASES:
            # Starting processes would take longer than a few cases do. Decoding and compressing release the GIL.
            pool = ThreadPoolExecutor(count)
            stack.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(work, items)  # type: ignore[assignment]
        else:
            running = Parallel(count, return_as="generator")(delayed(work)(item) for item in items)
            stack.callback(running.close)
            results = running
        try:
            return list(tqdm(results, title, len(items), unit=unit, delay=1, mininterval=1))
        except (BrokenExecutor, MemoryError):
            raise RampError("A worker ran out of memory, or was killed. Try again with --workers 1.") from None


def for_each_case(work: Callable[[str], Result], cases: Iterable[str], title: str) -> dict[str, Result]:
    """As many at once as nnU-Net would take, but on threads: the work is in NumPy and ITK, and trainers call this."""
    cases = list(cases)
    workers = int(os.environ.get("nnUNet_def_n_proc", 8))  # noqa: SIM112
    return dict(zip(cases, map_cases(work, cases, title, workers=workers, threads=True), strict=True))


def shown(items: Collection[Item], description: str) -> Iterable[Item]:
    return tqdm(items, description, unit="case", delay=1, mininterval=1, leave=False)
