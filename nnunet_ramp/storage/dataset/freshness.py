"""Whether preprocessed data still is what the raw dataset would give."""

import filecmp
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_ramp.annotation.table import TABLE_KEY, AnnotationTable, identity_in
from nnunet_ramp.annotation.unions import UNIONS_KEY
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.storage.dataset.raw_dataset import READER_KEY, CaseFiles, OpenDataset
from nnunet_ramp.storage.folders import VERSION_KEY, Dataset, read_json

_DEFINING_KEYS = (
    VERSION_KEY,
    TABLE_KEY,
    "labels",
    UNIONS_KEY,
    "regions_class_order",
    "channel_names",
    "file_ending",
    READER_KEY,
)
_UNTURNED = ("SimpleITKIO", "NibabelIO")


class OutOfDate(RampError):
    """Planning and preprocessing again would mend it."""


def changed_key(raw: Mapping[str, Any], planned: Mapping[str, Any]) -> str | None:
    """The first key of `dataset.json` that shapes the preprocessed data and differs from the copy beside it."""
    raw, planned = ({**content, TABLE_KEY: identity_in(content)} for content in (raw, planned))
    return next((key for key in _DEFINING_KEYS if raw.get(key) != planned.get(key)), None)


def check_description(dataset: Dataset, plans_name: str) -> None:
    """Stop if the raw `dataset.json` has changed since planning copied it."""
    if dataset.has_raw and (
        key := changed_key(dataset.dataset_json(), read_json(dataset.preprocessed / "dataset.json"))
    ):
        what = {VERSION_KEY: "the dataset", TABLE_KEY: "the annotation table"}.get(key, f"'{key}' in dataset.json")
        raise _stale(dataset, plans_name, f"{what} has changed")


def check_cases(dataset: Dataset, table: AnnotationTable, plans: Any, configuration: Any) -> None:
    """Stop unless the table, the raw files and this configuration's preprocessed files hold the same cases.

    `plans` and `configuration` are nnU-Net's managers.
    """
    folder = dataset.preprocessed / configuration.data_identifier
    opened = OpenDataset.find(dataset)
    dataset_json, raw = opened.dataset_json, opened.files if opened.is_raw else {}
    if dataset_json.get(READER_KEY, "").endswith("WithReorient") and plans.plans["image_reader_writer"] in _UNTURNED:
        raise _stale(dataset, plans.plans_name, "its scans are now turned to one orientation")
    if raw and opened.stored_table:
        opened.check_cases_listed()
    if differing := sorted({path.stem for path in folder.glob("*.pkl")} ^ table.cases.keys()):
        stale = _stale(dataset, plans.plans_name, f"{folder.name} lacks, or has too many, cases: {some_of(differing)}")
        name = folder.name.removeprefix(f"{plans.plans_name}_")
        is_added = "inherits_from" in plans.plans["configurations"].get(name, {})
        raise OutOfDate(f"{stale} Add -c {name}, which has preprocessed data of its own.") if is_added else stale
    if lost := [path for files in raw.values() for path in (*files.images, files.label) if not path.is_file()]:
        raise RampError(f"Files of {dataset.name} are missing: {some_of(lost, 3)}. Restore them, or convert again.")

    def compare(case: str) -> None:
        reference = dataset.preprocessed / "gt_segmentations" / f"{case}{dataset_json['file_ending']}"
        same_labels = not reference.exists() or filecmp.cmp(raw[case].label, reference, shallow=False)
        if not (same_labels and _preprocesses_alike(case, raw[case], folder, plans, configuration, dataset_json)):
            hint = "" if same_labels else f" If this message stays, delete {reference} first."
            raise OutOfDate(f"{_stale(dataset, plans.plans_name, f'the files of {case} have changed')}{hint}")
        with suppress(OSError):
            (folder / f"{case}.pkl").touch()  # Spares the next start this comparison, where the folder is writable.

    # Times only raise the suspicion, because copying a dataset changes them too.
    if newer := [case for case, files in raw.items() if _changed(files) > (folder / f"{case}.pkl").stat().st_mtime]:
        map_cases(compare, newer, "Comparing newer raw files with their preprocessed cases", workers=2, threads=True)


def _changed(files: CaseFiles) -> float:
    return max(max(stat.st_mtime, stat.st_ctime) for stat in map(Path.stat, (*files.images, files.label)))


def _preprocesses_alike(
    case: str, files: CaseFiles, folder: Path, plans: Any, configuration: Any, dataset_json: dict[str, Any]
) -> bool:
    from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class

    preprocessor = configuration.preprocessor_class(verbose=False)
    fresh = preprocessor.run_case(list(map(str, files.images)), str(files.label), plans, configuration, dataset_json)
    stored = infer_dataset_class(str(folder))(str(folder), [case]).load_case(case)
    return all(
        new.shape == old.shape and np.allclose(new, old[:], atol=1e-3)
        for new, old in zip(fresh[:2], stored, strict=False)
    )


def _stale(dataset: Dataset, plans_name: str, reason: str) -> RampError:
    planner = "" if plans_name == "nnUNetPlans" else f", with the options that made {plans_name}"
    return OutOfDate(
        f"The preprocessed data of {dataset.name} is out of date: {reason}. "
        f"Run nnUNetv2_plan_and_preprocess -d {dataset.id} again{planner}."
    )
