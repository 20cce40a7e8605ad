"""The cases of a source: its files, paired by the patterns."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from nnunet_ramp.conversion.sources.schema import Sources
from nnunet_ramp.conversion.sources.source_case import OutlineSource, SourceCase
from nnunet_ramp.errors import Faults, RampError, some_of
from nnunet_ramp.imaging.mask_values import Key
from nnunet_ramp.imaging.names import file_name
from nnunet_ramp.imaging.patterns import Finder, Match, by_case, given_names, pair_channels


def find_cases(name: str, config: Sources, finder: Finder, faults: Faults, notes: list[str]) -> list[SourceCase]:
    source = config.sources[name]
    masks = {
        structure: source.masks.get(structure, source.masks.get("", ()))
        for structure in config.outlines
        if structure not in source.map
    }
    wanted: list[tuple[str, str | None]] = [(pattern, None) for pattern in source.images]
    wanted += [(pattern, structure) for structure, patterns in masks.items() for pattern in patterns]
    wanted += [(source.labels, None)] if source.labels else []
    found = _without_rivals({key: finder.find(*key) for key in wanted})
    _check_patterns(name, found, faults)
    if shared := {m.path for pattern in source.images for m in found[pattern, None]} & {
        m.path for key in wanted[len(source.images) :] for m in found[key]
    }:
        raise RampError(f"Source {name} takes {min(shared)} for both an image and its labels. Mend the patterns.")

    strays: list[Path] = []
    images = pair_channels([_series_only(found[pattern, None], strays) for pattern in source.images], faults)
    paired = {key: by_case(found[key], list(images), faults, strays) for key in wanted[len(source.images) :]}
    faults += [
        f"No file of '{pattern}' pairs with an image of source {name}: it has the cases "
        f"{some_of((own.case for own in found[pattern, structure]), 3)}, and the images "
        f"{some_of((own.case for own in images), 3)}. Mend the patterns."
        for (pattern, structure), own_pairs in paired.items()
        if images and found[pattern, structure] and not own_pairs and "{structure}" not in pattern
    ]
    cases = []
    for (match, paths), given in zip(images.items(), given_names(images), strict=True):
        files = {own: tuple(paired[pattern, own].get(match) for pattern in masks[own]) for own in masks}
        keys = dict(source.map) or {own: (own,) for own in config.outlines if not any(files.get(own, ()))}
        labels = paired[source.labels, None].get(match) if source.labels else None
        outlines = {
            own: OutlineSource(
                keys=keys[own],
                needed=tuple(frozenset([key]) for key in _own_keys(own, keys, config)),
                empty=source.meaning_of_empty(own),
            )
            for own in keys
            if labels
        }
        for own, parts in files.items():
            if any(parts):
                outlines[own] = OutlineSource(masks=parts, empty=source.meaning_of_empty(own, not all(parts)))
        cases.append(
            SourceCase(
                name=file_name(f"{name}_{given}"),
                source=name,
                given_name=given,
                images=paths,
                labels={labels: 0} if labels else {},
                outlines=outlines,
                patient=match.patient,
                spacing=source.spacing,
            )
        )
    if strays:
        notes.append(f"Files of {name} that belong to no image, left out: {some_of(dict.fromkeys(strays), 20)}")
    lost = [own for own in masks if masks[own] and not any(own in case.outlines or case.keys for case in cases)]
    drawn = {own for case in cases for own in case.outlines}
    if lost := [own for own in lost if not drawn.issuperset(config.unions.get(own, [own]))]:
        notes.append(f"Source {name} has no mask file for: {some_of(lost, 200)}")
    if paired and (bare := [case.name for case in cases if not case.masks and not case.labels]):
        notes.append(f"Images of {name} with no mask or label file, used as unlabelled: {some_of(bare, 20)}")
    return cases


def _own_keys(structure: str, keys: Mapping[str, tuple[Key, ...]], config: Sources) -> list[Key]:
    """A liver is whole without the value of a tumour inside it."""
    inner = {key for name in config.inside(structure) for key in keys.get(name, ())}
    return [key for key in keys[structure] if key not in inner]


def _check_patterns(name: str, found: Mapping[tuple[str, str | None], list[Match]], faults: Faults) -> None:
    counts: Counter[str] = Counter()
    for (pattern, _), matches in found.items():
        counts[pattern] += len(matches)
    faults += [
        f"No file matches '{pattern}' of source {name}. Check it; paths are relative to the sources file."
        for pattern, count in counts.items()
        if not count
    ]


def _without_rivals(found: Mapping[tuple[str, str | None], list[Match]]) -> dict[tuple[str, str | None], list[Match]]:
    """A file belongs to the pattern that describes it best: 7_gt.png is the `{case}_gt.png` of 7, not a case 7_gt."""

    def vagueness(match: Match) -> int:
        return len(match.case) + len(match.patient or "")

    least: dict[Path, int] = {}
    for match in (match for matches in found.values() for match in matches):
        least[match.path] = min(vagueness(match), least.get(match.path, vagueness(match)))
    return {key: [match for match in own if vagueness(match) == least[match.path]] for key, own in found.items()}


def _series_only(matches: list[Match], strays: list[Path]) -> list[Match]:
    """Where a pattern matches DICOM folders, the files beside them are no cases."""
    folders = [match for match in matches if match.path.is_dir()]
    if folders:
        strays += [match.path for match in matches if not match.path.is_dir()]
    return folders or matches
