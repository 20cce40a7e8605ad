"""From a user's files to a raw nnU-Net dataset with an annotation table."""

import hashlib
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.summary import summarise
from nnunet_ramp.annotation.table import TABLE_KEY, AnnotationTable
from nnunet_ramp.atomic import write_json
from nnunet_ramp.conversion.case.writer import Outcome, Store
from nnunet_ramp.conversion.checks import check_coverage, check_outcomes
from nnunet_ramp.conversion.patients import group_numbers, splits_within
from nnunet_ramp.conversion.sources.discovery import Survey, survey_sources
from nnunet_ramp.conversion.sources.schema import Sources, read_sources
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.imaging.channels import BYTES_PER_VOXEL
from nnunet_ramp.imaging.layout import Layout
from nnunet_ramp.imaging.names import file_name
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.storage.dataset.ct_window import QUARTILES_KEY, ct_channels, fingerprint, quartiles
from nnunet_ramp.storage.dataset.publish import FINGERPRINT_FILE, check_destination, staged_dataset
from nnunet_ramp.storage.dataset.raw_dataset import READER_KEY
from nnunet_ramp.storage.dataset.splits import SPLITS_FILE
from nnunet_ramp.storage.folders import PREPROCESSED, Dataset, root

SUMMARY_FILE = "conversion.txt"
_QUICK_VOXELS = 2e9


@dataclass(frozen=True)
class Conversion:
    dataset: Dataset
    table: AnnotationTable
    splits: list[dict[str, list[str]]]
    summary: str
    """The tables and remarks that the command prints."""


def convert(
    sources: Path | str, dataset_id: int, *, overwrite: bool = False, dry_run: bool = False, workers: int | None = None
) -> Conversion:
    """Write the dataset that a sources file describes to `$nnUNet_raw`, whole or not at all.

    `dry_run` reads and checks everything, and writes nothing. A `RampError` lists all faults that were found.
    """
    path = Path(sources).absolute()
    return convert_sources(
        read_sources(path), path.parent, dataset_id, overwrite=overwrite, dry_run=dry_run, workers=workers
    )


def convert_sources(
    config: Sources, folder: Path, dataset_id: int, *, overwrite: bool, dry_run: bool, workers: int | None
) -> Conversion:
    """`convert` for settings whose paths are relative to `folder`."""
    name = file_name(config.name)
    dataset = Dataset(f"Dataset{dataset_id:03d}_{name}")
    if not dry_run:
        check_destination(dataset_id, name, overwrite=overwrite)
        if any(channel.casefold() == "ct" for channel in config.channels):
            root(PREPROCESSED)
    survey = survey_sources(config, folder, workers)
    # With faults already known, the voxels are looked at only if that is quick.
    if survey.layout is None or (survey.faults and survey.voxels_to_read > _QUICK_VOXELS):
        survey.faults.raise_any("Nothing was written. The voxels are checked once these are mended.")
    assert survey.layout is not None
    writing = not (dry_run or survey.faults)
    try:
        with staged_dataset(dataset_id, name, overwrite=overwrite) if writing else nullcontext() as staging:
            return _convert(config, survey, survey.layout, dataset, staging, workers)
    except OSError as error:
        raise RampError(f"Cannot write {dataset.raw}: {error}. Nothing was changed. Check space and rights.") from error


def _convert(
    config: Sources, survey: Survey, layout: Layout, dataset: Dataset, staging: Path | None, workers: int | None
) -> Conversion:
    cases, faults, notes = survey.cases, survey.faults, survey.notes
    scheme = config.scheme(with_ignore=any(case.ignore is not None for case in cases))
    if staging is not None:
        (staging / "imagesTr").mkdir()
        (staging / "labelsTr").mkdir()
    largest = max((prod(header.grid.shape) for header in survey.headers), default=0)
    outcomes = map_cases(
        Store(config, scheme, layout, staging),
        list(zip(cases, survey.headers, strict=True)),
        "Checking" if staging is None else "Converting",
        workers=workers,
        bytes_each=largest * (BYTES_PER_VOXEL + 4 * (len(config.channels) - 1)),
    )
    complete = not faults and not any(outcome.faults for outcome in outcomes)
    check_outcomes(config, cases, outcomes, faults, notes)
    if complete:
        check_coverage(config, outcomes, faults, notes)
    faults.raise_any()

    patients = _patients(survey, outcomes)
    done = dict(zip((case.name for case in cases), outcomes, strict=True))
    table = AnnotationTable(
        cases={
            case: own.record.model_copy(update={"patient": patients[case]}) for case, own in done.items() if own.record
        },
        digest=hashlib.sha256("".join(outcome.digest for outcome in outcomes).encode()).hexdigest(),
        reading=layout.reading,
    )
    splits = splits_within(table, {case.name: case.fold_group for case in cases})
    if layout.reading.stack_axes is not None:
        notes.append("Oblique stacks keep their acquisition axes, flipped to agree. Pass new scans through `prepare`")
    facts = {case: outcome.facts for case, outcome in done.items() if outcome.facts}
    summary = with_remarks(summarise(table, config.structures, splits, facts), notes)
    if staging is not None:
        content = _dataset_json(config, scheme, layout, table)
        if intensities := [outcome.intensity for outcome in outcomes if outcome.intensity]:
            content[QUARTILES_KEY] = quartiles(intensities, ct_channels(content))
            write_json(staging / FINGERPRINT_FILE, fingerprint(intensities))
        write_json(staging / SPLITS_FILE, splits)
        write_json(staging / "dataset.json", content)
        (staging / SUMMARY_FILE).write_text(summary + "\n", encoding="utf-8", errors="replace")
    return Conversion(dataset, table, splits, summary)


def with_remarks(summary: str, notes: Sequence[str]) -> str:
    return summary + "\n\nRemarks" + "".join(f"\n- {note}." for note in notes) if notes else summary


def _patients(survey: Survey, outcomes: Sequence[Outcome]) -> dict[str, int | None]:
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
    ties = {
        case.name: (
            case.patient,
            None if header.patient in placeholders else header.patient,
            ("scan", outcome.signature),
        )
        for case, header, outcome in zip(survey.cases, survey.headers, outcomes, strict=True)
    }
    for source in dict.fromkeys(case.source for case in survey.cases):
        ids = [ties[case.name][1] for case in survey.cases if case.source == source and ties[case.name][1]]
        if len(ids) > 5 and len(set(ids)) == 1:
            survey.notes.append(
                f"All {len(ids)} DICOM cases of {source} have one PatientID, and stay in one fold. If they are "
                "different patients, put {patient} into the `images` pattern"
            )
    return group_numbers(ties)


def _dataset_json(config: Sources, scheme: LabelScheme, layout: Layout, table: AnnotationTable) -> dict[str, Any]:
    labels = {name: values[0] if len(values) == 1 else list(values) for name, values in scheme.values.items()}
    content: dict[str, Any] = {
        "channel_names": {str(index): name for index, name in enumerate(config.channels)},
        "labels": {"background": 0, **labels, **({} if scheme.ignore is None else {"ignore": scheme.ignore})},
        "numTraining": len(table.cases),
        "file_ending": layout.ending,
    }
    if scheme.has_regions:
        content["regions_class_order"] = [config.value(name) for name in scheme.structures]
    if layout.reader is not None:
        content[READER_KEY] = layout.reader
    return content | {TABLE_KEY: table.to_json()}
