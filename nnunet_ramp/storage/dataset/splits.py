"""Folds that are stratified by what is annotated, and grouped by patient."""

from collections import Counter

from nnunet_ramp.annotation.table import AnnotationTable
from nnunet_ramp.storage.folders import Dataset, read_json

FOLDS = 5
SPLITS_FILE = "splits_final.json"


def make_splits(table: AnnotationTable) -> list[dict[str, list[str]]]:
    """nnU-Net's `train` and `val` lists for up to five folds; fewer, or none, where the cases give no more.

    Every fold trains on every structure, so a structure's only patient is never validated. A validation patient's
    other scans are in neither list. The same table always gives the same folds.
    """
    patients: dict[int | str, list[str]] = {}
    for case, record in sorted(table.cases.items()):
        patients.setdefault(case if record.patient is None else record.patient, []).append(case)

    shown = {key: {name for case in cases for name in table.cases[case].marked} for key, cases in patients.items()}
    holders = Counter(name for names in shown.values() for name in names)
    strata = {key: _strata(table, cases) for key, cases in patients.items()}
    sizes = Counter(stratum for own in strata.values() for stratum in own)

    members: list[list[int | str]] = [[] for _ in range(FOLDS)]
    held_out: list[Counter[str]] = [Counter() for _ in range(FOLDS)]
    filled: list[Counter[tuple[str, str]]] = [Counter() for _ in range(FOLDS)]
    rarest_first = {key: sorted(own, key=lambda stratum: (sizes[stratum], stratum)) for key, own in strata.items()}
    candidates = [key for key in patients if strata[key]]
    for key in sorted(candidates, key=lambda key: [(sizes[stratum], stratum) for stratum in rarest_first[key]]):
        allowed = [fold for fold in range(FOLDS) if all(held_out[fold][n] + 1 < holders[n] for n in shown[key])]
        if not allowed or len(patients) == 1:
            continue
        load = {fold: [filled[fold][stratum] for stratum in rarest_first[key]] for fold in allowed}
        chosen = min((load[fold][0], sum(load[fold]), len(members[fold]), fold) for fold in allowed)[-1]
        members[chosen].append(key)
        held_out[chosen].update(shown[key])
        filled[chosen].update(strata[key])

    splits = []
    for keys in filter(None, members):
        withheld = {case for key in keys for case in patients[key]}
        splits.append(
            {
                "train": sorted(set(table.cases) - withheld),
                "val": sorted(case for case in withheld if table.cases[case].can_validate),
            }
        )
    return splits


def has_folds(dataset: Dataset) -> bool:
    """Whether a planned dataset has a fold 0. Without a table, nnU-Net makes its own."""
    if (path := dataset.preprocessed / SPLITS_FILE).is_file():
        return bool(read_json(path))
    table = AnnotationTable.from_dataset_json(read_json(dataset.preprocessed / "dataset.json"))
    return table is None or bool(make_splits(table))


def _strata(table: AnnotationTable, cases: list[str]) -> set[tuple[str, str]]:
    """What a patient brings to a validation fold. Nothing, if none of their cases can be scored."""
    strata = set()
    for record in (table.cases[case] for case in cases):
        if record.can_validate:
            strata.add(("source", record.source))
            strata.update(("marked" if name in record.marked else "empty", name) for name in record.scored)
    return strata
