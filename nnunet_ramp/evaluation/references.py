"""Which prediction is scored against which reference, and on which structures."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import AnnotationTable, CaseRecord
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.parallel import for_each_case
from nnunet_ramp.storage.dataset.raw_dataset import annotation_of, raw_cases, reference_labels
from nnunet_ramp.storage.dataset.reader import LabelMap, LabelReader, label_files
from nnunet_ramp.storage.folders import PARTIAL_VALIDATION, VALIDATION, Dataset, read_json
from nnunet_ramp.storage.model.trained_model import Model

PredictionSource = Path | str | Mapping[str, Path]


@dataclass(frozen=True)
class Predictions:
    files: Mapping[str, Path]
    from_validation: bool = False
    """Made by the trainer from the dataset's own images, and so paired with its labels voxel by voxel."""
    note: str | None = None


@dataclass(frozen=True)
class References:
    files: Mapping[str, Path]
    records: Mapping[str, CaseRecord]
    unpredicted: int = 0
    """How many other references there are."""


def read_pair(reader: LabelReader, prediction: Path, reference: Path) -> tuple[LabelMap, LabelMap]:
    predicted, true = reader.prediction(prediction), reader.reference(reference)
    if predicted.values.shape != true.values.shape:
        raise RampError(
            f"{prediction} has the shape {predicted.values.shape}, and its reference {reference} has "
            f"{true.values.shape}. Predict on the image that the reference was drawn on."
        )
    return predicted, true


def find_predictions(dataset: Dataset, source: PredictionSource) -> Predictions:
    """From a folder of label maps, a model's folder or its name (cross-validation), or one of its folds."""
    if isinstance(source, Mapping):
        return Predictions(source)
    folder = Path(source)
    if not folder.exists() and len(folder.name.split("__")) == 3 and (dataset.results / folder).is_dir():
        folder = dataset.results / folder
    folder = folder.resolve()
    if Model.is_at(folder):
        model = Model(folder)
        model.check_trained_on(dataset, model.validated_folds())
        files = model.cross_validation_predictions()
        return Predictions(
            files, True, f"Cross-validation of {model.name}, folds: {some_of(model.validated_folds(), 20)}."
        )
    fold = folder.parent if folder.name in (VALIDATION, PARTIAL_VALIDATION) else folder
    if fold.name.startswith("fold_") and Model.is_at(fold.parent):
        model, name = Model(fold.parent), fold.name.removeprefix("fold_")
        model.check_trained_on(dataset, [name])
        note = "Fold 'all' was trained on these cases, so the scores are too good." if name == "all" else None
        return Predictions(model.fold_predictions(name), True, note)
    dataset_json = dataset.dataset_json()
    files = label_files(folder, dataset_json["file_ending"])
    if not files:
        raise RampError(
            f"{folder} holds no {dataset_json['file_ending']} file. Expected the output of nnUNetv2_predict, "
            "or a trained model's folder."
        )
    if (theirs := _dataset_json_in(folder)) is not None:
        _check_same_labels(folder, theirs, dataset_json)
    return Predictions(files)


def find_references(
    dataset: Dataset, predictions: Predictions, folder: Path | None, missing: str | None, subset: bool
) -> References:
    """The predicted cases' references: the dataset's own labels, or those in `folder`."""
    dataset_json = dataset.dataset_json()
    own_table = AnnotationTable.from_dataset_json(dataset_json)
    table: AnnotationTable | None
    if folder is None:
        files, table = reference_labels(dataset), annotation_of(dataset)
        where = f"among the training cases of {dataset.name}. For test cases, name their labels with --references"
    else:
        files, table = label_files(folder, dataset_json["file_ending"]), _table_beside(folder.resolve(), dataset_json)
        where = f"in {folder}. Expected a {dataset_json['file_ending']} file of the same name for each"
    if table is not None and missing is not None:
        raise RampError("The annotation table says what these labels are annotated for. Leave out --missing.")
    if unpaired := [case for case in predictions.files if case not in files]:
        raise RampError(f"The predictions of {some_of(unpaired)} have no reference {where}.")
    known = own_table.cases if own_table else {}
    # A fold validates only some training cases, but a test set that lost its hard cases would flatter the model.
    others = [case for case in files if case not in predictions.files]
    unpredicted = [case for case in others if case not in known]
    if folder is not None and unpredicted and not subset and not predictions.from_validation:
        raise RampError(
            f"{folder} holds references with no prediction: {some_of(unpredicted)}. "
            "Predict them too, or pass --subset to leave them out."
        )
    left_out = sum(not table or case not in table.cases or table.cases[case].can_validate for case in others)
    files = {case: files[case] for case in sorted(predictions.files)}
    if table is None:
        assert folder is not None
        annotated = _annotated_in(files, dataset_json, missing)
        alone = CaseRecord(source=folder.resolve().name, annotated=())
        fresh: dict[str, Any] = {"presence": {}, "model_labelled": (), "empty": ()}
        return References(
            files,
            {case: known.get(case, alone).model_copy(update=fresh | {"annotated": annotated[case]}) for case in files},
            left_out,
        )
    if unlisted := [case for case in files if case not in table.cases]:
        raise RampError(
            f"The annotation table does not say what {some_of(unlisted)} is annotated for. "
            "Convert or annotate the dataset again."
        )
    return References(files, {case: table.cases[case] for case in files}, left_out)


def _dataset_json_in(folder: Path) -> dict[str, Any] | None:
    """None also for the Decathlon's file of that name, which has another layout."""
    content = read_json(folder / "dataset.json") if (folder / "dataset.json").is_file() else {}
    return content if "file_ending" in content else None


def _check_same_labels(folder: Path, *dataset_jsons: Mapping[str, Any]) -> None:
    theirs, ours = (dict(LabelScheme.from_dataset_json(each).values) for each in dataset_jsons)
    if theirs != ours:
        raise RampError(
            f"{folder / 'dataset.json'} numbers its structures {theirs}, and the dataset numbers them {ours}. "
            "Name the dataset that these label maps belong to."
        )


def _table_beside(folder: Path, dataset_json: Mapping[str, Any]) -> AnnotationTable | None:
    """A dataset's own labels stay partial or model-labelled when they are named as a folder of references."""
    if (theirs := _dataset_json_in(folder.parent)) is None:
        return None
    own_folders = {files.label.parent.name for files in raw_cases(folder.parent, theirs).values()}
    is_training = folder.name in {"labelsTr", "gt_segmentations", *own_folders}
    if is_training or folder.name == "labelsTs":
        _check_same_labels(folder.parent, theirs, dataset_json)
    return AnnotationTable.from_dataset_json(theirs) if is_training else None


def _annotated_in(
    files: Mapping[str, Path], dataset_json: Mapping[str, Any], missing: str | None
) -> dict[str, tuple[str, ...]]:
    scheme = LabelScheme.from_dataset_json(dataset_json)
    if missing == "absent":
        return dict.fromkeys(files, scheme.structures)
    reader = LabelReader(dataset_json, next(iter(files.values())))
    own = scheme.own_values

    def marked(case: str) -> tuple[str, ...]:
        found = set(np.unique(reader.reference(files[case]).values).tolist())
        return tuple(name for name, members in own.items() if members & found)

    annotated = for_each_case(marked, files, "Checking references")
    gaps = {name: [case for case in files if name not in annotated[case]] for name in scheme.structures}
    if missing is None and any(gaps.values()):
        listing = "\n".join(f"  {name}: {some_of(cases, 4)}" for name, cases in gaps.items() if cases)
        raise RampError(
            f"Some references hold no voxel of a structure:\n{listing}\n"
            "Either nobody outlined it there, or it is really absent. Say which:\n"
            "  --missing unknown    # not annotated, so not scored\n"
            "  --missing absent     # really absent, so predicting it is an error"
        )
    return annotated
