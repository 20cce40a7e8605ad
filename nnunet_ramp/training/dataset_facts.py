"""The facts about a dataset from which a recipe is chosen."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.sides import named_for_a_side
from nnunet_ramp.annotation.unions import covered
from nnunet_ramp.recipe.adaptation import DatasetFacts
from nnunet_ramp.training.data.preprocessed import Case

_MOSTLY = 0.8


def facts_of(
    training: Sequence[Case], everyone: Collection[Case], scheme: LabelScheme, configuration: Any
) -> DatasetFacts:
    """`configuration` is nnU-Net's manager."""
    patch, dimensions = configuration.patch_size, len(configuration.patch_size)
    labelled = [case for case in training if case.record.outlined]
    complete = sum(scheme.is_complete(case.record.annotated) for case in labelled)
    shown = [len(covered(case.record.annotated, scheme.unions)) for case in labelled]
    return DatasetFacts(
        fully_labelled=complete,
        partly_labelled=len(labelled) - complete,
        unlabelled=len(training) - len(labelled),
        cases_to_cover=_cases_to_cover(labelled, scheme.structures),
        # From all cases: prediction mirrors every fold as the first one, so the folds must agree.
        one_sided=tuple(
            name for name in scheme.structures if named_for_a_side(name) or _lies_on_a_side(name, everyone, dimensions)
        ),
        regions=scheme.has_regions,
        cascade=configuration.previous_stage_name is not None,
        annotated_share=float(np.mean(shown)) / len(scheme.structures),
        batches_per_pass=sum(_patches_in(case, patch) for case in training) / configuration.batch_size,
    )


def _lies_on_a_side(name: str, cases: Collection[Case], dimensions: int) -> bool:
    """Whether most cases have most of the structure in the same half of the image.

    Any axis that training would mirror counts, since headers often do not tell which one is left to right.
    """
    showing = [case for case in cases if name in case.locations and name in case.record.scored]
    shares = np.array([case.locations[name].share_in_first_half for case in showing])
    if not len(shares):
        return False
    shares = shares[:, -dimensions:]
    return bool(np.any([(half >= _MOSTLY).mean(0) >= _MOSTLY for half in (shares, 1 - shares)]))


def _patches_in(case: Case, patch: Sequence[int]) -> float:
    """Along an axis on which the case is smaller than a patch, it still fills one."""
    return float(np.maximum(case.frame.shape / [1, *patch][-3:], 1).prod())


def _cases_to_cover(cases: Sequence[Case], structures: Sequence[str]) -> int:
    kinds = sorted({case.record.outlined for case in cases})
    missing, count = set(structures), 0
    while best := max((missing.intersection(kind) for kind in kinds), key=len, default=None):
        missing, count = missing - best, count + 1
    return count
