"""The dataset that an update starts from: what must stay as it is, and what has changed."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunet_ramp.annotation.table import CASE_LISTS, AnnotationTable
from nnunet_ramp.conversion.sources.schema import Sources
from nnunet_ramp.conversion.sources.source_case import SourceCase
from nnunet_ramp.conversion.update.folds import grown_splits
from nnunet_ramp.conversion.update.ledger import read_ledger
from nnunet_ramp.conversion.update.renewal import Renewed, StoredCase
from nnunet_ramp.errors import Faults, RampError, blaming, some_of
from nnunet_ramp.imaging.channels import scan_signature
from nnunet_ramp.imaging.formats.readers import read_raster
from nnunet_ramp.imaging.layout import Layout
from nnunet_ramp.parallel import for_each_case
from nnunet_ramp.storage.dataset.history import HISTORY_FILE, History
from nnunet_ramp.storage.dataset.publish import case_digest, dataset_digest
from nnunet_ramp.storage.dataset.raw_dataset import READER_KEY, OpenDataset
from nnunet_ramp.storage.dataset.splits import Splits
from nnunet_ramp.storage.folders import RESULTS, VERSION_KEY, version_in
from nnunet_ramp.storage.model.trained_model import Model

_AFRESH = "or convert into another dataset"


@dataclass(frozen=True)
class Changes:
    """The cases that an update has touched."""

    added: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    edited: tuple[str, ...] = ()
    """Those whose files someone has edited in the dataset. The edits stay."""
    removed: tuple[str, ...] = ()
    converted: tuple[str, ...] = ()
    """Those whose voxels had to be read from the sources, whatever came of it."""
    lost: tuple[str, ...] = ()
    """Each outline that a remaining case no longer has, as `case (structure)`."""

    @property
    def lines(self) -> list[str]:
        groups = {
            "Added": self.added,
            "Changed": self.changed,
            "Edited in the dataset, and kept so": self.edited,
            "No longer in the sources, and removed": self.removed,
            "Outlines that the sources no longer give": self.lost,
        }
        return [f"  {title} ({len(cases)}): {some_of(cases)}" for title, cases in groups.items() if cases]


class EarlierDataset:
    def __init__(self, opened: OpenDataset) -> None:
        if opened.stored_table is None:
            raise RampError(f"{opened.dataset.name} was not made by `convert`, so it cannot be updated.")
        self.opened, self.table = opened, opened.table
        self._ledger = read_ledger(opened.folder)

    def settled(self, config: Sources) -> Sources:
        """The settings with new structures last, so that the others keep their label values."""
        name, scheme = self.opened.dataset.name, self.opened.scheme
        if config.channels != self.opened.channels:
            raise RampError(
                f"{name} has the channels {', '.join(self.opened.channels)}, and the sources file "
                f"{', '.join(config.channels)}. An update cannot change them. Mend `channels`, {_AFRESH}."
            )
        if lost := [own for own in scheme.structures if own not in config.structures]:
            raise RampError(
                f"{name} has {some_of(lost)}, which `structures` lacks. An update can add structures, but not remove "
                f"or rename them. Mend `structures`, {_AFRESH}."
            )
        order = sorted(scheme.structures, key=lambda own: min(scheme.own_values[own]))
        structures = tuple(dict.fromkeys([*order, *config.structures]))
        # Not `model_copy`, which would keep the cached hierarchy.
        settings: dict[str, Any] = {key: getattr(config, key) for key in Sources.model_fields}
        settings["structures"] = structures
        return Sources.model_construct(**settings)

    def layout(self, chosen: Layout, notes: list[str]) -> Layout:
        """New scans are turned as the earlier ones were, whatever most of them are like by now."""
        reading = self.table.reading
        if reading.dimensions != chosen.reading.dimensions:
            raise RampError(
                f"{self.opened.dataset.name} does not hold converted {chosen.reading.dimensions}D images, as the "
                f"sources do. Mend the sources, {_AFRESH}."
            )
        if reading.size != chosen.reading.size:
            notes.append(
                "`size` has changed. Give earlier models their scans with `predict`, and not through `prepare`"
            )
        if reading.dimensions == 2:
            return replace(chosen, reading=chosen.reading.model_copy(update={"plane_axes": reading.plane_axes}))
        return Layout(self.opened.ending, reading, self.opened.dataset_json.get(READER_KEY))

    def stored(self, case: str) -> StoredCase | None:
        if case not in self.table.cases:
            return None
        entry = self._ledger.get(case)
        may_be_edited = entry is None and self._was_edited
        return StoredCase(self._files(case), self.table.cases[case], self.opened.scheme.ignore, entry, may_be_edited)

    def changes(self, renewed: Mapping[str, Renewed]) -> Changes:
        def with_fate(fate: str) -> tuple[str, ...]:
            return tuple(sorted(case for case, own in renewed.items() if own.fate == fate))

        return Changes(
            added=with_fate("added"),
            changed=with_fate("changed"),
            edited=with_fate("edited"),
            removed=tuple(case for case in {**self.table.cases, **self.opened.files} if case not in renewed),
            converted=tuple(sorted(case for case, own in renewed.items() if own.converted)),
            lost=tuple(
                f"{case} ({name})"
                for case, own in renewed.items()
                if own.outcome.record and (before := self.table.cases.get(case))
                for name in before.scored
                if name not in own.outcome.record.scored
            ),
        )

    def check_new_absences(self, config: Sources, cases: Sequence[SourceCase], table: AnnotationTable) -> None:
        """An 'absent' for all structures was said of those that there were. Older files may just predate a new one."""
        faults = Faults()
        for case in (case for case in cases if case.name in self.table.cases):
            said = config.sources[case.source].empty
            faults += [
                f"{name} is new, and earlier cases of source {case.source} lack it. Say what that means, as in "
                f'empty = {{ "" = "absent", {name} = "unknown" }}, where "" stands for all other structures.'
                for name in table.cases[case.name].empty
                if name not in self.opened.scheme.outlines and name not in said and said.get("") == "absent"
            ]
        faults.raise_any()

    def folds(
        self,
        table: AnnotationTable,
        structures: Sequence[str],
        ties: Mapping[str, Sequence[Hashable | None]],
        changes: Changes,
        staging: Path,
        notes: list[str],
    ) -> tuple[History, Splits]:
        before = History.of(self.opened)
        if changes.removed and not (self.opened.folder / HISTORY_FILE).is_file():
            # Only their stored voxels can tell whether the removed cases have come back under other names.
            removed = {case: path for case in changes.removed if (path := self._files(case)[0]).is_file()}
            added = {case: next((staging / "imagesTr").glob(f"{case}_0000.*")) for case in changes.added}
            before = before.joined(self.table, {case: [own] for case, own in _signatures(removed).items()})
            ties = {**ties, **{case: [*ties[case], own] for case, own in _signatures(added).items()}}
        after = before.joined(table, ties)
        if all(patient.is_new for patient in after.patients if patient.cases):
            raise RampError(
                f"The sources hold none of the patients of {self.opened.dataset.name}. Check the id and the sources "
                "file. To replace the dataset, pass --overwrite in place of --update."
            )
        splits = grown_splits(self.opened, before, after, table, structures, notes)
        return after.up_to(table, splits), splits

    def is_up_to_date(self, table: AnnotationTable, splits: Splits, described: Mapping[str, Any]) -> bool:
        """If no case has changed, settings or what is known of the patients still may have."""
        old = self.opened
        return (
            (table.cases, table.reading) == (self.table.cases, self.table.reading)
            and splits == [{side: sorted(cases) for side, cases in split.items()} for split in old.splits]
            and {**self._users_keys, **described}.items() <= old.dataset_json.items()
        )

    def next_json(self, described: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._users_keys, **described, VERSION_KEY: version_in(self.opened.dataset_json) + 1}

    def next_steps(self) -> str:
        dataset = self.opened.dataset
        models = [own for own in Model.all_of(dataset) if own.trained_folds()] if os.environ.get(RESULTS) else []
        latest = [own for own in models if own.version == max(other.version for other in models) and not own.is_export]
        lines = [
            f"A model of another trainer is now {own.name}, so that training again cannot overwrite it."
            for own in latest
            if not own.heeded_table
        ]
        lines += ["Next, to train afresh:", f"  nnunet-ramp train {dataset.id}"]
        if commands := [f"  {own.continuing_command()}" for own in latest if own.heeded_table]:
            lines += ["Or, in a third of the steps:", *commands]
        return "\n".join(lines)

    @property
    def _users_keys(self) -> dict[str, Any]:
        ours = ("regions_class_order", READER_KEY, *CASE_LISTS)
        return {k: v for k, v in self.opened.dataset_json.items() if not (k in ours or k.startswith("ramp"))}

    def _files(self, case: str) -> tuple[Path, ...]:
        folder, ending = self.opened.folder, self.opened.ending
        images = (folder / "imagesTr" / f"{case}_{index:04d}{ending}" for index in range(len(self.opened.channels)))
        return (*images, folder / "labelsTr" / f"{case}{ending}")

    @cached_property
    def _was_edited(self) -> bool:
        """Without a ledger, the table's digest tells whether any file was edited, but not which."""
        try:
            digests = for_each_case(
                lambda case: case_digest(self._files(case)), self.table.cases, "Reading the dataset"
            )
        except OSError:
            return True
        return dataset_digest(digests.values()) != self.table.digest


def _signatures(images: Mapping[str, Path]) -> dict[str, Hashable]:
    def signature(case: str) -> Hashable:
        with blaming(images[case]):
            return "scan", scan_signature(read_raster(images[case]).voxels)

    return for_each_case(signature, images, "Comparing scans")
