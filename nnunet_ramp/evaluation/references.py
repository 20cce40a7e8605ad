"""Which prediction is scored against which reference, and on which structures."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import AnnotationTable, CaseRecord
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.storage.dataset.raw_dataset import (
    OpenDataset,
    check_no_gaps,
    outlined_structures,
)
from nnunet_ramp.storage.dataset.reader import CaseReader, label_files
from nnunet_ramp.storage.folders import PARTIAL_VALIDATION, PREDICTIONS_FILE, VALIDATION, read_json
from nnunet_ramp.storage.model.trained_model import Model

PredictionSource = Path | str | Mapping[str, Path]


@dataclass(frozen=True)
class PredictionFiles:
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


def find_predictions(opened: OpenDataset, source: PredictionSource) -> PredictionFiles:
    """From a folder of label maps, a model's folder or its name (cross-validation), or one of its folds."""
    if isinstance(source, Mapping):
        return PredictionFiles(source)
    dataset, folder = opened.dataset, Path(source)
    if not folder.exists() and len(folder.name.split("__")) == 3 and (dataset.results / folder).is_dir():
        folder = dataset.results / folder
    folder = folder.resolve()
    if Model.is_at(folder):
        model = Model(folder)
        model.check_trained_on(dataset, model.validated_folds())
        files = model.cross_validation_predictions()
        note = f"Cross-validation of {model.name}, folds: {some_of(model.validated_folds(), 20)}."
        return PredictionFiles(files, True, " ".join([note, *model.doubts(model.validated_folds())]))
    fold = folder.parent if folder.name in (VALIDATION, PARTIAL_VALIDATION) else folder
    if fold.name.startswith("fold_") and Model.is_at(fold.parent):
        model, name = Model(fold.parent), fold.name.removeprefix("fold_")
        model.check_trained_on(dataset, [name])
        note = "Fold 'all' was trained on these cases, so the scores are too good." if name == "all" else ""
        note = note or " ".join(model.doubts([name]))
        return PredictionFiles(model.fold_predictions(name), True, note)
    files = label_files(folder, opened.ending)
    if not files:
        raise RampError(
            f"{folder} holds no {opened.ending} file. Expected the output of nnUNetv2_predict, "
            "or a trained model's folder."
        )
    if (theirs := _dataset_json_in(folder)) is not None:
        _check_same_labels(folder / "dataset.json", LabelScheme.from_dataset_json(theirs), opened.scheme)
    if (record := folder / PREDICTIONS_FILE).is_file():
        _check_same_labels(record, LabelScheme.from_dataset_json(read_json(record)), opened.scheme)
    return PredictionFiles(files)


def find_references(
    opened: OpenDataset, predictions: PredictionFiles, folder: Path | None, missing: str | None, subset: bool
) -> References:
    """The predicted cases' references: the dataset's own labels, or those in `folder`."""
    table: AnnotationTable | None
    if folder is None:
        files, table = opened.label_files, opened.table
        where = (
            f"among the training cases of {opened.dataset.name}. For test cases, name their labels with --references"
        )
    else:
        files, table = label_files(folder, opened.ending), _table_beside(folder.resolve(), opened.scheme)
        where = f"in {folder}. Expected a {opened.ending} file of the same name for each"
    if table is not None and missing is not None:
        raise RampError("The annotation table says what these labels are annotated for. Leave out --missing.")
    if unpaired := [case for case in predictions.files if case not in files]:
        raise RampError(f"The predictions of {some_of(unpaired)} have no reference {where}.")
    known = opened.stored_table.cases if opened.stored_table else {}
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
        if joined := [case for case in files if case in known and opened.scheme.unions.keys() & known[case].annotated]:
            raise RampError(
                f"The labels of {some_of(joined)} hold a union under the value of one of its parts, and {folder} has "
                "no annotation table to say so. Leave out --references to score against the dataset's own labels."
            )
        annotated = _annotated_in(files, opened.dataset_json, missing)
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


def _check_same_labels(file: Path, *schemes: LabelScheme) -> None:
    shared = schemes[0].unions.keys() & schemes[1].unions.keys()
    theirs, ours = ({**own.values, **{name: {*own.outlines[name]} for name in shared}} for own in schemes)
    if theirs != ours:
        raise RampError(
            f"{file} numbers its structures {theirs}, and the dataset numbers them {ours}. "
            "Name the dataset that these label maps belong to."
        )


def _table_beside(folder: Path, scheme: LabelScheme) -> AnnotationTable | None:
    """A dataset's own labels stay partial or model-labelled when they are named as a folder of references."""
    if _dataset_json_in(folder.parent) is None:
        return None
    theirs = OpenDataset(folder.parent, raw=folder.name != "gt_segmentations")
    is_training = folder.name in {"labelsTr", *(path.parent.name for path in theirs.label_files.values())}
    if is_training or folder.name == "labelsTs":
        _check_same_labels(folder.parent / "dataset.json", theirs.scheme, scheme)
    return theirs.table if is_training and theirs.stored_table else None


def _annotated_in(
    files: Mapping[str, Path], dataset_json: Mapping[str, Any], missing: str | None
) -> dict[str, tuple[str, ...]]:
    reader = CaseReader(dataset_json, next(iter(files.values())))
    if missing == "absent":
        return dict.fromkeys(files, reader.scheme.structures)
    annotated = outlined_structures(reader, files)
    if missing is None:
        check_no_gaps(
            annotated,
            reader.scheme,
            "Some references",
            "  --missing unknown    # not annotated, so not scored\n"
            "  --missing absent     # really absent, so predicting it is an error",
        )
    return annotated
