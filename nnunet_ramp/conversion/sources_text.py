"""A sources file for a raw DICOM export, for the user to confirm. It names no patient."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_ramp.annotation.sides import may_be_the_same
from nnunet_ramp.conversion.sources.dicom_source import describe_outline_set, outline_rivals
from nnunet_ramp.conversion.sources.roi_names import NameGroup
from nnunet_ramp.conversion.sources.schema import MAX_STRUCTURES
from nnunet_ramp.errors import Faults
from nnunet_ramp.imaging.dicom.index import DicomIndex, Series
from nnunet_ramp.imaging.dicom.series_choice import choose_scans, describe, pair_outline_sets
from nnunet_ramp.imaging.names import file_name, has_wildcard, plain

_CHANNELS = {"PT": "PET", "CR": "XR", "DX": "XR", "RG": "XR", "": "image"}
_RARE = 0.05
_NO_SIDE = "names no side. If it covers both, declare it under `unions`"
_REASONS = {"target": "holds other structures", "helper": "looks like a margin or a helper", "other": "is rare"}


def draft_sources(index: DicomIndex, groups: Sequence[NameGroup], beside: Path) -> str:
    """The file's text, with paths from the folder `beside`."""
    index = replace(index, outline_sets=[own for own in index.outline_sets if not own.is_prediction])
    pairs = pair_outline_sets(index)
    outlined = list(dict.fromkeys(series for referred in pairs.values() for series in referred))
    scans = [own for own in index.series if own.is_scan]
    modalities = Counter(_CHANNELS.get(own.tags.modality, own.tags.modality) for own in outlined or scans)
    channel = max(modalities, key=modalities.__getitem__, default="CT")
    in_colour = any(own.tags.in_colour for own in outlined or scans) and channel not in ("CT", "MR", "PET")
    channels = ["R", "G", "B"] if in_colour else [channel]
    others = sorted({_CHANNELS.get(own.tags.modality, own.tags.modality) for own in scans} - {channel})
    taken = [group for group in groups if _is_likely_wanted(group, len(index.outline_sets))]
    sided = [group.structure.name for group in taken if group.structure.side]
    taken = [group for group in taken if group.structure.side or not _is_either_side(group, sided)][:MAX_STRUCTURES]
    name = file_name(index.folder.resolve().name).strip("_") or "export"
    inside = index.folder.resolve().is_relative_to(beside.resolve().parent)
    path = Path(os.path.relpath(index.folder.resolve(), beside.resolve())) if inside else index.folder
    lines = [
        "# A draft. Check the structures and their ROI names below, and then run:",
        "#   nnunet-ramp convert THIS_FILE -d 501 --dry-run",
        "",
        f"name = {quoted(name)}",
        f"channels = {_listed(channels)}" + f"    # The export also holds {', '.join(others)}." * bool(others),
        "structures = [",
        *(f"    {quoted(group.structure.name)}," for group in taken),
        "]" + "    # No outlines were found that seem to be of a structure. Add them here." * (not taken),
        "",
        "[sources.clinic]",
        f"dicom = {quoted(path.as_posix())}",
        'empty = "unknown"    # An ROI without contours was not outlined. Write "absent" if it is not there.',
        *_answers(index, channels, taken),
    ]
    if lost := sum(not referred for referred in pairs.values()):
        lines.append(f"# {lost} outline sets refer to no series that is here. If an anonymiser broke their references:")
        lines.append("# pair_by_frame = true")
    if groups:
        lines += ["", "[sources.clinic.map]", *map(_entry, taken)]
    if left := [group for group in groups if group not in taken and group.drawn]:
        lines += [
            "",
            "# To use one of these, remove its # and add it to `structures`, or move its names up.",
        ]
        for group in left:
            reason = _NO_SIDE if _is_either_side(group, sided) else _REASONS.get(group.structure.kind, "left out")
            lines.append(f"# {_entry(group)}, {reason}")
    return "".join(f"{printable(line)}\n" for line in lines)


def quoted(text: str) -> str:
    """As a TOML string, with nothing in it that a terminal would act on."""
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in text)


def _listed(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(quoted, texts))}]"


def _is_likely_wanted(group: NameGroup, sets: int) -> bool:
    structure = group.structure
    if not group.drawn or plain(structure.name) in ("background", "ignore") or any(map(has_wildcard, group.names)):
        return False
    return structure.kind == "organ" or (structure.kind == "other" and group.drawn >= _RARE * sets)


def _is_either_side(group: NameGroup, sided: Sequence[str]) -> bool:
    """Whether this is 'lungs' or 'lung' beside 'left_lung'."""
    return not group.structure.side and any(may_be_the_same(group.structure.name, name) for name in sided)


def _entry(group: NameGroup) -> str:
    key = file_name(group.structure.name)
    return f"{key if key.isascii() and key else quoted(key)} = {_listed(group.names)}    # drawn in {group.drawn}"


def _answers(index: DicomIndex, channels: Sequence[str], taken: Sequence[NameGroup]) -> Iterator[str]:
    """What `convert` would stop at, with the settings that would answer it."""
    damaged = [own for own in index.series if own.damaged and own.is_scan]
    if damaged:
        yield from (
            "skip = [    # Series with a truncated file.",
            *(_choice(describe(own), "") for own in damaged),
            "]",
        )
    keys = {group.structure.name: tuple(group.names) for group in taken}
    names = {name for own in keys.values() for name in own}
    useful = replace(index, outline_sets=[own for own in index.outline_sets if names.intersection(own.names)])
    doubts: list[Sequence[Series]] = []
    skip = [own.id for own in damaged]
    scans = choose_scans(useful, channels, faults=Faults(), notes=[], skip=skip, doubts=doubts)
    rivals = [found for scan in scans if (found := outline_rivals(list(scan.outline_sets), keys))]
    if doubts:
        yield "# Some studies have several series that fit. Choose by a rule, or one by one in `use`."
        yield f"# series = {{ description = {quoted(doubts[0][0].tags.description)} }}"
    if rivals:
        yield "# Some series have several outline sets for one structure. Choose by a rule, or one by one in `use`."
        yield "# outlines = { newest = true }"
    if doubts or rivals:
        yield "use = [    # Remove the # before one id of each group."
        for options in doubts:
            yield from (*(_choice(describe(own)) for own in options), "")
        for sets in rivals:
            yield from (*(_choice(describe_outline_set(own)) for own in sets), "")
        yield "]"


def _choice(described: str, mark: str = "# ") -> str:
    name, facts = described.split(maxsplit=1)
    return f'    {mark}"{name}",  # {facts}'
