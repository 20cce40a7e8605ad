"""Which cases a fold trains and validates on."""

from dataclasses import dataclass

from nnunetv2.utilities.crossval_split import generate_crossval_split

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import AnnotationTable
from nnunet_ramp.atomic import write_json
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.dataset.splits import SPLITS_FILE, Splits, leaking_cases
from nnunet_ramp.storage.folders import Dataset


@dataclass(frozen=True, repr=False)
class FoldCases:
    training: list[str]
    validation: list[str]
    never_validated: list[str]
    """The cases that none of the folds validates."""


def fold_of(dataset: Dataset, table: AnnotationTable, scheme: LabelScheme, number: int | str) -> FoldCases:
    """From `splits_final.json`, which may also be the user's own or stock nnU-Net's, and is checked accordingly."""
    if number == "all":
        splits = [{"train": sorted(table.cases), "val": sorted(table.cases)}]
        split = splits[0]
    else:
        splits = _stored_splits(dataset)
        if not 0 <= int(number) < len(splits):
            available = f"folds 0 to {len(splits) - 1}, or fold all" if splits else "fold all"
            raise RampError(f"The cases of {dataset.name} give no fold {number}. Train {available}.")
        split = splits[int(number)]
        _check_split(split, table, number, _remedy(dataset))
    taught = {name for case in split["train"] for name in table.cases[case].outlined}
    if untaught := [name for name in scheme.structures if name not in taught]:
        remedy = "" if number == "all" else _remedy(dataset)
        raise RampError(f"No training case of fold {number} annotates {some_of(untaught)}. {remedy}")
    validation = [case for case in split["val"] if table.cases[case].can_validate]
    if not validation and number != "all":
        raise RampError(f"Fold {number} has no validation case with labels to score against. {_remedy(dataset)}")
    validated = {case for other in splits for case in other["val"]}
    never = [case for case, record in table.cases.items() if not (case in validated and record.can_validate)]
    return FoldCases(list(split["train"]), validation, never)


def splits_of(dataset: OpenDataset) -> Splits:
    """A fully labelled dataset with neither folds nor a table gets those of stock nnU-Net, so that results compare."""
    if dataset.splits_files or dataset.stored_table or len(dataset.table.cases) < 5:
        return dataset.splits
    made = generate_crossval_split(sorted(dataset.table.cases), seed=12345)
    return [{part: list(map(str, cases)) for part, cases in split.items()} for split in made]


def _stored_splits(dataset: Dataset) -> Splits:
    splits = splits_of(OpenDataset.find(dataset))
    if splits and not (path := dataset.preprocessed / SPLITS_FILE).is_file():
        write_json(path, splits)
    return splits


def _check_split(split: dict[str, list[str]], table: AnnotationTable, number: int | str, remedy: str) -> None:
    if unknown := [case for case in (*split["train"], *split["val"]) if case not in table.cases]:
        raise RampError(f"Fold {number} lists cases that the dataset does not have: {some_of(unknown)}. {remedy}")
    if shared := leaking_cases(split, table):
        raise RampError(f"Fold {number} validates patients that it also trains on: {some_of(shared)}. {remedy}")


def _remedy(dataset: Dataset) -> str:
    return f"Mend {dataset.preprocessed / SPLITS_FILE}, or delete it to get stratified folds."
