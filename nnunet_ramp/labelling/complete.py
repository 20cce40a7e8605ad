"""A fully labelled copy of a dataset, with the missing structures filled in by a model."""

import hashlib
import pickle
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.postprocessing.remove_connected_components import (
    remove_all_but_largest_component_from_segmentation as keep_largest,
)
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ramp.annotation.table import TABLE_KEY, AnnotationTable, CaseRecord
from nnunet_ramp.atomic import write_json
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.labelling.filling import OpenLabels, uncertainty
from nnunet_ramp.labelling.review import REVIEW_FILE, Filled, Review, rank, write_review
from nnunet_ramp.parallel import for_each_case, map_cases
from nnunet_ramp.prediction.predictor import Predictor, find_device
from nnunet_ramp.storage.dataset.ct_window import QUARTILES_KEY
from nnunet_ramp.storage.dataset.publish import check_destination, staged_dataset
from nnunet_ramp.storage.dataset.raw_dataset import CaseFiles, annotation_of, raw_cases
from nnunet_ramp.storage.dataset.reader import LabelReader
from nnunet_ramp.storage.dataset.splits import SPLITS_FILE, make_splits
from nnunet_ramp.storage.folders import RAW, Dataset, root
from nnunet_ramp.storage.model.choice import DEFAULT_TRAINER, Choice, choose_models
from nnunet_ramp.storage.model.trained_model import FINAL_CHECKPOINT, Fold, Model
from nnunet_ramp.tables import aligned


@dataclass(frozen=True)
class Completion:
    dataset: Dataset
    choice: Choice
    review: tuple[Review, ...]
    """The cases that were filled in, most uncertain first."""
    folds: int
    """How many the splits have. With none, train fold `all`."""
    mirroring: bool
    """False where the model was trained without, as ours are when a structure is one-sided."""
    commands: tuple[str, ...]
    """Those that plan the new dataset, and train on it without copying its case names into prediction folders."""
    stock_command: str
    """In place of the last: the training with stock nnU-Net alone."""

    @property
    def review_file(self) -> Path:
        return self.dataset.raw / REVIEW_FILE


def complete(
    dataset: int | str,
    new_id: int,
    configurations: str | Sequence[str] = (),
    *,
    trainer: str | None = None,
    plans: str | None = None,
    folds: Sequence[Fold] = (),
    checkpoint: str = FINAL_CHECKPOINT,
    device: str | None = None,
    overwrite: bool = False,
) -> Completion:
    """Write the dataset `new_id`, in which every case has every structure. The old one is only read.

    Given labels stay as they are, and the table records the rest as model-labelled. Without configurations, the model
    is the choice of `find_best`, with its postprocessing, or else the only trained one.
    """
    old = Dataset.find(dataset)
    if new_id == old.id:
        raise RampError(f"The completed dataset needs an id of its own, and {new_id} is {old.name}. Choose another.")
    if not old.has_raw:
        raise RampError(f"The raw data of {old.name} is not in {root(RAW)}. Run this where it is.")
    name = old.name.partition("_")[2].removesuffix("Completed")[:90] + "Completed"
    new = check_destination(new_id, name, overwrite=overwrite)
    dataset_json, table = old.dataset_json(), annotation_of(old)
    cases = _cases(old, dataset_json, table)
    reader = LabelReader(dataset_json, next(iter(cases.values())).images[0])
    structures = reader.scheme.structures
    unfinished = [case for case in cases if set(table.cases[case].annotated) != set(structures)]
    if not unfinished:
        raise RampError(f"Every case of {old.name} is annotated for every structure, so there is nothing to fill in.")
    configurations = [configurations] if isinstance(configurations, str) else configurations
    choice = choose_models(old, configurations, trainer, plans, folds, checkpoint)
    _check_models(old, choice)
    held = for_each_case(lambda case: _check_case(reader, cases[case]), cases, "Checking")
    always_there = {
        structure
        for structure in structures
        if all(structure in held[case] for case in cases if structure in table.cases[case].scored)
    }
    predictor = Predictor(choice, find_device(device))
    steps = pickle.loads(choice.postprocessing.read_bytes())[1] if choice.postprocessing else []
    ending = dataset_json["file_ending"]

    with staged_dataset(new_id, name, overwrite=overwrite) as folder:
        for part in ("imagesTr", "labelsTr"):
            (folder / part).mkdir()
        for_each_case(lambda case: _copy_case(case, cases[case], folder, ending), cases, "Copying")

        def fill(case: str) -> list[Filled]:
            record, given = table.cases[case], reader.reference(cases[case].label)
            labels = OpenLabels(given.values, record, reader.scheme)
            probabilities = predictor.probabilities(*_read_image(reader, cases[case], given.values.shape))
            result = labels.fill(probabilities, dataset_json.get("regions_class_order", ()))
            for step in steps:
                result = labels.accept(result, keep_largest(result, **step))
            reader.nnunet.write_seg(result, str(folder / "labelsTr" / f"{case}{ending}"), given.properties)
            beliefs, found = labels.beliefs(probabilities), []
            for structure in labels.missing:
                mask = np.isin(result, reader.scheme.values[structure], kind="sort")
                expected = structure in always_there or structure in record.presence
                doubt = 1.0 if expected and not mask.any() else uncertainty(mask, beliefs.of(structure))
                found.append(Filled(structure, int(mask.sum()), doubt))
            return found

        filled = dict(zip(unfinished, map_cases(fill, unfinished, "Predicting", workers=1), strict=True))
        records = {case: _completed(table.cases[case], filled.get(case, ()), structures) for case in cases}
        new_table = AnnotationTable(cases=records, digest=_digest(folder), reading=table.reading)
        kept = {k: v for k, v in dataset_json.items() if k not in ("dataset", "training", "test", QUARTILES_KEY)}
        write_json(folder / "dataset.json", kept | {"numTraining": len(cases), TABLE_KEY: new_table.to_json()})
        if splits := _splits(new_table):
            write_json(folder / SPLITS_FILE, splits)
        review = rank(filled, table)
        write_review(folder / REVIEW_FILE, review)
    planning = f"nnUNetv2_plan_and_preprocess -d {new.id} --verify_dataset_integrity"
    training = f"nnUNetv2_train {new.id} {_planned_configuration(choice.models[0])} {0 if splits else 'all'}"
    commands = planning, f"{training} -tr {DEFAULT_TRAINER}"
    stock = training if predictor.mirrors else f"{training} -tr nnUNetTrainerNoMirroring"
    return Completion(new, choice, review, len(splits), predictor.mirrors, commands, stock)


def _cases(dataset: Dataset, dataset_json: Mapping[str, Any], table: AnnotationTable) -> dict[str, CaseFiles]:
    cases = raw_cases(dataset.raw, dataset_json)
    if odd := sorted(cases.keys() ^ table.cases.keys()):
        raise RampError(
            f"The images of {dataset.name} and its annotation table disagree on {some_of(odd)}. "
            "Restore the files, or convert or annotate the dataset again."
        )
    return cases


def _check_models(dataset: Dataset, choice: Choice) -> None:
    for model in choice.stages():
        model.check_trained_on(dataset, choice.folds)
        if not model.heeded_table:
            raise RampError(
                f"{model.name} was not trained with the annotation table, so it has learnt that unannotated structures "
                f"are background and would leave them empty. Train a model with -tr {DEFAULT_TRAINER}, and name that."
            )


def _check_case(reader: LabelReader, files: CaseFiles) -> set[str]:
    """Stop at a damaged file before the long work. Returns the structures that the case holds."""
    labels = reader.reference(files.label).values
    _read_image(reader, files, labels.shape)
    values = set(np.unique(labels).tolist())
    return {name for name, members in reader.scheme.values.items() if values.intersection(members)}


def _copy_case(case: str, files: CaseFiles, folder: Path, ending: str) -> None:
    """Copies, not links: reviewers will edit the new dataset."""
    for channel, image in enumerate(files.images):
        shutil.copyfile(image, folder / "imagesTr" / f"{case}_{channel:04d}{ending}")
    shutil.copyfile(files.label, folder / "labelsTr" / f"{case}{ending}")
    for original, part in ((files.images[0], "imagesTr"), (files.label, "labelsTr")):
        if (spacing := original.with_name(f"{case}.json")).is_file():  # Where nnU-Net keeps a 3D TIFF's spacing.
            shutil.copyfile(spacing, folder / part / spacing.name)


def _read_image(reader: LabelReader, files: CaseFiles, shape: tuple[int, ...]) -> tuple[Any, dict[str, Any]]:
    try:
        image, properties = reader.nnunet.read_images([str(path) for path in files.images])
    except Exception as error:  # Each of nnU-Net's readers fails in its own library's way.
        raise RampError(f"Cannot read {some_of(files.images)}: {str(error).strip()}") from None
    if image.shape[1:] != shape:
        raise RampError(f"{files.label} has the shape {shape}, and its image {image.shape[1:]}. Convert it again.")
    return image, properties


def _completed(record: CaseRecord, filled: Sequence[Filled], structures: tuple[str, ...]) -> CaseRecord:
    return record.model_copy(
        update={
            "annotated": structures,
            "model_labelled": (*record.model_labelled, *(each.structure for each in filled)),
            "empty": (*record.empty, *(each.structure for each in filled if not each.voxels)),
        }
    )


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*Tr/*")):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _splits(table: AnnotationTable) -> list[dict[str, list[str]]]:
    """Stock nnU-Net scores a validation case on every structure, so one filled structure bars the whole case."""
    barred = {
        case: record.model_copy(update={"model_labelled": record.annotated}) if record.model_labelled else record
        for case, record in table.cases.items()
    }
    return make_splits(table.model_copy(update={"cases": barred}))


def _planned_configuration(model: Model) -> str:
    """The new dataset's plans will have only nnU-Net's own configurations."""
    patch_size = PlansManager(model.plans()).get_configuration(model.configuration).patch_size
    return "2d" if len(patch_size) == 2 else "3d_fullres"


def completion_text(completion: Completion) -> str:
    rows = [["Review first", "Uncertainty", "Structure"]]
    for review in completion.review[:10]:
        first = review.filled[0]
        rows.append([review.case, f"{first.uncertainty:.3f}", first.structure + ("" if first.voxels else " (empty)")])
    lines = [
        f"Wrote {completion.dataset.raw}.",
        f"{len(completion.review)} cases hold model-labelled structures, from {completion.choice}"
        + (", with postprocessing." if completion.choice.postprocessing else "."),
    ]
    if empty := sum(bool(review.empty) for review in completion.review):
        lines.append(f"In {empty} of them a structure was left empty, and training will take it as absent there.")
    lines += ["", aligned(rows), f"The whole list is {completion.review_file}.", "", "Train on it with:"]
    lines += [f"  {command}" for command in completion.commands]
    lines += [
        "Stock nnU-Net trains on it too. It copies the case names into each prediction folder, unless you predict with "
        "its 'nnunet-ramp export':",
        f"  {completion.stock_command}",
    ]
    if not completion.mirroring:
        lines.append("That trainer does not mirror, like the model above: mirroring mixes up one-sided structures.")
    if completion.folds:
        folds = "fold 0" if completion.folds == 1 else f"folds 0 to {completion.folds - 1}"
        lines.append(f"The splits have {folds}, and validate only on cases that were complete before.")
        if completion.folds < 5:
            lines.append("Train no other numbered fold: nnU-Net would validate it on model-labelled cases.")
    else:
        lines.append("Train fold all: no case that was complete before can be held out to validate on.")
    lines.append(
        "Cross-validation on this dataset is no independent estimate: the model that filled in the labels has seen "
        "the same cases. Judge the result on a separate test set."
    )
    return "\n".join(lines)
