"""What deserves a second look before training. None of it is certain to be a fault."""

import os
from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from nnunet_ramp.annotation.sides import may_be_the_same, named_for_a_side
from nnunet_ramp.errors import some_of
from nnunet_ramp.report.dataset.survey import CaseSurvey
from nnunet_ramp.report.scans import Scans
from nnunet_ramp.storage.dataset.ct_window import ct_channels
from nnunet_ramp.storage.dataset.freshness import changed_key
from nnunet_ramp.storage.folders import PREPROCESSED, read_json

Surveys = Mapping[str, CaseSurvey]
_FEW_PATIENTS = 3
_ODD_SIZE = 4
_OFF_CENTRE = 0.1


def find_problems(scans: Scans, surveys: Surveys) -> list[str]:
    checks = (_against_table, _same_anatomy, _rare, _orientations, _sides, _sizes, _hounsfield, _stale)
    return [problem for check in checks for problem in check(scans, surveys)]


def _against_table(scans: Scans, surveys: Surveys) -> Iterator[str]:
    found = {case: scans.table.cases[case].contradictions(scans.scheme, each.values) for case, each in surveys.items()}
    for name in scans.scheme.outlines:
        unlisted, empty = ([case for case, kinds in found.items() if name in kinds[kind]] for kind in (0, 1))
        if unlisted:
            yield (
                f"{name} is drawn in {some_of(unlisted, 4)}, but the annotation table says that it is not annotated "
                "there. Convert or annotate the dataset again."
            )
        if empty:
            yield (
                f"{name} is listed as outlined in {some_of(empty, 4)}, but has no voxel there, so training takes it "
                "for absent. If it is not, convert or annotate the dataset again."
            )


def _same_anatomy(scans: Scans, _: Surveys) -> Iterator[str]:
    shown_together = {frozenset(record.marked) for record in scans.table.cases.values()}
    for first, second in combinations(scans.scheme.structures, 2):
        apart = scans.scheme.hierarchy.nested(first, second) or any({first, second} <= each for each in shown_together)
        if not apart and may_be_the_same(first, second):
            yield (
                f"{first} and {second} may be the same anatomy, and no case outlines both. As separate classes they "
                "compete for the same voxels. Convert again with one name for both, or one as a part of the other."
            )


def _rare(scans: Scans, surveys: Surveys) -> Iterator[str]:
    for name in scans.scheme.structures:
        patients = {
            record.patient_key(case)
            for case, record in scans.table.cases.items()
            if name in record.annotated and name in surveys[case].sizes
        }
        if len(patients) < _FEW_PATIENTS:
            yield (
                f"{name} is outlined in {len(patients)} patient{'' if len(patients) == 1 else 's'}: too few to learn "
                "its variety, or to give its score an interval. Annotate more."
            )


def _orientations(scans: Scans, surveys: Surveys) -> Iterator[str]:
    axes = {case: found.grid.directions for case, found in surveys.items() if found.grid.directions is not None}
    if not axes:
        return
    mean = np.mean(list(axes.values()), axis=0)
    usual = max(axes.values(), key=lambda directions: float((directions * mean).sum()))
    # Oblique stacks differ by tens of degrees. A flipped or swapped axis differs by 90 or more.
    if turned := [
        case for case, directions in axes.items() if (directions * usual).sum(axis=1).min() < np.cos(np.radians(75))
    ]:
        yield (
            f"The network would see {some_of(turned, 4)} flipped or turned against the other scans. Converting the "
            "dataset with `nnunet-ramp convert` or `merge` gives it one orientation."
        )


def _sides(scans: Scans, surveys: Surveys) -> Iterator[str]:
    for name in scans.scheme.structures:
        if not named_for_a_side(name):
            continue
        drawn = [case for case, record in scans.table.cases.items() if name in record.annotated]
        places = {case: surveys[case].leftward[name] for case in drawn if name in surveys[case].leftward}
        sides = ([case for case, place in places.items() if sign * place > _OFF_CENTRE] for sign in (1, -1))
        fewer, more = sorted(sides, key=len)
        if fewer:
            yield (
                f"{name} lies on one side in {some_of(fewer, 4)}, and on the other in {some_of(more, 2)}. Check for "
                "swapped names or mirrored images."
            )


def _sizes(scans: Scans, surveys: Surveys) -> Iterator[str]:
    for name in scans.scheme.structures:
        sizes = {
            case: found.sizes[name]
            for case, found in surveys.items()
            if name in found.sizes and name in scans.table.cases[case].annotated
        }
        if len(sizes) < 5 or scans.scheme.ignore is not None:  # Scribbles have no size to speak of.
            continue
        low, usual, high = np.percentile(list(sizes.values()), (25, 50, 75))
        odd = [case for case, size in sizes.items() if not usual / _ODD_SIZE < size < usual * _ODD_SIZE]
        if odd and high < 2 * low:  # A tumour's size varies too much for any to be odd.
            yield (
                f"{name} is over {_ODD_SIZE} times smaller or larger than usual in {some_of(odd, 4)}. Check for an "
                "unfinished outline or a wrong spacing."
            )


def _hounsfield(scans: Scans, surveys: Surveys) -> Iterator[str]:
    for channel in ct_channels(scans.dataset_json):
        if shifted := [case for case, found in surveys.items() if found.facts.intensity[channel][0] >= 0]:
            yield (
                f"The CT of {some_of(shifted, 4)} has next to no negative values, so it may not be in Hounsfield "
                "units. nnU-Net applies one window to all CT scans: export them again with their rescale applied."
            )


def _stale(scans: Scans, _: Surveys) -> Iterator[str]:
    copy = scans.dataset.preprocessed / "dataset.json" if os.environ.get(PREPROCESSED) else None
    if copy and copy.is_file() and changed_key(scans.dataset_json, read_json(copy)):
        yield (
            "The dataset has changed since it was preprocessed. "
            f"Run `nnUNetv2_plan_and_preprocess -d {scans.dataset.id}` again."
        )
