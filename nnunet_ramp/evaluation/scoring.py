"""The one loop over predictions and their references."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nnunet_ramp.errors import RampError
from nnunet_ramp.evaluation.metrics.overlap import Overlap, overlaps
from nnunet_ramp.evaluation.references import References
from nnunet_ramp.parallel import for_each_case
from nnunet_ramp.storage.dataset.reader import CaseReader, Labels, StoredLabels

Result = TypeVar("Result")
Counts = Mapping[str, Mapping[str, Overlap]]
"""By case, then by each structure that is scored in it."""


@dataclass(frozen=True)
class ScoredCase:
    case: str
    prediction: StoredLabels
    reference: StoredLabels
    overlaps: dict[str, Overlap]
    """Of the structures and unions that the case is scored on."""


def score_cases(
    reader: CaseReader,
    predictions: Mapping[str, Path],
    references: References,
    keep: Callable[[ScoredCase], Result],
    change: Callable[[Labels], Labels] = lambda labels: labels,
    title: str = "Scoring",
) -> dict[str, Result]:
    """What `keep` takes from each predicted case. Overlaps are counted after `change`, such as postprocessing."""

    def score(case: str) -> Result:
        prediction, reference = reader.prediction(predictions[case]), reader.reference(references.files[case])
        if prediction.values.shape != reference.values.shape:
            raise RampError(
                f"{predictions[case]} has the shape {prediction.values.shape}, and its reference "
                f"{references.files[case]} has {reference.values.shape}. "
                "Predict on the image that the reference was drawn on."
            )
        found, scored = (
            overlaps(change(prediction.values), reference.values, reader.scheme),
            reader.scheme.with_implied_unions(references.records[case].scored),
        )
        return keep(ScoredCase(case, prediction, reference, {name: found[name] for name in found if name in scored}))

    return for_each_case(score, predictions, title)


def overlaps_of(scored: ScoredCase) -> dict[str, Overlap]:
    return scored.overlaps
