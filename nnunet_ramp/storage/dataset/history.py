"""Which patients a dataset has ever held, and which folds may have trained on each."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError
from scipy.cluster.hierarchy import DisjointSet

from nnunet_ramp.annotation.table import AnnotationTable
from nnunet_ramp.atomic import write_json
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.dataset.splits import Splits, make_splits
from nnunet_ramp.storage.folders import read_json

HISTORY_FILE = "patient_history.json"
Role = Literal["train", "val", "out"]
"""What a fold does with a patient: trains on them, holds them out to validate, or leaves them out altogether."""
_STRONGEST_FIRST: tuple[Role, ...] = ("train", "val", "out")


def training_identity(table: AnnotationTable, cases: Iterable[str]) -> str:
    """A hash that stands for a run's training cases in its checkpoints, which must not name them."""
    return table.model_copy(update={"cases": {case: table.cases[case] for case in cases}}).identity()


def short_hash(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


class Patient(BaseModel):
    cases: list[str] = []
    """None are left of a patient who has vanished from the sources, and may return."""
    ties: list[str] = []
    """Hashes of all that shows another case to be theirs: names, ids and voxels."""
    roles: list[Role] = []
    """By fold."""
    trainings: list[str] = []
    """The `training_identity` of each fold, of any version, that has had them among its training cases."""

    @property
    def is_new(self) -> bool:
        return not self.trainings  # Fold `all` has had every other.

    def pad_roles(self, folds: int) -> None:
        """A fold that is added later trains on them, unless they are left out everywhere."""
        later: Role = "out" if set(self.roles) == {"out"} else "train"
        self.roles = [*self.roles, *[later] * folds][:folds]


class History(BaseModel):
    format: Literal[1] = 1
    patients: list[Patient] = []
    made_splits: str | None = None
    """A hash of the splits that `convert` last wrote, unless they go back to a user's own."""

    @classmethod
    def begun(cls, table: AnnotationTable, ties: Mapping[str, Iterable[Hashable | None]], splits: Splits) -> Self:
        made = short_hash(splits) if splits == make_splits(table) else None
        return cls(made_splits=made).joined(table, ties).up_to(table, splits)

    @classmethod
    def of(cls, opened: OpenDataset) -> Self:
        """The stored history, up to and with the dataset's present table and splits."""
        path = opened.folder / HISTORY_FILE
        try:
            stored = cls.model_validate(read_json(path)) if path.is_file() else cls()
        except ValidationError:
            raise RampError(f"{path} is not valid. Restore it, or upgrade nnunet-ramp.") from None
        return stored.up_to(opened.table, opened.splits)

    def joined(self, table: AnnotationTable, ties: Mapping[str, Iterable[Hashable | None]]) -> Self:
        """With the table's cases in place of the earlier ones. Patients who turn out to share a tie become one."""
        patients = [own.model_copy(update={"cases": []}) for own in self.patients]
        links: list[list[Hashable]] = [
            [*own.ties, *(short_hash(("case", c)) for c in own.cases)] for own in self.patients
        ]
        for case in table.cases:
            hashed = [short_hash(tie) for tie in (("case", case), *ties.get(case, ())) if tie is not None]
            patients.append(Patient(cases=[case], ties=hashed))
            links.append([*hashed, ("in this table", table.patient_of(case))])
        sets, first_with = DisjointSet(range(len(patients))), dict[Hashable, int]()
        for number, own_links in enumerate(links):
            for link in own_links:
                sets.merge(number, first_with.setdefault(link, number))
        groups = sorted(map(sorted, sets.subsets()))
        return self.model_copy(update={"patients": [_as_one([patients[at] for at in group]) for group in groups]})

    def write(self, folder: Path, *, with_ties: bool = True) -> None:
        """Training needs no ties, so the copy beside the preprocessed data has none."""
        hidden: Any = None if with_ties else {"patients": {"__all__": {"ties"}}}
        write_json(folder / HISTORY_FILE, self.model_dump(exclude=hidden))

    def up_to(self, table: AnnotationTable, splits: Splits) -> Self:
        """With the roles that these splits give, and as if each of their folds had been trained."""
        history = self.joined(table, {})
        sides = [{side: set(cases) & table.cases.keys() for side, cases in split.items()} for split in splits]
        everyone, *identities = (training_identity(table, own) for own in (table.cases, *(s["train"] for s in sides)))
        for patient in history.patients:
            patient.pad_roles(len(splits))
            if not patient.cases:
                continue
            for fold, split in enumerate(sides):
                if not split["train"].isdisjoint(patient.cases):
                    patient.roles[fold] = "train"
                elif not split["val"].isdisjoint(patient.cases):
                    patient.roles[fold] = "val"
                # A patient who has lost their labels is in neither list, and keeps their place.
                elif patient.roles[fold] != "val" or any(table.cases[case].can_validate for case in patient.cases):
                    patient.roles[fold] = "out"
            taught = (own for own, role in zip(identities, patient.roles, strict=True) if role == "train")
            patient.trainings = sorted({*patient.trainings, everyone, *taught})
        return history


def _as_one(patients: list[Patient]) -> Patient:
    known = [own.roles for own in patients if own.roles]
    return Patient(
        cases=sorted(case for own in patients for case in own.cases),
        ties=sorted({tie for own in patients for tie in own.ties}),
        roles=[min(roles, key=_STRONGEST_FIRST.index) for roles in zip(*known, strict=False)],
        trainings=sorted({identity for own in patients for identity in own.trainings}),
    )
