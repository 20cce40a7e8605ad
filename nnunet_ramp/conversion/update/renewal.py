"""One case of a conversion or an update: converted only if need be, and compared with what the dataset holds."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from nnunet_ramp.annotation.table import CaseRecord
from nnunet_ramp.conversion.case.writer import Outcome, Store
from nnunet_ramp.conversion.sources.source_case import SourceCase
from nnunet_ramp.conversion.update.ledger import Entry, inputs_digest
from nnunet_ramp.errors import RampError, blaming, some_of
from nnunet_ramp.imaging.formats.readers import read_raster
from nnunet_ramp.imaging.grid import Header
from nnunet_ramp.storage.dataset.publish import case_digest
from nnunet_ramp.storage.dataset.versions import link_or_copy

Fate = Literal["added", "changed", "edited", "unchanged"]


@dataclass(frozen=True)
class StoredCase:
    """A case as the dataset holds it."""

    files: tuple[Path, ...]
    """Its images, and then its labels."""
    record: CaseRecord
    ignore: int | None
    entry: Entry | None
    may_be_edited: bool
    """Where there is no entry to tell."""


class Renewed(NamedTuple):
    outcome: Outcome
    """Of the files that the dataset will hold."""
    entry: Entry
    fate: Fate
    converted: bool


def renew(store: Store, job: tuple[SourceCase, Header, StoredCase | None]) -> Renewed:
    """Leave the case's files in the store's folder. This is a worker's job."""
    case, header, stored = job
    inputs = inputs_digest(store, case) if store.folder else ""
    if stored is None or not all(path.is_file() for path in stored.files):
        outcome = store((case, header))
        return Renewed(outcome, Entry(inputs, outcome, outcome.digest), "changed" if stored else "added", True)
    entry, digest = stored.entry, case_digest(stored.files)
    converted = entry is None or entry.inputs != inputs
    outcome = store((case, header)) if entry is None or converted else entry.outcome
    if outcome.faults or store.folder is None:
        return Renewed(outcome, Entry(inputs, outcome, outcome.digest), "changed", converted)
    staged = _staged_files(store, case.name)
    same_source = entry is not None and outcome.digest == entry.outcome.digest
    if not same_source:
        if not _hold_the_same(staged, stored.files):
            if digest != entry.outcome.digest if entry else stored.may_be_edited:
                outcome.faults.append(_conflict(case, stored))
            return Renewed(outcome, Entry(inputs, outcome, outcome.digest), "changed", converted)
        outcome.digest = digest

    for old, new in zip(stored.files, staged, strict=True):
        new.unlink(missing_ok=True)
        # Labels get edited in place, which must not reach the version that is set aside.
        (shutil.copy2 if new == staged[-1] else link_or_copy)(old, new)
    # What a user has changed in the table stays too, for as long as the source says nothing new.
    record = stored.record if entry and outcome.record == entry.outcome.record else outcome.record
    kept = replace(outcome, record=record, digest=digest)
    assert record is not None
    if digest != outcome.digest:
        with kept.faults.gathering():
            _check_edit(store, stored, record)
    fate: Fate = (
        "unchanged" if record.model_copy(update={"patient": stored.record.patient}) == stored.record else "changed"
    )
    return Renewed(
        kept, Entry(inputs, outcome, digest), "edited" if entry and digest != entry.published else fate, converted
    )


def _staged_files(store: Store, case: str) -> list[Path]:
    assert store.folder is not None
    names = [*(f"imagesTr/{case}_{index:04d}" for index in range(len(store.config.channels))), f"labelsTr/{case}"]
    return [store.folder / f"{name}{store.layout.ending}" for name in names]


def _hold_the_same(new: list[Path], old: tuple[Path, ...]) -> bool:
    """By their voxels and grids, since another version of a library may compress them differently."""
    if [path.name for path in new] != [path.name for path in old]:
        return False
    for pair in reversed(list(zip(new, old, strict=True))):
        if case_digest(pair[:1]) != case_digest(pair[1:]):
            try:
                with blaming(pair[1]):
                    first, second = map(read_raster, pair)
            except RampError:
                return False
            same_grid = np.allclose(first.grid.affine, second.grid.affine, atol=1e-4)
            if not (same_grid and np.array_equal(first.voxels, second.voxels)):
                return False
    return True


def _conflict(case: SourceCase, stored: StoredCase) -> str:
    found = (
        f"{case.name} was edited in the dataset, and its source has changed as well"
        if stored.entry
        else f"{case.name} differs from its source, and some of the dataset's files were edited since it was converted"
    )
    return f"{found}. Carry the edit over to the source if you want it, and then delete {stored.files[-1]}."


def _check_edit(store: Store, stored: StoredCase, record: CaseRecord) -> None:
    path = stored.files[-1]
    with blaming(path):
        values = set(np.unique(read_raster(path).voxels).astype(int).tolist())
        known = {0, *(value for own in store.scheme.values.values() for value in own)}
        if stored.ignore == store.scheme.ignore:
            values -= {stored.ignore}
        if odd := values - (known - {stored.ignore}):
            raise RampError(f"was edited, and holds {some_of(odd)}, which would change or have no meaning. Delete it.")
        gained, lost = record.contradictions(store.scheme, values)
        if gained or lost:
            raise RampError(
                f"was edited, and has gained or lost {some_of([*gained, *lost])}. Renew the table first with "
                "`nnunet-ramp annotate ID --overwrite`, or delete the file to get the source's labels back."
            )
