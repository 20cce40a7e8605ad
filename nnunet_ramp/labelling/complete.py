"""A fully labelled copy of a dataset, with the missing structures filled in by a model."""

import pickle
import shutil
from collections.abc import Sequence
from pathlib import Path

from nnunetv2.postprocessing.remove_connected_components import (
    remove_all_but_largest_component_from_segmentation as keep_largest,
)
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ramp.annotation.table import CASE_LISTS, TABLE_KEY, AnnotationTable, CaseRecord
from nnunet_ramp.arguments import as_list
from nnunet_ramp.atomic import write_json
from nnunet_ramp.errors import RampError
from nnunet_ramp.labelling.completed_dataset import CompletedDataset
from nnunet_ramp.labelling.filling import OpenLabels
from nnunet_ramp.labelling.review import Filled, rank, write_review
from nnunet_ramp.parallel import for_each_case, map_cases
from nnunet_ramp.prediction.predictor import Predictor, find_device
from nnunet_ramp.prediction.review.page import REVIEW_FILE
from nnunet_ramp.storage.dataset.ct_window import ct_channels, measure_cases
from nnunet_ramp.storage.dataset.publish import (
    Description,
    case_digest,
    check_destination,
    dataset_digest,
    staged_dataset,
)
from nnunet_ramp.storage.dataset.raw_dataset import CaseFiles, OpenDataset
from nnunet_ramp.storage.dataset.reader import count_values
from nnunet_ramp.storage.dataset.splits import SPLITS_FILE, Splits, chosen_splits, make_splits
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.storage.model.choice import DEFAULT_TRAINER, Choice, choose_models
from nnunet_ramp.storage.model.trained_model import FINAL_CHECKPOINT, Fold, Model


def complete(
    dataset: int | str,
    new_id: int,
    configurations: str | Sequence[str] = (),
    *,
    trainer: str | None = None,
    plans: str | None = None,
    folds: Fold | Sequence[Fold] = (),
    checkpoint: str = FINAL_CHECKPOINT,
    device: str | None = None,
    overwrite: bool = False,
) -> CompletedDataset:
    """Write the dataset `new_id`, in which every case has every structure. The old one is only read.

    Given labels stay as they are, and the table records the rest as model-labelled. Without configurations, the model
    is the choice of `find_best`, with its postprocessing, or else the only trained one.

    Example:
        complete(501, 502).review[0].case
    """
    opened = OpenDataset.find_raw(dataset)
    old, reader, ending = opened.dataset, opened.reader, opened.ending
    if new_id == old.id:
        raise RampError(f"The completed dataset needs an id of its own, and {new_id} is {old.name}. Choose another.")
    name = old.name.partition("_")[2].removesuffix("Completed")[:90] + "Completed"
    dataset_json, table, cases = opened.dataset_json, opened.table, opened.files
    has_ct = bool(ct_channels(dataset_json))
    new = check_destination(new_id, name, overwrite=overwrite, ct=has_ct)
    opened.check_cases_listed()
    scheme, structures = opened.scheme, opened.scheme.structures
    unfinished = [case for case in cases if not scheme.is_complete(table.cases[case].annotated)]
    if not unfinished:
        raise RampError(f"Every case of {old.name} is annotated for every structure, so there is nothing to fill in.")
    choice = choose_models(old, as_list(configurations), trainer, plans, as_list(folds), checkpoint)
    _check_models(old, choice)
    # Reading every case stops at a damaged file before the long work.
    held = for_each_case(lambda case: opened.read_case(case)[2].present, cases, "Checking")
    opened.check_labels_listed(held)
    always_there = {
        name
        for name, members in scheme.values.items()
        if all(held[case].intersection(members) for case in cases if name in table.cases[case].scored)
    }
    predictor = Predictor(choice, find_device(device))
    steps = pickle.loads(choice.postprocessing.read_bytes())[1] if choice.postprocessing else []

    with staged_dataset(new_id, name, overwrite=overwrite) as folder:
        for_each_case(lambda case: _copy_case(case, cases[case], folder, ending), cases, "Copying")

        def fill(case: str) -> list[Filled]:
            record, (image, properties, given) = table.cases[case], opened.read_case(case)
            labels = OpenLabels(given.values, record, scheme, dataset_json.get("regions_class_order", ()))
            prediction = predictor.predict(image, properties["spacing"], labels.decide)
            result, guessed = labels.settled(prediction.labels, properties["spacing"])
            for step in steps:
                result = labels.accept(result, keep_largest(result, **step))
            reader.write(folder / "labelsTr" / f"{case}{ending}", result, given.properties)
            counts, found = count_values(result), []
            for structure in labels.missing:
                voxels = sum(counts[value] for value in scheme.values[structure])
                expected = structure in always_there or structure in record.presence
                lost = structure in guessed or (expected and not voxels)
                found.append(Filled(structure, voxels, 1.0 if lost else prediction.doubts[structure]))
            return found

        filled = dict(zip(unfinished, map_cases(fill, unfinished, "Predicting", workers=1), strict=True))
        records = {case: _completed(table.cases[case], filled.get(case, ()), structures) for case in cases}
        splits = _describe(folder, opened, records)
        review = rank(filled, table)
        write_review(folder / REVIEW_FILE, review)
    planning = f"nnUNetv2_plan_and_preprocess -d {new.id} --verify_dataset_integrity"
    training = f"nnUNetv2_train {new.id} {_planned_configuration(choice.models[0])} {0 if splits else 'all'}"
    commands = planning, f"{training} -tr {DEFAULT_TRAINER}"
    stock = training if predictor.mirrors else f"{training} -tr nnUNetTrainerNoMirroring"
    return CompletedDataset(new, choice, review, len(splits), predictor.mirrors, commands, stock)


def _check_models(dataset: Dataset, choice: Choice) -> None:
    for model in choice.stages():
        model.check_trained_on(dataset, choice.folds)
        if not model.heeded_table:
            raise RampError(
                f"{model.name} was not trained with the annotation table, so it has learnt that unannotated structures "
                f"are background and would leave them empty. Train a model with -tr {DEFAULT_TRAINER}, and name that."
            )


def _copy_case(case: str, files: CaseFiles, folder: Path, ending: str) -> None:
    """Copies, not links: reviewers will edit the new dataset."""
    for channel, image in enumerate(files.images):
        shutil.copyfile(image, folder / "imagesTr" / f"{case}_{channel:04d}{ending}")
    shutil.copyfile(files.label, folder / "labelsTr" / f"{case}{ending}")
    for original, part in ((files.images[0], "imagesTr"), (files.label, "labelsTr")):
        if (spacing := original.with_name(f"{case}.json")).is_file():  # Where nnU-Net keeps a 3D TIFF's spacing.
            shutil.copyfile(spacing, folder / part / spacing.name)


def _completed(record: CaseRecord, filled: Sequence[Filled], structures: tuple[str, ...]) -> CaseRecord:
    return record.model_copy(
        update={
            "annotated": tuple(dict.fromkeys([*structures, *record.annotated])),
            "model_labelled": (*record.model_labelled, *(each.structure for each in filled)),
            "empty": (*record.empty, *(each.structure for each in filled if not each.voxels)),
        }
    )


def _describe(folder: Path, old: OpenDataset, records: dict[str, CaseRecord]) -> Splits:
    dataset_json = {key: value for key, value in old.dataset_json.items() if key not in (*CASE_LISTS, TABLE_KEY)}
    write_json(folder / "dataset.json", dataset_json)
    new = OpenDataset(folder)
    digests = for_each_case(
        lambda case: case_digest([*new.files[case].images, new.files[case].label]), records, "Hashing"
    )
    table = old.table.model_copy(update={"cases": records, "digest": dataset_digest(digests.values())})
    splits = _splits(table, old)
    Description(dataset_json, table, splits, measure_cases(new) if ct_channels(dataset_json) else ()).write(folder)
    if not splits:
        (folder / SPLITS_FILE).unlink()
    return splits


def _splits(table: AnnotationTable, old: OpenDataset) -> Splits:
    """Stock nnU-Net scores a validation case on every structure, so one filled structure bars the whole case."""
    if chosen := chosen_splits(old.splits_files, old.stored_table):
        whole = {case for case, record in table.cases.items() if record.can_validate and not record.model_labelled}
        folds = [fold | {"val": [case for case in fold["val"] if case in whole]} for fold in chosen]
        return [fold for fold in folds if fold["val"]]
    barred = {
        case: record.model_copy(update={"model_labelled": record.annotated}) if record.model_labelled else record
        for case, record in table.cases.items()
    }
    return make_splits(table.model_copy(update={"cases": barred}))


def _planned_configuration(model: Model) -> str:
    """The new dataset's plans will have only nnU-Net's own configurations."""
    patch_size = PlansManager(model.plans()).get_configuration(model.configuration).patch_size
    return "2d" if len(patch_size) == 2 else "3d_fullres"
