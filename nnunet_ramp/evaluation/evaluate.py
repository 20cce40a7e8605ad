"""Score predictions on what is annotated."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from nnunet_ramp.annotation.table import CaseRecord
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.evaluation.distances import distances as measure_distances
from nnunet_ramp.evaluation.overlap import overlaps
from nnunet_ramp.evaluation.pairs import Missing, PredictionSource, find_predictions, find_references, read_pair
from nnunet_ramp.evaluation.scores import CaseScore, Evaluation, Unit, group_score
from nnunet_ramp.evaluation.workers import for_each_case
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.storage.label_maps import LabelMap, LabelReader


def evaluate(
    dataset: int | str | Dataset,
    predictions: PredictionSource,
    *,
    references: Path | str | None = None,
    missing: Missing | None = None,
    subset: bool = False,
    distances: bool = True,
    voxels: bool = False,
    tolerance: float = 2.0,
    progress: bool = True,
) -> Evaluation:
    """Dice, IoU, 95HD, ASD and surface Dice, on each case's annotated structures that no model filled in.

    Args:
        dataset: Its id or name.
        predictions: A folder of label maps, a model's folder (for its cross-validation), one of its folds, or
            files by case.
        references: A folder of label maps to score against, in place of the dataset's own labels.
        missing: What it means that one of those references holds no voxel of a structure. Without it, that stops.
        subset: Allow references that have no prediction.
        distances: Off, only Dice and IoU are computed, which is quicker.
        voxels: Measure distances in voxels even where the spacing is known.
        tolerance: Of the surface Dice, in the distances' unit.
        progress: Show a bar.

    Example:
        >>> evaluate(501, "predictions", references="labelsTs").structures["heart"].dice.mean  # doctest: +SKIP
    """
    if not (math.isfinite(tolerance) and tolerance >= 0):
        raise RampError(f"The tolerance is {tolerance}. Expected a distance of 0 or more.")
    if missing not in (None, "absent", "unknown"):
        raise RampError(f"--missing is '{missing}'. Expected 'absent' or 'unknown'.")
    dataset = dataset if isinstance(dataset, Dataset) else Dataset.find(dataset)
    predicted = find_predictions(dataset, predictions)
    if not predicted.files:
        raise RampError("There are no predictions to score.")
    true = find_references(dataset, predicted, None if references is None else Path(references), missing, subset)
    records = {case: record for case, record in true.records.items() if record.scored}
    if not records:
        raise RampError(
            f"There is nothing to score {some_of(true.records)} on: they have no labels, or only model-labelled ones. "
            "Predict annotated cases, or name other labels with --references."
        )
    reader = LabelReader(dataset.dataset_json(), true.files[next(iter(records))])
    scheme = reader.scheme
    some_lack_spacing = any(record.spacing is None for record in records.values())

    def score(case: str) -> list[CaseScore]:
        record = records[case]
        prediction, reference = read_pair(reader, predicted.files[case], true.files[case])
        if not (predicted.from_validation or reference.lies_on(prediction)):
            raise RampError(
                f"{predicted.files[case]} and {true.files[case]} differ in origin, spacing or direction, so their "
                "voxels do not correspond. Predict on the image that the reference was drawn on."
            )
        counts = overlaps(prediction.values, reference.values, scheme)
        spacings = _spacings(reference, record, voxels, some_lack_spacing) if distances else {}
        # A 2D image has no surface towards the slices that it lacks.
        slices = 0 if len(reference.values) == 1 else slice(None)
        maps = prediction.values[slices], reference.values[slices]
        ignored = None if scheme.ignore is None else maps[1] == scheme.ignore
        patient = case if record.patient is None else record.patient
        found = []
        for name in (name for name in scheme.structures if name in record.scored):
            masks = [np.isin(values, scheme.values[name], kind="sort") for values in maps] if spacings else []
            measured = {
                unit: measure_distances(masks[0], masks[1], spacing, tolerance, ignored)
                for unit, spacing in spacings.items()
            }
            found.append(CaseScore(case, record.source, patient, name, counts[name], measured))
        return found

    by_case = for_each_case(score, records, "Scoring" if progress else None)
    scores = tuple(each for found in by_case.values() for each in found)
    by_structure: dict[str, list[CaseScore]] = {name: [] for name in scheme.structures}
    by_source: dict[str, dict[str, list[CaseScore]]] = defaultdict(lambda: defaultdict(list))
    for each in scores:
        by_structure[each.structure].append(each)
        by_source[each.source][each.structure].append(each)
    notes = [predicted.note] if predicted.note else []
    if unscored := [name for name, found in by_structure.items() if not found]:
        notes.append(f"Not scored, and left out of the mean: {some_of(unscored, 30)}. No case here annotates them.")
    if skipped := [case for case in true.records if case not in records]:
        notes.append(f"Left out, with nothing annotated to score: {some_of(skipped)}.")
    if any(record.model_labelled for record in true.records.values()):
        notes.append("Model-labelled structures are not scored.")
    return Evaluation(
        scores=scores,
        structures={name: group_score(found) for name, found in by_structure.items()},
        sources={
            source: {name: group_score(found[name]) for name in scheme.structures if name in found}
            for source, found in sorted(by_source.items())
        },
        overall=group_score(scores),
        tolerance=tolerance,
        predictions={case: predicted.files[case] for case in records},
        references={case: true.files[case] for case in records},
        notes=tuple(notes),
    )


def _spacings(
    reference: LabelMap, record: CaseRecord, voxels: bool, some_lack_spacing: bool
) -> dict[Unit, tuple[float, ...]]:
    """The units to measure this case in, best first, each with its spacing."""
    axes = 2 if len(reference.values) == 1 else 3
    counted: dict[Unit, tuple[float, ...]] = {"pixels": (1.0, 1.0)} if axes == 2 else {"voxels": (1.0, 1.0, 1.0)}
    spacing = reference.spacing or record.spacing
    if voxels or spacing is None:
        return counted
    # Spacings that come from no header may be missing in other cases, which then need a unit in common.
    in_header = "sitk_stuff" in reference.properties or "nibabel_stuff" in reference.properties
    return {"mm": spacing[-axes:], **(counted if some_lack_spacing and not in_header else {})}
