"""Means over cases, with bootstrap intervals that resample patients."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000
FEWEST_PATIENTS = 3


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval. What cannot be estimated is NaN."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan
    cases: int = 0
    patients: int = 0


@dataclass(frozen=True)
class Observation:
    value: float
    case: str
    patient: Hashable
    structure: str


def estimate(observations: Iterable[Observation]) -> Estimate:
    """The mean over structures of each structure's mean over cases, leaving out NaN.

    The percentile interval draws whole patients, because a patient's scans are not independent. A structure that a
    draw misses keeps its observed mean. There is no interval if a structure has fewer than three patients.
    """
    kept = [seen for seen in observations if not math.isnan(seen.value)]
    if not kept:
        return Estimate()
    patients, structures = _numbered(seen.patient for seen in kept), _numbered(seen.structure for seen in kept)
    sums, counts = np.zeros((2, max(patients) + 1, max(structures) + 1))
    np.add.at(sums, (patients, structures), [seen.value for seen in kept])
    np.add.at(counts, (patients, structures), 1)
    observed = sums.sum(axis=0) / counts.sum(axis=0)
    size, low, high = len(sums), math.nan, math.nan
    if np.count_nonzero(counts, axis=0).min() >= FEWEST_PATIENTS:
        rng, means = np.random.default_rng(0), []
        batch = 100  # Bounds the memory.
        for _ in range(RESAMPLES // batch):
            drawn = rng.integers(size, size=(batch, size)) + size * np.arange(batch)[:, None]
            times = np.bincount(drawn.ravel(), minlength=batch * size).reshape(batch, size)
            total, count = times @ sums, times @ counts
            means.append(np.where(count > 0, total / np.maximum(count, 1), observed).mean(axis=1))
        low, high = map(float, np.percentile(means, [2.5, 97.5]))
    return Estimate(float(observed.mean()), low, high, len({seen.case for seen in kept}), size)


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
