"""Score predictions on what is annotated."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

from nnunet_ramp.annotation.table import CaseRecord
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.evaluation.comparison import compare_scores
from nnunet_ramp.evaluation.metrics.surface import distances as measure_distances
from nnunet_ramp.evaluation.metrics.surface import enclosing
from nnunet_ramp.evaluation.nnunet_summary import nnunet_keys
from nnunet_ramp.evaluation.references import (
    PredictionFiles,
    PredictionSource,
    References,
    find_predictions,
    find_references,
)
from nnunet_ramp.evaluation.score_files import check_scores_path, save_evaluation
from nnunet_ramp.evaluation.scores import CaseScore, Evaluation, Unit, group_score
from nnunet_ramp.evaluation.scoring import ScoredCase, score_cases
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.dataset.reader import CaseReader, StoredLabels, has_header
from nnunet_ramp.storage.folders import Dataset


def evaluate(
    dataset: int | str | Dataset,
    predictions: PredictionSource,
    *,
    output: Path | str | None = None,
    references: Path | str | None = None,
    missing: str | None = None,
    compare: PredictionSource | None = None,
    subset: bool = False,
    distances: bool = True,
    voxels: bool = False,
    tolerance: float = 2.0,
) -> Evaluation:
    """Dice, IoU, 95HD, ASD and surface Dice, on each case's annotated structures that no model filled in.

    Args:
        dataset: Its id or name.
        predictions: A folder of label maps, a model's folder (for its cross-validation), one of its folds, or
            files by case.
        output: A JSON file to write, which nnU-Net's `load_summary_json` reads. CSV files go beside it.
        references: A folder of label maps to score against, in place of the dataset's own labels.
        missing: 'absent' or 'unknown': what a structure is that one of those references lacks. Without it, that stops.
        compare: A second model's predictions of the same cases.
        subset: Leave out references, and cases of one model, that lack a prediction.
        distances: Off, only Dice and IoU are computed, which is quicker.
        voxels: Measure distances in voxels even where the spacing is known.
        tolerance: Of the surface Dice, in the distances' unit.

    Example:
        evaluate(501, "predictions", references="labelsTs").structures["heart"].dice.mean
    """
    if not (math.isfinite(tolerance) and tolerance >= 0):
        raise RampError(f"The tolerance is {tolerance}. Expected a distance of 0 or more.")
    if missing not in (None, "absent", "unknown"):
        raise RampError(f"--missing is '{missing}'. Expected 'absent' or 'unknown'.")
    opened = OpenDataset.find(dataset)
    first = find_predictions(opened, predictions)
    second = None if compare is None else find_predictions(opened, compare)
    if not first.files:
        raise RampError("There are no predictions to score.")
    if output is not None:
        check_scores_path(Path(output))
    true = find_references(opened, first, None if references is None else Path(references), missing, subset)
    cases = [case for case, record in true.records.items() if record.scored]
    if not cases:
        raise RampError(
            f"There is nothing to score {some_of(true.records)} on: they have no labels, or only model-labelled ones. "
            "Predict annotated cases, or name other labels with --references."
        )
    notes = _notes(first, true)
    if references is None and not first.from_validation:
        notes.append(
            "These are the dataset's training cases. The scores are too good if the model was trained on them."
        )
    if second is not None:
        cases = _shared(cases, first, second, subset)
        notes += [f"The second model: {second.note}"] if second.note else []
    reader = CaseReader(opened.dataset_json, true.files[cases[0]])
    some_lack_spacing = any(true.records[case].spacing is None for case in cases)
    scorer = _Scorer(reader, true, references is None, distances, voxels, tolerance, some_lack_spacing)
    structures, scores = tuple(reader.scheme.outlines), scorer.score(first, cases)
    by_structure: dict[str, list[CaseScore]] = {name: [] for name in structures}
    by_source: dict[str, dict[str, list[CaseScore]]] = defaultdict(lambda: defaultdict(list))
    for each in scores:
        by_structure[each.structure].append(each)
        by_source[each.source][each.structure].append(each)
    if unscored := [name for name, found in by_structure.items() if not found]:
        notes.append(f"Not scored and left out of the mean, since no case here annotates it: {some_of(unscored, 30)}.")
    # A union's voxels are its parts', and would count twice.
    averaged = [name for name in reader.scheme.structures if by_structure[name]] or structures
    if unions := [name for name in structures if by_structure[name] and name not in averaged]:
        notes.append(f"Unions, which have their own rows and are left out of the mean: {some_of(unions, 30)}.")
    evaluation = Evaluation(
        scores=scores,
        structures={name: group_score(found) for name, found in by_structure.items()},
        sources={
            source: {name: group_score(found[name]) for name in structures if name in found}
            for source, found in sorted(by_source.items())
        },
        overall=group_score([each for each in scores if each.structure in averaged]),
        tolerance=tolerance,
        predictions={case: first.files[case] for case in cases},
        references={case: true.files[case] for case in cases},
        keys=nnunet_keys(opened.dataset_json),
        notes=tuple(notes),
    )
    if second is not None:
        comparison = compare_scores(scores, scorer.score(second, cases), structures, averaged)
        evaluation = replace(evaluation, comparison=comparison)
    if output is not None:
        save_evaluation(evaluation, Path(output))
    return evaluation


def _notes(predictions: PredictionFiles, references: References) -> list[str]:
    notes = [predictions.note] if predictions.note else []
    if references.unpredicted:
        notes.append(f"Annotated cases that have no prediction here, and are left out: {references.unpredicted}.")
    if skipped := [case for case, record in references.records.items() if not record.scored]:
        notes.append(f"Left out, with nothing annotated to score: {some_of(skipped)}.")
    if any(record.model_labelled for record in references.records.values()):
        notes.append("Model-labelled structures are not scored.")
    return notes


def _shared(cases: list[str], first: PredictionFiles, second: PredictionFiles, subset: bool) -> list[str]:
    shared = [case for case in cases if case in second.files]
    if not shared:
        raise RampError("The two sets of predictions have no case in common. Predict the same cases with both models.")
    if not subset and (odd := sorted({*cases} - {*shared} | second.files.keys() - first.files.keys())):
        raise RampError(
            f"Only one of the two sets of predictions holds {some_of(odd)}. "
            "Predict the same cases with both models, or pass --subset to compare those that they share."
        )
    return shared


@dataclass(frozen=True)
class _Scorer:
    reader: CaseReader
    references: References
    own_labels: bool
    distances: bool
    voxels: bool
    tolerance: float
    some_lack_spacing: bool

    def score(self, predictions: PredictionFiles, cases: list[str]) -> tuple[CaseScore, ...]:
        files = {case: predictions.files[case] for case in cases}
        by_case = score_cases(self.reader, files, self.references, partial(self._measure, predictions))
        return tuple(each for found in by_case.values() for each in found)

    def _measure(self, predictions: PredictionFiles, scored: ScoredCase) -> list[CaseScore]:
        case, prediction, reference = scored.case, scored.prediction, scored.reference
        scheme, record = self.reader.scheme, self.references.records[case]
        paired_by_training = predictions.from_validation and self.own_labels
        if not (paired_by_training or reference.lies_on(prediction)):
            raise RampError(
                f"{predictions.files[case]} and {self.references.files[case]} differ in origin, spacing or direction, "
                "so their voxels do not correspond. Predict on the image that the reference was drawn on."
            )
        spacings = self._spacings(reference, record) if self.distances else {}
        # A 2D image has no surface towards the slices that it lacks.
        slices = 0 if len(reference.values) == 1 else slice(None)
        maps = prediction.values[slices], reference.values[slices]
        boxes = [ndimage.find_objects(values, len(scheme.membership()) - 1) for values in maps] if spacings else []
        found = []
        for name, overlap in scored.overlaps.items():
            measured = {}
            for unit, spacing in spacings.items():
                # Most structures are small, and a dataset may have a hundred.
                box = enclosing(
                    [by_value[value - 1] for by_value in boxes for value in scheme.outlines[name]], len(spacing)
                )
                predicted, true = (np.isin(values[box], scheme.outlines[name], kind="sort") for values in maps)
                ignored = None if scheme.ignore is None else maps[1][box] == scheme.ignore
                measured[unit] = measure_distances(predicted, true, spacing, self.tolerance, ignored, maps[1].shape)
            found.append(CaseScore(case, record.source, record.patient_key(case), name, overlap, measured))
        return found

    def _spacings(self, reference: StoredLabels, record: CaseRecord) -> dict[Unit, tuple[float, ...]]:
        """The units to measure this case in, best first, each with its spacing."""
        axes = 2 if len(reference.values) == 1 else 3
        counted: dict[Unit, tuple[float, ...]] = {"pixels": (1.0, 1.0)} if axes == 2 else {"voxels": (1.0, 1.0, 1.0)}
        spacing = reference.spacing or record.spacing
        if self.voxels or spacing is None:
            return counted
        # A spacing that comes from no header may be missing in other cases, which then need a unit in common.
        in_header = has_header(reference.properties)
        return {"mm": spacing[-axes:], **(counted if self.some_lack_spacing and not in_header else {})}
