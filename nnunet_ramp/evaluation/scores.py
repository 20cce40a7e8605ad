"""The results of an evaluation, as plain data."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from nnunet_ramp.evaluation.metrics.bootstrap import Estimate, Observation, estimate
from nnunet_ramp.evaluation.metrics.overlap import Overlap
from nnunet_ramp.evaluation.metrics.surface import Distances

if TYPE_CHECKING:
    from nnunet_ramp.evaluation.comparison import Comparison

Unit = Literal["mm", "voxels", "pixels"]
METRICS = {"dice": "Dice", "iou": "IoU", "hd95": "HD95", "asd": "ASD", "surface_dice": "SurfaceDice"}
"""Each metric's attribute, and its name in files and tables."""


@dataclass(frozen=True)
class CaseScore:
    """One structure of one case."""

    case: str
    source: str
    patient: Hashable
    """The table's patient number, or else the case's name."""
    structure: str
    overlap: Overlap
    distances: Mapping[Unit, Distances]
    """Best unit first. A case in mm also has pixels if other cases lack a spacing. Empty if none were asked for."""

    @property
    def dice(self) -> float:
        return self.overlap.dice

    @property
    def iou(self) -> float:
        return self.overlap.iou

    @property
    def unit(self) -> Unit | None:
        return next(iter(self.distances), None)

    def value(self, metric: str, unit: Unit | None = None) -> float:
        if metric in ("dice", "iou"):
            return float(getattr(self.overlap, metric))
        unit = unit or self.unit
        return float(getattr(self.distances[unit] if unit else Distances(), metric))


@dataclass(frozen=True)
class GroupScore:
    """Several cases' scores. With several structures, each mean is over the structures' means."""

    cases: int
    """Scored cases. Those that are rightly empty are in no mean."""
    missed: int
    """How often a structure was there and no voxel of it was predicted."""
    spurious: int
    """How often a structure was predicted where it is absent."""
    rightly_empty: int
    unit: Unit | None
    dice: Estimate
    iou: Estimate
    hd95: Estimate
    asd: Estimate
    surface_dice: Estimate


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What `evaluate` measured. Printing it gives the command's tables."""

    scores: tuple[CaseScore, ...]
    structures: Mapping[str, GroupScore]
    """Every structure and union of the dataset. One that no case scores has `cases == 0` and NaN."""
    sources: Mapping[str, Mapping[str, GroupScore]]
    """By source, then by each structure that is scored there."""
    overall: GroupScore
    tolerance: float
    """Of the surface Dice, in each group's unit."""
    predictions: Mapping[str, Path]
    references: Mapping[str, Path]
    keys: Mapping[str, int | tuple[int, ...]]
    """What nnU-Net's summary calls each structure."""
    notes: tuple[str, ...] = ()
    """What a reader of these scores must know."""
    comparison: "Comparison | None" = None
    """With the second model, if one was given."""

    def __repr__(self) -> str:
        scored = sum(bool(group.cases) for group in self.structures.values())
        return f"<Evaluation: Dice {self.overall.dice.mean:.3f} over {scored} structures in {self.overall.cases} cases>"

    def __str__(self) -> str:
        from nnunet_ramp.evaluation.score_text import evaluation_text

        return evaluation_text(self)


def common_unit(scores: Sequence[CaseScore]) -> Unit | None:
    """The best unit that all the cases have: millimetres are never averaged with pixels."""
    units = scores[0].distances if scores else {}
    return next((unit for unit in units if all(unit in score.distances for score in scores)), None)


def group_score(scores: Sequence[CaseScore]) -> GroupScore:
    unit = common_unit(scores)
    estimates = {
        metric: estimate(Observation(s.value(metric, unit), s.case, s.patient, s.structure) for s in scores)
        for metric in METRICS
    }
    return GroupScore(
        cases=len({score.case for score in scores}),
        missed=sum(bool(score.overlap.reference and not score.overlap.predicted) for score in scores),
        spurious=sum(bool(score.overlap.predicted and not score.overlap.reference) for score in scores),
        rightly_empty=sum(score.overlap.rightly_empty for score in scores),
        unit=unit,
        **estimates,
    )
