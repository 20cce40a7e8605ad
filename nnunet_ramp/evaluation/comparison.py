"""Two models on the same cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnunet_ramp.evaluation.metrics.bootstrap import Estimate, Observation, estimate
from nnunet_ramp.evaluation.scores import METRICS, CaseScore, Unit, common_unit

PERFECT = {"dice": 1.0, "iou": 1.0, "hd95": 0.0, "asd": 0.0, "surface_dice": 1.0}


@dataclass(frozen=True)
class Pair:
    """One structure of one case, as each model predicted it."""

    first: CaseScore
    second: CaseScore

    def values(self, metric: str, unit: Unit | None = None) -> tuple[float, float]:
        """A rightly empty prediction has no score, but beside a spurious one it counts as perfect."""
        one_is_spurious = self.first.overlap.rightly_empty != self.second.overlap.rightly_empty
        first, second = (
            PERFECT[metric] if one_is_spurious and score.overlap.rightly_empty else score.value(metric, unit)
            for score in (self.first, self.second)
        )
        return first, second

    def difference(self, metric: str, unit: Unit | None = None) -> float:
        first, second = self.values(metric, unit)
        return first - second


@dataclass(frozen=True)
class Difference:
    better: int
    """How often the first model has the higher Dice."""
    worse: int
    equal: int
    unit: Unit | None
    metrics: Mapping[str, Estimate]
    """First minus second, with intervals from resampling patients with both of their scores."""


@dataclass(frozen=True)
class Comparison:
    pairs: tuple[Pair, ...]
    structures: Mapping[str, Difference]
    overall: Difference


def compare_scores(
    first: Sequence[CaseScore], second: Sequence[CaseScore], structures: Sequence[str], averaged: Sequence[str]
) -> Comparison:
    """Both hold the same cases and structures, in the same order. The overall difference is that of the `averaged`."""
    pairs = [Pair(*scores) for scores in zip(first, second, strict=True)]
    by_structure = {name: [pair for pair in pairs if pair.first.structure == name] for name in structures}
    differences = {name: _difference(found) for name, found in by_structure.items() if found}
    return Comparison(
        tuple(pairs), differences, _difference([pair for pair in pairs if pair.first.structure in averaged])
    )


def _difference(pairs: Sequence[Pair]) -> Difference:
    unit = common_unit([score for pair in pairs for score in (pair.first, pair.second)])
    metrics = {
        metric: estimate(
            Observation(pair.difference(metric, unit), pair.first.case, pair.first.patient, pair.first.structure)
            for pair in pairs
        )
        for metric in METRICS
        if unit is not None or metric in ("dice", "iou")
    }
    better = sum(pair.difference("dice") > 0 for pair in pairs)
    worse = sum(pair.difference("dice") < 0 for pair in pairs)
    return Difference(better, worse, len(pairs) - better - worse, unit, metrics)
