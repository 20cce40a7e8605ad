"""The folds of an updated dataset, in which no fold validates a patient whom it has trained on."""

from collections.abc import Collection

from nnunet_ramp.annotation.table import AnnotationTable
from nnunet_ramp.errors import some_of
from nnunet_ramp.storage.dataset.history import History, Patient, short_hash
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.dataset.splits import FOLDS, Splits, chosen_splits, spread_patients


def grown_splits(
    old: OpenDataset,
    before: History,
    after: History,
    table: AnnotationTable,
    structures: Collection[str],
    notes: list[str],
) -> Splits:
    """The old splits, with the new cases. `after` is `before` joined with the table, and gets the patients' roles."""
    ours = before.made_splits == short_hash(old.splits) or not chosen_splits(old.splits_files[:1], old.table)
    present = [patient for patient in after.patients if patient.cases]
    folds = _place_newcomers(present, table, old.splits, ours)
    left_out = _left_out(old, before)
    left_out += [set.intersection(*left_out) if left_out else set()] * (folds - len(left_out))
    splits = []
    for fold in range(folds):
        _teach_every_structure(present, table, structures, fold, left_out[fold], notes)
        train, val = (_cases(present, fold, role, left_out[fold]) for role in ("train", "val"))
        splits.append({"train": train, "val": [case for case in val if table.cases[case].can_validate]})
        if not splits[-1]["val"]:
            notes.append(f"Fold {fold} has no case left to validate on, and cannot be trained until it gets a new one")
    validated, validated_before = ({case for split in own for case in split["val"]} for own in (splits, old.splits))
    scorable_before = {case for case, record in old.table.cases.items() if record.can_validate}
    seen = [
        case
        for patient in present
        for case in patient.cases
        if table.cases[case].can_validate and not patient.is_new and set(patient.roles) == {"train"}
        if case not in validated and (case in validated_before or case not in scorable_before)
    ]
    if seen:
        notes.append(f"Trained on and never validated, as every fold has trained on their patient: {some_of(seen)}")
    if not ours:
        notes.append("Your own splits are kept, and the new patients are spread over them")
    after.made_splits = short_hash(splits) if ours else None
    return splits


def _place_newcomers(patients: list[Patient], table: AnnotationTable, splits: Splits, ours: bool) -> int:
    """Give every patient a role in each fold, and return the number of folds. Only ours grow to five."""
    known = {number: patient for number, patient in enumerate(patients) if not patient.is_new}
    settled = {key: [fold for fold, role in enumerate(own.roles) if role == "val"] for key, own in known.items()}
    places = max(FOLDS, len(splits))
    if not ours:
        # A single split that validates a fifth is one of five folds. The others hold those who are only trained on.
        listed, validated = (sum(len(split[side]) for split in splits for side in own) for own in (splits[0], ["val"]))
        places = max(len(splits), round(listed / max(1, validated)))
        if unseen := places - len(splits):
            always = [key for key, own in known.items() if set(own.roles) == {"train"}]
            settled |= {key: [len(splits) + number % unseen] for number, key in enumerate(always)}
    members = spread_patients(table, {key: own.cases for key, own in enumerate(patients)}, settled, places)
    folds = max([len(splits), *(fold + 1 for fold, keys in enumerate(members) if keys and ours)])
    for key, patient in enumerate(patients):
        if patient.is_new:
            patient.roles = ["val" if key in keys else "train" for keys in members]
        patient.pad_roles(folds)
    return folds


def _left_out(old: OpenDataset, before: History) -> list[set[str]]:
    """By fold: the cases that a user's splits do not use, though they could."""
    return [
        {
            case
            for patient in before.patients
            for case in patient.cases
            if patient.roles[fold] != "val" or old.table.cases[case].can_validate
        }.difference(split["train"], split["val"])
        for fold, split in enumerate(old.splits)
    ]


def _cases(patients: list[Patient], fold: int, role: str, left_out: set[str]) -> list[str]:
    return sorted({case for patient in patients if patient.roles[fold] == role for case in patient.cases} - left_out)


def _teach_every_structure(
    patients: list[Patient],
    table: AnnotationTable,
    structures: Collection[str],
    fold: int,
    left_out: set[str],
    notes: list[str],
) -> None:
    """A fold that would never see a structure gives up a validation patient. That way round, nothing leaks."""

    def shown_by(cases: list[str]) -> set[str]:
        records = [table.cases[case] for case in cases if case not in left_out]
        # A structure that is absent wherever it is annotated must still be annotated in some training case.
        return {name for own in records for name in own.outlined if name in own.marked or name not in marked}

    marked = {name for record in table.cases.values() for name in record.marked}
    unions = {name for record in table.cases.values() for name in record.outlined}.difference(structures)
    taught = unions | shown_by(_cases(patients, fold, "train", left_out))
    for patient in patients:
        if patient.roles[fold] == "val" and (needed := shown_by(patient.cases) - taught):
            patient.roles[fold] = "train"
            taught |= shown_by(patient.cases)
            notes.append(
                f"Fold {fold} trains on {some_of(patient.cases)} from now on, as none of its other training cases "
                f"shows {some_of(sorted(needed))}"
            )
