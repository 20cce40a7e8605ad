"""The list of completed cases, most in need of a person's review first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_ramp.annotation.table import AnnotationTable
from nnunet_ramp.tables import write_csv


@dataclass(frozen=True)
class Filled:
    structure: str
    voxels: int
    uncertainty: float
    """From 0 to 1. It is 1 for an empty mask of a structure that is known or expected to be there."""


@dataclass(frozen=True)
class Review:
    case: str
    source: str
    filled: tuple[Filled, ...]
    """Most uncertain first."""

    @property
    def uncertainty(self) -> float:
        return self.filled[0].uncertainty

    @property
    def empty(self) -> list[str]:
        return [each.structure for each in self.filled if not each.voxels]


def rank(filled: Mapping[str, Sequence[Filled]], table: AnnotationTable) -> tuple[Review, ...]:
    """By the most uncertain structure, so that good ones cannot hide a bad one; then by the next."""
    reviews = [
        Review(case, table.cases[case].source, tuple(sorted(found, key=lambda each: -each.uncertainty)))
        for case, found in filled.items()
    ]
    return tuple(sorted(reviews, key=lambda review: [each.uncertainty for each in review.filled], reverse=True))


def write_review(path: Path, reviews: Sequence[Review]) -> None:
    header = ("rank", "case", "source", "uncertainty", "most_uncertain", "model_labelled", "left_empty")
    rows = (
        (
            *(number, review.case, review.source, round(review.uncertainty, 4), review.filled[0].structure),
            " | ".join(each.structure for each in review.filled),
            " | ".join(review.empty),
        )
        for number, review in enumerate(reviews, 1)
    )
    write_csv(path, header, rows)
