"""From a user's files to a raw nnU-Net dataset with an annotation table."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.summary import summarise
from nnunet_ramp.annotation.table import AnnotationTable
from nnunet_ramp.annotation.unions import UNIONS_KEY
from nnunet_ramp.atomic import write_text
from nnunet_ramp.conversion.case.writer import Outcome, Store
from nnunet_ramp.conversion.checks import check_coverage, check_outcomes
from nnunet_ramp.conversion.drafts.folder import drafts_folder
from nnunet_ramp.conversion.drafts.origins import Origins
from nnunet_ramp.conversion.odd_scans import check_scans
from nnunet_ramp.conversion.patients import group_numbers, splits_keeping
from nnunet_ramp.conversion.sources.dicom_source import KEY_FILE, write_key
from nnunet_ramp.conversion.sources.discovery import Survey, survey_sources
from nnunet_ramp.conversion.sources.schema import Sources, parse_sources, read_sources
from nnunet_ramp.conversion.update.earlier import Changes, EarlierDataset
from nnunet_ramp.conversion.update.ledger import write_ledger
from nnunet_ramp.conversion.update.renewal import Renewed, renew
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.imaging.channels import BYTES_PER_VOXEL
from nnunet_ramp.imaging.layout import Layout
from nnunet_ramp.imaging.names import file_name
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.storage.dataset.history import History
from nnunet_ramp.storage.dataset.publish import (
    Description,
    check_destination,
    check_not_training,
    dataset_digest,
    staged_dataset,
)
from nnunet_ramp.storage.dataset.raw_dataset import READER_KEY, OpenDataset
from nnunet_ramp.storage.dataset.splits import Splits
from nnunet_ramp.storage.dataset.versions import publish_update, staged_update
from nnunet_ramp.storage.folders import PREPROCESSED, Dataset, root, version_in

SUMMARY_FILE = "conversion.txt"
_QUICK_VOXELS = 2e9


@dataclass(frozen=True, repr=False)
class Conversion:
    """What `convert`, `merge` or `annotate` made. Printing it gives the summary."""

    dataset: Dataset
    table: AnnotationTable
    splits: Splits
    summary: str
    """The tables and remarks that the command prints."""
    changes: Changes | None = None
    """What an update did."""

    def __repr__(self) -> str:
        return f"<Conversion {self.dataset.name}: {len(self.table.cases)} cases, {len(self.splits)} folds>"

    def __str__(self) -> str:
        return self.summary


def convert(
    sources: Path | str | Mapping[str, Any],
    dataset_id: int,
    *,
    update: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
) -> Conversion:
    """Write the dataset that a sources file describes to `$nnUNet_raw`, whole or not at all.

    Args:
        sources: The file, or its content as a mapping. Paths in a mapping start from the working directory.
        dataset_id: The new dataset's id.
        update: Bring the dataset that has this id up to date, and convert only the cases that are new or have changed.
            Its patients keep their folds, and its configurations and models stay.
        overwrite: Move a dataset that has this id aside, with its results.
        dry_run: Read and check everything, and write nothing.
        workers: How many cases to hold at once. By default, one per core.

    Raises:
        RampError: With all the faults that were found.

    Example:
        clinic = {"images": "scans/{case}.nii.gz", "masks": "masks/{case}_{structure}.nii.gz"}
        convert({"name": "Chest", "channels": "CT", "structures": ["heart"], "sources": {"clinic": clinic}}, 501)
    """
    if isinstance(sources, Mapping):
        config, folder = parse_sources(sources, "The settings"), Path.cwd()
    else:
        config, folder = read_sources(Path(sources).absolute()), Path(sources).absolute().parent
    if update and overwrite:
        raise RampError("--update keeps the dataset, and --overwrite replaces it. Pass one of them.")
    has_ct = any(channel.casefold() == "ct" for channel in config.channels)
    if update:
        return _update(config, folder, dataset_id, has_ct, dry_run, workers)
    name = file_name(config.name)
    dataset = Dataset(f"Dataset{dataset_id:03d}_{name}")
    if not dry_run:
        check_destination(dataset_id, name, overwrite=overwrite, ct=has_ct)
    survey = _surveyed(config, folder, workers)
    writing = not (dry_run or survey.faults)
    with staged_dataset(dataset_id, name, overwrite=overwrite) if writing else nullcontext() as staging:
        converted = _convert(config, survey, staging, workers)
        table, cases = converted.table, survey.cases
        earlier = [
            (OpenDataset.find_raw(source.nnunet, folder), {c.given_name: c.name for c in cases if c.source == name})
            for name, source in config.sources.items()
            if source.nnunet
        ]
        splits = splits_keeping(table, earlier, any(source.patient for source in config.sources.values()), survey.notes)
        summary = converted.summary(splits)
        if staging is not None:
            converted.write_records(staging, folder, History.begun(table, converted.ties, splits))
            converted.describe(staging, converted.dataset_json, splits, summary)
    return Conversion(dataset, table, splits, summary)


def _update(
    config: Sources, folder: Path, dataset_id: int, has_ct: bool, dry_run: bool, workers: int | None
) -> Conversion:
    if not dry_run:
        check_not_training(dataset_id)
        if has_ct:
            root(PREPROCESSED)
    # A dry run converts too, into the hidden folder, since only the result tells whether a case has changed.
    with staged_update(dataset_id) as (old, staging):
        earlier = EarlierDataset(old)
        config = earlier.settled(config)
        survey = _surveyed(config, folder, workers)
        assert survey.layout is not None
        survey.layout = earlier.layout(survey.layout, survey.notes)
        converted = _convert(config, survey, staging, workers, earlier)
        table, changes = converted.table, earlier.changes(converted.cases)
        earlier.check_new_absences(config, survey.cases, table)
        history, splits = earlier.folds(table, config.structures, converted.ties, changes, staging, survey.notes)
        if not changes.lines and earlier.is_up_to_date(table, splits, converted.dataset_json):
            if not dry_run:
                converted.write_records(old.folder, folder, history)
            return Conversion(old.dataset, old.table, old.splits, f"{old.dataset.name} is up to date.", changes)
        dataset_json = earlier.next_json(converted.dataset_json)
        count = f"{len(changes.converted)} of its {len(table.cases)} cases"
        title = f"Version {version_in(dataset_json)} of {old.dataset.name}, for which {count} were converted"
        summary = "\n".join([converted.summary(splits), "", title, *changes.lines])
        if not dry_run:
            converted.write_records(staging, folder, history)
            converted.describe(staging, dataset_json, splits, summary)
            aside = publish_update(old, staging, history, dropped=(KEY_FILE,))
            summary += f"\n\nThe earlier version is in {aside}.\n{earlier.next_steps()}"
    return Conversion(old.dataset, table, splits, summary, changes)


def _surveyed(config: Sources, folder: Path, workers: int | None) -> Survey:
    survey = survey_sources(config, folder, workers)
    # With faults already known, the voxels are looked at only if that is quick.
    if survey.layout is None or (survey.faults and survey.voxels_to_read > _QUICK_VOXELS):
        survey.faults.raise_any("Nothing was written. The voxels are checked once these are mended.")
    return survey


@dataclass(frozen=True)
class _Converted:
    """All cases, checked, before they have their folds."""

    config: Sources
    survey: Survey
    cases: dict[str, Renewed]
    table: AnnotationTable
    ties: dict[str, tuple[Hashable | None, ...]]
    """What will show a later case to be the same patient's."""
    dataset_json: dict[str, Any]

    def summary(self, splits: Splits) -> str:
        facts = {case: own.outcome.facts for case, own in self.cases.items() if own.outcome.facts}
        return with_remarks(summarise(self.table, self.config.scheme(), splits, facts), self.survey.notes)

    def write_records(self, folder: Path, beside: Path, history: History) -> None:
        """The files that tell where the cases came from. `beside` is where the sources' paths start."""
        write_key(folder, self.survey.cases, self.config)
        Origins.of(self.survey.cases, drafts_folder(self.config, beside)).write(folder)
        write_ledger(folder, {case: own.entry for case, own in self.cases.items()})
        history.write(folder)

    def describe(self, staging: Path, dataset_json: dict[str, Any], splits: Splits, summary: str) -> None:
        outcomes = [own.outcome for own in self.cases.values()]
        intensities = [outcome.intensity for outcome in outcomes if outcome.intensity]
        profiles = [outcome.profile for outcome in outcomes if outcome.profile]
        Description(dataset_json, self.table, splits, intensities, profiles).write(staging)
        write_text(staging / SUMMARY_FILE, summary + "\n")


def _convert(
    config: Sources, survey: Survey, staging: Path | None, workers: int | None, earlier: EarlierDataset | None = None
) -> _Converted:
    layout = survey.layout
    assert layout is not None
    cases, faults, notes = survey.cases, survey.faults, survey.notes
    scheme = config.scheme(with_ignore=any(case.ignore is not None for case in cases))
    largest = max((prod(header.grid.shape) for header in survey.headers), default=0)
    stored = [earlier.stored(case.name) if earlier else None for case in cases]
    renewed = map_cases(
        partial(renew, Store(config, scheme, layout, staging)),
        list(zip(cases, survey.headers, stored, strict=True)),
        "Checking" if staging is None else "Updating" if earlier else "Converting",
        workers=workers,
        bytes_each=largest * (BYTES_PER_VOXEL + 4 * (len(config.channels) - 1)),
    )
    outcomes = [own.outcome for own in renewed]
    complete = not faults and not any(outcome.faults for outcome in outcomes)
    check_outcomes(config, cases, outcomes, faults, notes)
    check_scans(
        config, [(case, own.profile) for case, own in zip(cases, outcomes, strict=True) if own.profile], faults, notes
    )
    if complete:
        check_coverage(config, outcomes, faults, notes)
    faults.raise_any()

    ties = _ties(survey, outcomes)
    patients = group_numbers(ties)
    done = dict(zip((case.name for case in cases), renewed, strict=True))
    table = AnnotationTable(
        cases={
            case: own.outcome.record.model_copy(update={"patient": patients[case]})
            for case, own in done.items()
            if own.outcome.record
        },
        digest=dataset_digest(outcome.digest for outcome in outcomes),
        reading=layout.reading,
    )
    if layout.reading.stack_axes is not None:
        notes.append("Oblique stacks keep their acquisition axes, flipped to agree. Use `predict` or `prepare`")
    # An nnU-Net source's table numbers its patients anew when it grows, so those numbers do not last.
    numbered = {name for name, source in config.sources.items() if source.nnunet and not source.patient}
    lasting = {case.name: ties[case.name][case.source in numbered :] for case in cases}
    return _Converted(config, survey, done, table, lasting, _dataset_json(config, scheme, layout))


def with_remarks(summary: str, notes: Sequence[str]) -> str:
    return summary + "\n\nRemarks" + "".join(f"\n- {note}." for note in notes) if notes else summary


def _ties(survey: Survey, outcomes: Sequence[Outcome]) -> dict[str, tuple[Hashable | None, ...]]:
    """What the cases of one patient share: the patient that the source names, the PatientID, or the voxels."""
    named: dict[tuple[str, str | None], set[Hashable]] = {}
    copies: dict[str, list[str]] = {}
    for case, header, outcome in zip(survey.cases, survey.headers, outcomes, strict=True):
        if case.patient is not None:
            named.setdefault((case.source, header.patient), set()).add(case.patient)
        copies.setdefault(outcome.signature, []).append(case.name)
    if twins := [" = ".join(names) for names in copies.values() if len(names) > 1]:
        survey.notes.append(f"Copies of one scan, kept in one fold: {some_of(twins)}")
    # A PatientID that several {patient}s of one source share is an anonymiser's. Two sources may name a patient apart.
    placeholders = {patient for (_, patient), names in named.items() if len(names) > 1}
    ties: dict[str, tuple[Hashable | None, ...]] = {
        case.name: (
            case.patient,
            None if header.patient in placeholders else header.patient,
            ("scan", outcome.signature),
        )
        for case, header, outcome in zip(survey.cases, survey.headers, outcomes, strict=True)
    }
    for source in dict.fromkeys(case.source for case in survey.cases):
        unnamed = [case.name for case in survey.cases if case.source == source and case.patient is None]
        ids = [ties[case][1] for case in unnamed if ties[case][1]]
        if len(ids) > 5 and len(set(ids)) == 1:
            survey.notes.append(
                f"All {len(ids)} DICOM cases of {source} have one PatientID, and stay in one fold. If they are "
                "different patients, put {patient} into the `images` pattern"
            )
    return ties


def _dataset_json(config: Sources, scheme: LabelScheme, layout: Layout) -> dict[str, Any]:
    labels = {name: values[0] if len(values) == 1 else list(values) for name, values in scheme.values.items()}
    content: dict[str, Any] = {
        "channel_names": {str(index): name for index, name in enumerate(config.channels)},
        "labels": {"background": 0, **labels, **({} if scheme.ignore is None else {"ignore": scheme.ignore})},
        "file_ending": layout.ending,
    }
    if scheme.has_regions:
        content["regions_class_order"] = [config.value(name) for name in scheme.structures]
    if scheme.unions:
        content[UNIONS_KEY] = {name: list(parts) for name, parts in scheme.unions.items()}
    if layout.reader is not None:
        content[READER_KEY] = layout.reader
    return content
