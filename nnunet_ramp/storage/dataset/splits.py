"""Folds that are stratified by what is annotated, and grouped by patient."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from nnunet_ramp.annotation.table import AnnotationTable
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.folders import read_json

FOLDS = 5
SPLITS_FILE = "splits_final.json"
Splits = list[dict[str, list[str]]]
"""The `train` and `val` cases of each fold."""
_Key = TypeVar("_Key")


def make_splits(table: AnnotationTable) -> Splits:
    """nnU-Net's `train` and `val` lists for up to five folds; fewer, or none, where the cases give no more.

    Every fold trains on every structure, so a structure's only patient is never validated. A validation patient's
    other scans are in neither list. The same table always gives the same folds.
    """
    patients: dict[int | str, list[str]] = {}
    for case, record in sorted(table.cases.items()):
        patients.setdefault(record.patient_key(case), []).append(case)

    splits = []
    for keys in filter(None, spread_patients(table, patients, {}, FOLDS)):
        withheld = {case for key in keys for case in patients[key]}
        splits.append(
            {
                "train": sorted(set(table.cases) - withheld),
                "val": sorted(case for case in withheld if table.cases[case].can_validate),
            }
        )
    return splits


def spread_patients(
    table: AnnotationTable, patients: Mapping[_Key, list[str]], settled: Mapping[_Key, Sequence[int]], folds: int
) -> list[list[_Key]]:
    """The patients whom each fold validates. The `settled` ones have their folds, and the others even those out."""
    shown = {key: {name for case in cases for name in table.cases[case].marked} for key, cases in patients.items()}
    holders = Counter(name for names in shown.values() for name in names)
    strata = {key: _strata(table, cases) for key, cases in patients.items()}
    sizes = Counter(stratum for brought in strata.values() for stratum in brought)

    members: list[list[_Key]] = [[] for _ in range(folds)]
    held_out: list[Counter[str]] = [Counter() for _ in range(folds)]
    filled: list[Counter[tuple[str, str]]] = [Counter() for _ in range(folds)]

    def place(key: _Key, fold: int) -> None:
        members[fold].append(key)
        held_out[fold].update(shown[key])
        filled[fold].update(strata[key])

    for key, own in settled.items():
        for fold in own:
            place(key, fold)
    rarest_first = {
        key: sorted(brought, key=lambda stratum: (sizes[stratum], stratum)) for key, brought in strata.items()
    }
    candidates = [key for key in patients if strata[key] and key not in settled]
    for key in sorted(candidates, key=lambda key: [(sizes[stratum], stratum) for stratum in rarest_first[key]]):
        allowed = [fold for fold in range(folds) if all(held_out[fold][n] + 1 < holders[n] for n in shown[key])]
        if not allowed or len(patients) == 1:
            continue
        load = {fold: [filled[fold][stratum] for stratum in rarest_first[key]] for fold in allowed}
        place(key, min((load[fold][0], sum(load[fold]), len(members[fold]), fold) for fold in allowed)[-1])
    return members


def read_splits(path: Path) -> Splits:
    try:
        return [{side: [str(case) for case in split[side]] for side in ("train", "val")} for split in read_json(path)]
    except (KeyError, TypeError):
        raise RampError(f"{path} is not a list of splits with 'train' and 'val'. Mend or remove it.") from None


def chosen_splits(files: Iterable[Path], table: AnnotationTable | None) -> Splits:
    """The first of these files' splits that a person chose, as they are neither nnU-Net's random ones nor ours."""
    from nnunetv2.utilities.crossval_split import generate_crossval_split

    def unordered(splits: Splits) -> list[tuple[set[str], set[str]]]:
        return [(set(split["train"]), set(split["val"])) for split in splits]

    for splits in filter(None, map(read_splits, files)):
        listed = sorted(listed_cases(splits))
        random = generate_crossval_split(listed, seed=12345) if len(listed) >= FOLDS else []
        if unordered(splits) not in (unordered(random), unordered(make_splits(table) if table else [])):
            return splits
    return []


def listed_cases(splits: Splits) -> set[str]:
    return {case for split in splits for side in split.values() for case in side}


def leaking_cases(split: Mapping[str, Sequence[str]], table: AnnotationTable) -> list[str]:
    """The cases that a fold would be scored on though it trains on their patient."""
    trained = {table.patient_of(case) for case in split["train"] if case in table.cases}
    scored = (case for case in split["val"] if case in table.cases and table.cases[case].can_validate)
    return [case for case in scored if table.patient_of(case) in trained]


def extend_splits(table: AnnotationTable, kept: Sequence[Splits], free: Collection[str]) -> Splits:
    """The `kept` splits, each of other cases, joined fold by fold. The `free` cases are spread over those folds.

    There are as many folds as the longest of `kept` has. In the folds that a shorter one lacks, it gives the training
    cases of its first fold. A free case follows its patient. With nothing to keep, these are `make_splits`.
    """
    if not kept:
        return make_splits(table)
    placed = {table.patient_of(case) for splits in kept for case in listed_cases(splits)}
    unplaced = {case: table.cases[case] for case in free if table.patient_of(case) not in placed}
    spread = make_splits(AnnotationTable(cases=unplaced))
    joined = []
    for fold in range(max(map(len, kept))):
        parts = [splits[fold] if fold < len(splits) else {"train": splits[0]["train"], "val": []} for splits in kept]
        train, val = ([case for part in parts for case in part[side]] for side in ("train", "val"))
        held_out = {table.patient_of(case) for case in (*val, *(spread[fold]["val"] if fold < len(spread) else ()))}
        for case in sorted(free):
            if table.patient_of(case) not in held_out:
                train.append(case)
            elif table.cases[case].can_validate:
                val.append(case)
        joined.append({"train": train, "val": val})
    return joined


def _strata(table: AnnotationTable, cases: list[str]) -> set[tuple[str, str]]:
    """What a patient brings to a validation fold. Nothing, if none of their cases can be scored."""
    strata = set()
    for record in (table.cases[case] for case in cases):
        if record.can_validate:
            strata.add(("source", record.source))
            strata.update(("marked" if name in record.marked else "empty", name) for name in record.scored)
    return strata
