"""An annotation table for an existing nnU-Net dataset, whose images and labels stay as they are."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.summary import ScanFacts, summarise
from nnunet_ramp.annotation.table import TABLE_KEY, AnnotationTable, CaseRecord, SliceRange
from nnunet_ramp.arguments import as_list
from nnunet_ramp.conversion.case.annotation_status import Outline, weigh
from nnunet_ramp.conversion.case.union_outlines import left_to_others, unclear_unions, with_stored_unions
from nnunet_ramp.conversion.convert import Conversion, with_remarks
from nnunet_ramp.conversion.patients import group_numbers, patients_by_pattern, splits_keeping
from nnunet_ramp.conversion.sources.presence_table import Cell, read_presence, weak_labels
from nnunet_ramp.conversion.sources.source_case import Weak
from nnunet_ramp.conversion.union_labels import republish, with_unions
from nnunet_ramp.errors import Faults, RampError, blaming, some_of, suggestion
from nnunet_ramp.imaging.channels import scan_signature
from nnunet_ramp.imaging.formats.readers import PICTURES, read_header
from nnunet_ramp.imaging.grid import Grid, Header
from nnunet_ramp.imaging.orientation import Axes, orientation_code, reader_axes
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.storage.dataset.ct_window import (
    FINGERPRINT_FILE,
    CaseIntensity,
    ct_channels,
    measure_intensity,
)
from nnunet_ramp.storage.dataset.profile import CaseProfile, intensities_of
from nnunet_ramp.storage.dataset.publish import (
    REPLACED,
    Description,
    case_digest,
    check_not_training,
    dataset_digest,
    redescribe,
)
from nnunet_ramp.storage.dataset.raw_dataset import READER_KEY, TABLE_FILE, OpenDataset
from nnunet_ramp.storage.dataset.splits import SPLITS_FILE, make_splits
from nnunet_ramp.storage.dataset.stored_layout import layout_of, with_reorienting_reader
from nnunet_ramp.storage.folders import PREPROCESSED, RESULTS, Dataset, root


@dataclass
class _Content:
    """What a case's files hold, as nnU-Net reads them."""

    outlines: dict[str, Outline]
    facts: ScanFacts
    intensity: CaseIntensity | None
    profile: CaseProfile
    signature: str
    digest: str
    weak: dict[str, Weak]


def annotate(
    dataset: int | str,
    *,
    missing: str | Mapping[str, str] | None = None,
    table: Path | str | None = None,
    unions: Mapping[str, Sequence[str]] | None = None,
    patient: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
) -> Conversion:
    """Record what each case is annotated for, and write splits to match. Replaced files are kept under `replaced/`.

    A structure with voxels is annotated. One without is what the presence `table` says (no is absent; yes, a range
    or an empty cell is not annotated), or else what `missing` says: 'unknown' or 'absent', as one word or per
    structure. `patient` is a pattern on case names, such as '{patient}_frame*'.

    `unions` gives the parts of each. A label with the name of a union loses its value, so that no model predicts it.
    Only then do label files change, and the dataset is replaced as under `convert`'s `overwrite`.

    With no option, it takes over a table that was written or edited by hand, and keeps its case names out of
    `dataset.json`.

    Example:
        annotate(501, missing={"tumour": "absent", "liver": "unknown"})
    """
    raw = OpenDataset.find_raw(dataset)
    found, stored = raw.dataset, raw.stored_table
    unions = {name: as_list(parts) for name, parts in (unions or {}).items()}
    scheme = LabelScheme.from_dataset_json(with_unions(raw, unions))
    structures, faults = scheme.structures, Faults()
    notes: list[str] = []
    meanings = _meanings(missing, tuple(scheme.outlines))
    if stored is not None and not (overwrite or dry_run):
        if missing or table or unions or patient or raw.dataset_json[TABLE_KEY] == stored.nameless():
            raise RampError(f"{found.name} has an annotation table. Pass --overwrite to renew it; a copy is kept.")
        return _restate(raw, stored)
    if not dry_run:
        check_not_training(found.id)
        if ct_channels(raw.dataset_json):
            root(PREPROCESSED)
    old = stored.cases if stored else {}
    patients = patients_by_pattern(patient, raw.files) if patient else {}
    cells: dict[str, dict[str, Cell]] = {}
    if table is not None:
        known = {case: (old[case].source if case in old else found.name, case) for case in raw.files}
        cells = read_presence(Path(table), structures, known, faults, notes)
        faults.raise_any()

    as_stored, raw = raw, with_reorienting_reader(raw, notes)
    # Planning keeps a fingerprint that it finds, and one from the other reader may have its axes in another order.
    planned = bool(os.environ.get(PREPROCESSED)) and (found.preprocessed / FINGERPRINT_FILE).is_file()
    fingerprint = bool(ct_channels(raw.dataset_json)) or (planned and raw is not as_stored)
    results = map_cases(
        lambda case: _read(raw, case, cells.get(case, {}), fingerprint),
        list(raw.files),
        "Reading",
        workers=workers or 4,
        threads=True,
    )
    Faults(result for result in results if isinstance(result, str)).raise_any()
    contents = {
        case: content for case, content in zip(raw.files, results, strict=True) if isinstance(content, _Content)
    }
    numbers = group_numbers(
        {
            case: (patients.get(case, old[case].patient if case in old else None), ("scan", content.signature))
            for case, content in contents.items()
        }
    )
    records, ambiguous = {}, {}
    for case, content in contents.items():
        before = old.get(case)
        outlines = with_stored_unions(content.outlines, raw.scheme, before.annotated if before else ())
        drawn = [name for name, outline in outlines.items() if outline.box]
        empty = {name: _meaning(name, cells.get(case, {}), meanings, before) for name in scheme.outlines}
        empty |= dict.fromkeys(left_to_others(scheme, drawn), "unknown")
        weak = {
            name: label
            for name, label in (before.presence if before else {}).items()
            if name not in cells.get(case, {})
        }
        known_now, ambiguous[case] = weigh(case, scheme, outlines, weak | content.weak, empty, faults)
        if before is not None:
            faults += [
                f"The voxels of {name} in {case} would change their meaning. Draw all its parts in the label file, or "
                "make the change in the case's source and run `convert --update`."
                for name in unclear_unions(content.outlines, raw.scheme, before.annotated, known_now["annotated"])
            ]
            # A weak label alone is no mask, and does not make the case one to validate on.
            known_now["empty"] = [n for n in known_now["empty"] if n in before.outlined or n not in before.annotated]
        records[case] = CaseRecord(
            source=before.source if before else found.name,
            patient=numbers[case],
            spacing=before and before.spacing,
            model_labelled=tuple(n for n in (before.model_labelled if before else ()) if n in known_now["annotated"]),
            **known_now,
        )
    _check(found, scheme, records, ambiguous, faults)

    new = AnnotationTable(
        cases=records,
        digest=dataset_digest(content.digest for content in contents.values()),
        reading=layout_of(found).reading,
    )
    splits = splits_keeping(new, [(raw, {case: case for case in records})], bool(patient), notes)
    moved = not raw.splits_files or raw.splits != splits
    if moved and os.environ.get(RESULTS) and any(found.results.glob("*/fold_[0-9]*")):
        notes.append("Folds that are already trained followed the earlier splits. Train them again before scoring")
    facts = {case: content.facts for case, content in contents.items()}
    if (
        len({scan.orientation for scan in facts.values()}) > 1
        and new.reading.stack_axes
        and not raw.dataset_json.get(READER_KEY, "").endswith("WithReorient")
        and new.reading.slice_axis is None
    ):
        notes.append(f"The scans lie in several orientations. `nnunet-ramp merge {found.id} -d NEW_ID` gives them one")
    if not dry_run:
        intensities = [content.intensity for content in contents.values() if content.intensity]
        profiles = [content.profile.of_only(records[case].scored) for case, content in contents.items()]
        description = Description(with_unions(raw, unions), new, splits, intensities, profiles)
        if structures == raw.scheme.structures:
            redescribe(raw, description.files())
        else:
            new = republish(raw, description).table
            notes.append(f"Labels were renumbered. The old dataset, with any labelsTs and results, is in {REPLACED}/")
    return Conversion(found, new, splits, with_remarks(summarise(new, scheme, splits, facts), notes))


def _restate(raw: OpenDataset, table: AnnotationTable) -> Conversion:
    splits = raw.splits if raw.splits_files else make_splits(table)
    files = Description(raw.dataset_json, table, splits).files()
    redescribe(raw, {name: content for name, content in files.items() if name != SPLITS_FILE})
    notes = [f"The table is in {TABLE_FILE}, and dataset.json has a copy without the case names. No label was read"]
    return Conversion(raw.dataset, table, splits, with_remarks(summarise(table, raw.scheme, splits, {}), notes))


def _meanings(missing: str | Mapping[str, str] | None, structures: tuple[str, ...]) -> dict[str, str]:
    given = {"": missing} if isinstance(missing, str) else dict(missing or {})
    for name, word in given.items():
        if name and name not in structures:
            raise RampError(
                f"--missing names '{name}', which is no label of the dataset. {suggestion(name, structures)}"
            )
        if word.lower() not in ("unknown", "absent"):
            raise RampError(f"--missing is '{word}'. Pass unknown (nobody outlined it) or absent (really not there).")
    return {name: word.lower() for name in structures if (word := given.get(name, given.get("", "")))}


def _meaning(
    name: str, cells: Mapping[str, Cell], meanings: Mapping[str, str], before: CaseRecord | None
) -> str | None:
    if name in cells:
        return "absent" if cells[name] is False else "unknown"
    if name in meanings or before is None:
        return meanings.get(name)
    # A structure that has lost its voxels since then is ambiguous again.
    return "unknown" if name not in before.annotated else None if name in before.marked else "absent"


def _read(raw: OpenDataset, case: str, cells: Mapping[str, Cell], fingerprint: bool) -> _Content | str:
    """The case's content, or its fault."""
    files, scheme = raw.files[case], raw.scheme
    try:
        if not files.label.is_file():
            raise RampError(f"{files.label} is missing. nnU-Net needs a label file for every case, be it an empty one.")
        images, properties, stored = raw.read_case(case)
        with blaming(files.images[0]):
            if not np.isfinite([images.min(), images.max()]).all():
                raise RampError("holds NaN or infinite voxels. Replace them with the background's intensity.")
            spatial = images.shape[1] > 1 and not files.label.name.endswith(PICTURES)
            header = read_header(files.images[0]) if spatial else Header(Grid(images.shape[1:]), images.dtype)
            axes = reader_axes(files.images[0], raw.dataset_json.get(READER_KEY)) if spatial else Axes()
        weak = weak_labels(cells, header, case)
    except RampError as error:
        return str(error)
    labels = stored.values
    boxes = {value: box for value, box in enumerate(ndimage.find_objects(labels), 1) if box}
    outlines = {}
    for name, values in scheme.values.items():
        extents = [boxes[value] for value in values if value in boxes]
        box = tuple(
            slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*extents, strict=True)
        )
        outlines[name] = Outline(box or None, whole=bool(scheme.own_values[name] & boxes.keys()))
    spacing = properties["spacing"]
    return _Content(
        outlines,
        ScanFacts.measure(
            list(images), spacing if spatial else None, orientation_code(header.grid) if spatial else None
        ),
        measure_intensity(list(images), labels, spacing, scheme) if fingerprint else None,
        CaseProfile.measure(
            intensities_of(images, header), labels, axes.of_grid(header.grid), scheme, scheme.structures
        ),
        scan_signature(images[0]),
        case_digest([*files.images, files.label]),
        {
            n: axes.of_range(label, header.grid.shape) if isinstance(label, SliceRange) else label
            for n, label in weak.items()
        },
    )


def _check(
    dataset: Dataset,
    scheme: LabelScheme,
    records: Mapping[str, CaseRecord],
    ambiguous: Mapping[str, list[str]],
    faults: Faults,
) -> None:
    gaps = {name: [case for case, names in ambiguous.items() if name in names] for name in scheme.outlines}
    if any(gaps.values()):
        listing = "\n".join(f"  {name}: {some_of(cases)}" for name, cases in gaps.items() if cases)
        faults.append(
            f"Some cases of {dataset.name} hold no voxel of a structure:\n{listing}\nSay what that means with "
            "--missing unknown (nobody outlined it), --missing absent (really not there), or per case with --table."
        )
    elif never := [name for name in scheme.values if not any(name in record.outlined for record in records.values())]:
        faults.append(f"No case annotates {some_of(never)}. Remove it from dataset.json, or add cases that do.")
    faults.raise_any()
