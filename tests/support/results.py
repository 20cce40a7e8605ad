"""Results folders with predictions of the test's choosing, laid out by the trainer's own functions."""

import hashlib
import json
import pickle
import shutil

import numpy as np
import SimpleITK as sitk

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import without_case_names
from nnunet_ramp.evaluation.nnunet_summary import write_summary
from nnunet_ramp.evaluation.stock_cases import stock_may_score
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.dataset.reader import nnunet_reader
from nnunet_ramp.storage.dataset.splits import make_splits
from nnunet_ramp.storage.folders import PARTIAL_VALIDATION, VALIDATION, Dataset
from tests.support.phantoms import edit_json, write_image
from tests.support.stock import plan_and_preprocess

TRAINER = "nnUNetTrainerRAMP"


def budget(steps):
    return ["epochs=1", f"steps_per_epoch={steps}", "validation_steps=1", "seed=0"]


def read(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def maps_in(folder):
    paths = [*folder.glob("*.png"), *folder.glob("*.nii.gz")]
    return {path.name.partition(".")[0]: read(path) for path in sorted(paths)}


def rewrite(folder, change, output=None, spacing=None):
    """Apply `change(labels, case)` to a folder's label maps, in place or into `output`."""
    for path in sorted(folder.iterdir()):
        labels = change(read(path), path.name.partition(".")[0])
        write_image((output or folder) / path.name, labels.astype(np.uint8), spacing)
    return output or folder


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def edit_record(raw, case, **fields):
    edit_json(raw / "dataset.json", lambda content: content["ramp"]["cases"][case].update(fields))


def as_regions(raw, ignore=False, spacing=None):
    """Turn a phantom into `balls` = {1, 2} around `right_ball` = 2, beside `bar`. `left_ball` stands for `balls`."""
    content = json.loads((raw / "dataset.json").read_text())
    content["labels"] = {"background": 0, "balls": [1, 2], "right_ball": 2, "bar": 3}
    content["labels"] |= {"ignore": 4} if ignore else {}
    content["regions_class_order"] = [1, 2, 3]
    cases = content["ramp"]["cases"]
    for record in cases.values():
        record["annotated"] = [name.replace("left_ball", "balls") for name in record["annotated"]]
    (raw / "dataset.json").write_text(json.dumps(content))

    def partial(full, case):
        annotated = cases[case]["annotated"]
        labels = np.isin(full, (1, 2)) * ("balls" in annotated) * 1
        labels[(full == 2) & ("right_ball" in annotated)] = 2
        labels[(full == 3) & ("bar" in annotated)] = 3
        if ignore:
            labels[..., :8] = 4
        return labels

    rewrite(raw / "labelsFull", partial, raw / "labelsTr", spacing)


def plan(dataset_id, names=("a", "b")):
    """Real plans, with one more configuration per name."""
    plan_and_preprocess(dataset_id)
    added = {name: {"inherits_from": "2d"} for name in names}
    path = Dataset.find(dataset_id).preprocessed / "nnUNetPlans.json"
    edit_json(path, lambda plans: plans["configurations"].update(added))


def write_results(dataset_id, configuration, predict=lambda labels, case: labels, *, npz=True, trainer=TRAINER):
    """Every fold of a model that predicts `predict(full labels, case)`. It is least sure of background."""
    dataset = Dataset.find(dataset_id)
    dataset_json, table, references = (
        dataset.dataset_json(),
        OpenDataset.find(dataset).table,
        OpenDataset.find(dataset).label_files,
    )
    scheme, splits, ending = (
        LabelScheme.from_dataset_json(dataset_json),
        make_splits(table),
        dataset_json["file_ending"],
    )
    folder = dataset.model_folder(trainer, "nnUNetPlans", configuration)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    shutil.copy(dataset.preprocessed / "nnUNetPlans.json", folder / "plans.json")
    (dataset.preprocessed / "splits_final.json").write_text(json.dumps(splits))
    (folder / "dataset.json").write_text(json.dumps(without_case_names(dataset_json)))
    reader = nnunet_reader(dataset_json, next(iter(references.values())))
    never = table.cases.keys() - {case for split in splits for case in split["val"]}
    for fold, split in enumerate(splits):
        for_stock, files = stock_may_score(table, scheme.structures, split["val"], never), {}
        for case in split["val"]:
            full, properties = reader.read_seg(str(dataset.raw / "labelsFull" / f"{case}{ending}"))
            labels = predict(full[0].astype(np.uint8), case)
            place = folder / f"fold_{fold}" / (VALIDATION if case in for_stock else PARTIAL_VALIDATION)
            place.mkdir(parents=True, exist_ok=True)
            files[case] = place / f"{case}{ending}"
            reader.write_seg(labels, str(files[case]), properties)
            if npz:
                np.savez(place / f"{case}.npz", probabilities=_probabilities(labels, scheme))
                (place / f"{case}.pkl").write_bytes(pickle.dumps(properties))
        summary = folder / f"fold_{fold}" / VALIDATION / "summary.json"
        write_summary(files, references, table, without_case_names(dataset_json), summary)
    return folder


def _probabilities(labels, scheme):
    if scheme.has_regions:
        return np.stack([np.isin(labels, members) * 0.8 + 0.2 for members in scheme.values.values()]).astype("f4")
    table = np.eye(4, dtype="f4")
    table[0] = 0.55, 0.15, 0.15, 0.15
    return np.moveaxis(table[labels], -1, 0)


def without(*values):
    return lambda labels, case: np.where(np.isin(labels, values), 0, labels)


def with_speck(value):
    """A stray piece in a corner."""

    def predict(labels, case):
        labels = labels.copy()
        labels[..., -2:, -2:] = value
        return labels

    return predict
