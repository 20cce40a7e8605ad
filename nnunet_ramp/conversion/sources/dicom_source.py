"""A raw DICOM export as a source: any tree of series and outline sets."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path

from nnunet_ramp.conversion.drafts.records import DraftRecords
from nnunet_ramp.conversion.sources.named_outlines import check_names
from nnunet_ramp.conversion.sources.roi_names import likely_structure
from nnunet_ramp.conversion.sources.schema import Source, Sources
from nnunet_ramp.conversion.sources.source_case import OutlineSource, SourceCase
from nnunet_ramp.errors import Faults, RampError, blaming, some_of
from nnunet_ramp.imaging.channels import scan_header
from nnunet_ramp.imaging.dicom.entries import OutlineSet
from nnunet_ramp.imaging.dicom.index import DicomIndex
from nnunet_ramp.imaging.dicom.series_choice import DicomScan, choose_scans, describe, pair_outline_sets
from nnunet_ramp.imaging.formats.readers import open_segments
from nnunet_ramp.imaging.image_files import Image, ImageFiles
from nnunet_ramp.imaging.mask_placement import place
from nnunet_ramp.imaging.mask_values import Key
from nnunet_ramp.imaging.names import file_name, fits
from nnunet_ramp.tables import write_csv

KEY_FILE = "case_key.csv"
_ASKED_AT_ONCE = 20
_MANY_SCANS = 5


def dicom_cases(
    name: str, index: DicomIndex, config: Sources, records: DraftRecords, faults: Faults, notes: list[str]
) -> list[SourceCase]:
    source = config.sources[name]
    keys = dict(source.map) or {own: (own,) for own in config.outlines}
    ids = {own.id for own in index.series} | {own.id for own in index.outline_sets}
    if unknown := sorted(set(source.use + source.skip) - ids):
        notes.append(f"Ids in `use` or `skip` of {name} that its folder does not hold: {some_of(unknown)}")
    drafts = [own for own in index.outline_sets if own.is_draft and own.id not in source.skip]
    drafted = pair_outline_sets(replace(index, outline_sets=drafts), source.pair_by_frame)
    index = replace(index, outline_sets=[own for own in index.outline_sets if not (own.is_draft and own.is_prediction)])
    if lost := [own.id for own in drafts if not drafted[own]]:
        notes.append(f"Drafts in {name} whose series is not in the folder, left out: {some_of(lost)}")
    if source.map or index.outline_sets:
        names = {roi for own in index.outline_sets for roi in own.names}
        check_names(name, source, {str(key) for own in keys.values() for key in own}, names, faults, notes)
    offered = [own for own in index.outline_sets if own.id not in source.skip and _is_wanted(own, source)]
    useful = [own for own in offered if _outlined(own, keys)]
    questions, remarks = Faults(), list[str]()
    scans = choose_scans(
        replace(index, outline_sets=useful),
        config.channels,
        source.series,
        faults=questions,
        notes=remarks,
        use=source.use,
        skip=source.skip,
        by_frame=source.pair_by_frame,
    )
    if not scans and not questions:
        held = Counter(f"{own.tags.modality} '{own.tags.description}'" for own in index.series)
        raise RampError(
            f"No series in {index.folder} fits the channels of source {name}, {', '.join(config.channels)}. "
            f"It holds: {some_of(held, 30) or 'no DICOM image'}. Mend `dicom`, `channels` or `series`."
        )
    _ask(name, questions, 'series = { description = "*venous*" }    # a rule, with one table per channel', faults)

    questions, cases = Faults(), []
    scans_of = Counter(scan.series[0].tags.patient for scan in scans)
    users = Counter(own for scan in scans for own in scan.outline_sets)
    for scan in sorted(scans, key=lambda scan: scan.name):
        case, patient = file_name(f"{name}_{scan.name}"), scan.series[0].tags.patient
        if broken := [own for own in scan.series if own.damaged]:
            faults.append(
                f'{broken[0].damaged[0]} is a truncated DICOM image. Copy it again, or add "{scan.name}" to `skip` '
                f"under [sources.{name}]."
            )
            continue
        with questions.gathering():
            sets = _settle(scan, source, keys, users, partial(_without_drafts, scan, config, records))
            outlines = {own: OutlineSource(keys=keys[own], empty=source.meaning_of_empty(own)) for own in keys if sets}
            labels: dict[Image, int] = {
                ImageFiles(own.path, label=f"outline set {own.id}"): scan.outline_sets[own] for own in sets
            }
            given = patient if patient and scans_of[patient] == 1 else scan.name
            person = _person(scan, source, index.folder)
            returned = tuple(own.path for own in drafts if scan.series[0] in drafted[own])
            cases.append(
                SourceCase(
                    case, name, given, scan.images, labels, outlines, {}, person, source.spacing, drafts=returned
                )
            )
    if len(cases) > _MANY_SCANS and len({case.patient for case in cases}) == 1 and cases[0].patient:
        notes.append(
            f"All {len(cases)} cases of {name} are one patient's, and stay in one fold. If an anonymiser gave every "
            'patient one id, set patient = "study" or "folder"'
        )
    _ask(
        name,
        questions,
        'outlines = { newest = true }    # a rule; or approved = true, label = "*final*"',
        faults,
    )
    notes += [remark.replace(":", f" ({name}):", 1) for remark in remarks]
    _report_left_out(name, index, offered, useful, users, source, notes)
    if useful and not users and not faults:
        faults.append(f"No outline set of source {name} belongs to a series that fits its channels. {notes[-1]}.")
    if offered and (bare := [case.name for case in cases if not case.labels and not case.drafts]):
        notes.append(f"Scans of {name} with no outline of any structure, used as unlabelled: {some_of(bare, 20)}")
    return cases


def outline_rivals(sets: Sequence[OutlineSet], keys: Mapping[str, tuple[Key, ...]]) -> list[OutlineSet]:
    """Those of a scan's sets that have contours for the same thing as another."""
    held = {own: _outlined(own, keys, empty_too=False) for own in sets if len(sets) > 1}
    return list(dict.fromkeys(own for pair in combinations(held, 2) if held[pair[0]] & held[pair[1]] for own in pair))


def describe_outline_set(own: OutlineSet) -> str:
    facts = f"{len(own.names)} name{'s' * (len(own.names) != 1)}{dated(own.date)}{', approved' * own.approved}"
    facts += ", predicted by a model" * own.is_prediction
    return f"{own.id}  {own.modality} '{own.label}', {facts}"


def dated(date: str) -> str:
    """', of 2020-01-31 14:05' for a DICOM date, which a time may follow."""
    time = f" {date[8:10]}:{date[10:12]}" * (len(date) >= 12)
    return date and f", of {date[:4]}-{date[4:6]}-{date[6:8]}{time}"


def write_key(folder: Path, cases: Sequence[SourceCase], config: Sources) -> None:
    """For the cases of `dicom` sources, whose names say nothing: the files that each was made from."""
    rows = []
    for case in (case for case in cases if config.sources[case.source].dicom):
        roles = [*zip(config.channels, case.images, strict=False), *(("outlines", own) for own in case.labels)]
        for role, image in roles:
            files = ImageFiles.of(image)
            rows += [(case.name, role, os.path.abspath(path)) for path in files.members or [files.path]]
    if rows:
        write_csv(folder / KEY_FILE, ("case", "content", "file"), rows)


def _person(scan: DicomScan, source: Source, folder: Path) -> Hashable | None:
    """What the scans of one patient share."""
    first = scan.series[0]
    if source.patient == "folder":
        return folder.joinpath(*first.image.members[0].relative_to(folder).parts[:1])
    return first.tags.study if source.patient == "study" else first.tags.patient or None


def _is_wanted(own: OutlineSet, source: Source) -> bool:
    wanted = source.outlines
    return own.id in source.use or (
        not own.is_prediction
        and (not wanted.label or any(fits(own.label, pattern) for pattern in wanted.label))
        and wanted.modality in (None, own.modality)
        and wanted.approved in (None, own.approved)
    )


def _outlined(own: OutlineSet, keys: Mapping[str, tuple[Key, ...]], empty_too: bool = True) -> set[tuple[str, str]]:
    """The structures that the set has a name for, each with the part that the name stands for."""
    return {
        (structure, likely_structure(roi).key)
        for roi in own.names
        if empty_too or roi not in own.empty
        for structure, wanted in keys.items()
        if any(fits(roi, str(key)) for key in wanted)
    }


def _without_drafts(scan: DicomScan, config: Sources, records: DraftRecords) -> dict[OutlineSet, OutlineSet]:
    """Each set, with its untouched drafts counted as empty, so that they are no rival to what a person drew."""
    sets = {own: own for own in scan.outline_sets}
    if not any(folder.is_dir() for folder in records.folders):
        return sets
    header = scan_header(scan.images)
    if (written := records.for_scan(scan.images, config.channels, header.grid)).drafts:
        for own, channel in scan.outline_sets.items():
            with blaming(own.path):
                segments = open_segments(own.path)
            assert segments is not None
            for index, roi in enumerate(segments.names):
                # An ROI that cannot be drawn is no draft, and is a fault only if a structure takes it.
                with suppress(RampError), blaming(own.path):
                    mask = segments.draw(index, header.of_channels[channel])
                    if written.matching(place(mask, header.grid, set()) if mask else None):
                        sets[own] = sets[own]._replace(empty=sets[own].empty | {roi})
    return sets


def _settle(
    scan: DicomScan,
    source: Source,
    keys: Mapping[str, tuple[Key, ...]],
    users: Counter[OutlineSet],
    without_drafts: Callable[[], Mapping[OutlineSet, OutlineSet]],
) -> list[OutlineSet]:
    """Sets that outline different things are all taken. Between rivals, only the sources file chooses."""
    sets = [own for own in scan.outline_sets if own.id in source.use and not own.is_draft] or list(scan.outline_sets)
    if shared := [own for own in sets if users[own] > 1 and not own.refers_to]:
        raise RampError(
            f"{describe_outline_set(shared[0])} refers to no series, and may lie on several, such as:\n"
            f"  {describe(scan.series[0])}"
        )
    if outline_rivals(sets, keys):
        sets = list(map(without_drafts().__getitem__, sets))
    if source.outlines.newest:
        older = [old for old in sets for new in sets if "" < old.date < new.date and outline_rivals([old, new], keys)]
        sets = [own for own in sets if own not in older]
    if rivals := outline_rivals(sets, keys):
        listing = "".join(f"\n  {describe_outline_set(own)}, in {own.path}" for own in rivals)
        raise RampError(f"{len(rivals)} outline sets of series {scan.name} outline the same structure:{listing}")
    return [own for own in scan.outline_sets if any(own.path == kept.path for kept in sets)]


def _ask(name: str, questions: Sequence[str], rule: str, faults: Faults) -> None:
    if questions:
        more = [f"And {len(questions) - _ASKED_AT_ONCE} more like these."] * (len(questions) > _ASKED_AT_ONCE)
        answers = [
            f"Say which to take under [sources.{name}], in any of these ways:",
            f"  {rule}",
            '  use = ["id", "id"]     # take these, and not the others of their listing',
            '  skip = ["id", "id"]    # leave these out',
        ]
        faults.append("\n".join([*questions[:_ASKED_AT_ONCE], *more, *answers]))


def _report_left_out(
    name: str,
    index: DicomIndex,
    offered: Sequence[OutlineSet],
    useful: Sequence[OutlineSet],
    users: Counter[OutlineSet],
    source: Source,
    notes: list[str],
) -> None:
    if index.damaged:
        notes.append(f"Files of {name} that cannot be read, left out: {some_of(index.damaged, 20)}")
    if predicted := [own.id for own in index.outline_sets if own.is_prediction and own.id not in source.use]:
        notes.append(
            f"Outline sets of {name} that a model predicted, left out: {some_of(predicted)}. Once a person has "
            "corrected one, approve it or name it in `use`"
        )
    if idle := set(offered).difference(useful):
        notes.append(f"Outline sets of {name} that name no structure, left out: {some_of(sorted(o.id for o in idle))}")
    pairs = pair_outline_sets(replace(index, outline_sets=list(useful)), source.pair_by_frame)
    if aside := [own.id for own in useful if pairs[own] and own not in users]:
        notes.append(f"Outline sets of {name} on a series that is not taken, left out: {some_of(aside)}")
    if lost := [own.id for own in useful if not pairs[own]]:
        notes.append(
            f"Outline sets of {name} whose series is not in the folder, left out: {some_of(lost)}. If an anonymiser "
            "broke their references, set pair_by_frame = true"
        )
