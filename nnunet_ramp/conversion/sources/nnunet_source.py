"""An nnU-Net dataset as a source. It is only ever read."""

from dataclasses import replace

from nnunet_ramp.annotation.table import CaseRecord, SliceRange
from nnunet_ramp.conversion.patients import patients_by_pattern
from nnunet_ramp.conversion.sources.schema import Source, Sources
from nnunet_ramp.conversion.sources.source_case import OutlineSource, SourceCase, Weak
from nnunet_ramp.errors import Faults, RampError, blaming, some_of
from nnunet_ramp.imaging.formats.readers import read_header
from nnunet_ramp.imaging.mask_values import Key
from nnunet_ramp.imaging.names import file_name, matching_names, plain
from nnunet_ramp.imaging.orientation import reader_axes
from nnunet_ramp.parallel import for_each_case
from nnunet_ramp.storage.dataset.raw_dataset import READER_KEY, OpenDataset


def _file_presence(raw: OpenDataset, case: str) -> dict[str, Weak]:
    """The case's weak labels, with ranges along the file's axes, not those of nnU-Net's reader."""
    labels, path = dict(raw.table.cases[case].presence), raw.files[case].images[0]
    for name, label in labels.items():
        if isinstance(label, SliceRange):
            with blaming(path):
                axes = reader_axes(path, raw.dataset_json.get(READER_KEY))
                labels[name] = axes.inverse().of_range(label, axes.of_grid(read_header(path).grid).shape)
    return labels


def _check_table(raw: OpenDataset) -> None:
    """The table is believed, so it must still be true."""
    if raw.files.keys() - raw.table.cases.keys():
        raw.check_cases_listed()
    raw.check_labels_listed(for_each_case(lambda case: raw.labels(case).present, raw.files, "Reading labels"))


def existing_cases(name: str, raw: OpenDataset, config: Sources, faults: Faults, notes: list[str]) -> list[SourceCase]:
    source = config.sources[name]
    _check_channels(raw, config.channels)
    with blaming(raw.folder):
        parts = {own: found for own in config.outlines if (found := _parts(own, source, raw))}
    if unused := [own for own in raw.scheme.outlines if all(own not in found for found in parts.values())]:
        notes.append(f"Labels of {name} that match no structure, left as background: {some_of(unused, 30)}")
    if raw.stored_table:
        _check_table(raw)
    patients = patients_by_pattern(source.patient, raw.files) if source.patient else {}
    subsources = raw.table.sources if raw.stored_table else {}
    outlines = {
        own: OutlineSource(
            keys=tuple(sorted(set().union(*found.values()))),
            needed=_needed(own, parts, raw, config),
            empty=source.meaning_of_empty(own),
        )
        for own, found in parts.items()
    }
    cases = []
    for given, files in raw.files.items():
        if len(files.images) not in (1, len(raw.channels)):
            faults.append(
                f"{given} of {raw.folder} has {len(files.images)} image files for {len(raw.channels)} channels."
            )
            continue
        case = SourceCase(
            name=file_name(f"{name}_{given}"),
            source=name,
            given_name=given,
            images=files.images,
            labels={files.label: 0},
            outlines=outlines,
            patient=patients.get(given),
            spacing=source.spacing,
            ignore=raw.scheme.ignore,
            subsource=raw.table.cases[given].source if len(subsources) > 1 else None,
        )
        if raw.stored_table:
            with faults.gathering():
                case = _inheriting(case, raw.table.cases[given], _file_presence(raw, given), parts)
        cases.append(case)
    return cases


def _check_channels(raw: OpenDataset, channels: tuple[str, ...]) -> None:
    theirs, ours = [plain(name) for name in raw.channels], [plain(name) for name in channels]
    # Names vary (MR, MRI, T1), so only what is surely wrong is refused: another number, order or normalisation.
    moved = any(name in ours and ours[index : index + 1] != [name] for index, name in enumerate(theirs))
    if moved or [name == "ct" for name in theirs] != [name == "ct" for name in ours]:
        raise RampError(
            f"{raw.folder.name} has the channels {', '.join(raw.channels)}, and the new dataset {', '.join(channels)}. "
            "Only the same channels, in the same order, can be combined."
        )


def _parts(structure: str, source: Source, raw: OpenDataset) -> dict[str, set[int]]:
    """The source's structures that make up ours, with the values taken from each."""
    names = list(raw.scheme.outlines)
    parts: dict[str, set[int]] = {}
    for key in source.map.get(structure, (structure,)):
        if isinstance(key, int):
            found = {name: {key} for name, values in raw.scheme.own_values.items() if key in values}
        else:
            found = {names[index]: set(raw.scheme.outlines[names[index]]) for index in matching_names(names, key)}
        if not found and structure in source.map:
            listing = some_of((f"{name} = {list(values)}" for name, values in raw.scheme.values.items()), 200)
            raise RampError(f"has no label '{key}', which `map` gives for {structure}. It has: {listing}.")
        for name, values in found.items():
            parts.setdefault(name, set()).update(values)
    return parts


def _needed(
    structure: str, parts: dict[str, dict[str, set[int]]], raw: OpenDataset, config: Sources
) -> tuple[frozenset[Key], ...]:
    inner = {part for name in config.inside(structure) for part in parts.get(name, ())}
    own = {part: values for part, values in parts[structure].items() if part not in inner}
    return tuple(frozenset(raw.scheme.own_values.get(part, values) & values) for part, values in own.items())


def _inheriting(
    case: SourceCase, record: CaseRecord, presence: dict[str, Weak], parts: dict[str, dict[str, set[int]]]
) -> SourceCase:
    """The source's own table says what is annotated, so nothing is ambiguous."""
    weak: dict[str, Weak] = {}
    outlines = {}
    for name, own in parts.items():
        labels = [presence.get(part) for part in own]
        if all(label is False for label in labels):
            weak[name] = False
        elif any(labels):
            weak[name] = labels[0] if len(labels) == 1 and labels[0] else True
        if own.keys() <= set(record.annotated) and own.keys() & set(record.outlined):
            outlines[name] = replace(case.outlines[name], empty="absent")
    return replace(
        case,
        outlines=outlines,
        weak=weak,
        patient=(case.source, record.patient) if case.patient is None and record.patient is not None else case.patient,
        spacing=record.spacing or case.spacing,
        model_labelled=tuple(name for name, own in parts.items() if own.keys() & set(record.model_labelled)),
    )
