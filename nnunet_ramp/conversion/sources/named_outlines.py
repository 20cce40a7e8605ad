"""Which ROIs or segments make up each structure of a case.

Several names for one structure are either aliases (Heart, Herz) or parts (Lung_L, Lung_R). The names may tell which,
and so do the voxels of a case that has both: aliases lie on each other, and parts side by side.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations, permutations

from nnunet_ramp.annotation.sides import may_be_the_same, side_of
from nnunet_ramp.conversion.case.outlines import place_segment
from nnunet_ramp.conversion.sources.roi_names import likely_structure
from nnunet_ramp.conversion.sources.schema import Source
from nnunet_ramp.conversion.sources.source_case import OutlineSource, SourceCase
from nnunet_ramp.errors import Faults, blaming, some_of
from nnunet_ramp.imaging.formats.readers import Segments
from nnunet_ramp.imaging.grid import Header
from nnunet_ramp.imaging.image_files import Image
from nnunet_ramp.imaging.mask_placement import share_inside
from nnunet_ramp.imaging.names import fits, has_wildcard, matching_names, plain

_MOSTLY = 0.5


@dataclass(frozen=True)
class Roi:
    """An ROI or a segment whose name is in the `map` of a structure."""

    file: Image
    index: int
    name: str
    rank: int
    """The position in `map` of the name that it fits."""
    by_wildcard: bool
    is_empty: bool = False
    inside: Mapping[tuple[Image, int], float] = field(default_factory=dict)
    """The share of its voxels that lies in each other ROI of the structure."""

    @property
    def place(self) -> tuple[Image, int]:
        return self.file, self.index

    @property
    def meaning(self) -> str:
        return likely_structure(self.name).key


def find_rois(
    case: SourceCase, files: Mapping[Image, Segments], header: Header, channels: Sequence[str]
) -> dict[str, list[Roi]]:
    """The ROIs of each structure. Only where it has several are they drawn, to compare them."""
    found, drafts = {}, cache(lambda: case.records.for_scan(case.images, channels, header.grid))
    for structure, outline in case.outlines.items():
        rois: dict[tuple[Image, int], Roi] = {}
        for rank, key in enumerate(map(str, outline.keys)):
            for file, segments in files.items():
                # A name that stands in the list as it is spelt counts at its own place there.
                names = ["" if name != key and name in outline.keys else name for name in segments.names]
                with blaming(file):
                    for index in filter(names.__getitem__, matching_names(names, key)):
                        name = segments.names[index]
                        rois.setdefault((file, index), Roi(file, index, name, rank, name != key and has_wildcard(key)))
        if len(rois) > 1:
            patches = {(file, at): place_segment(case, file, files[file], at, header, set()) for file, at in rois}
            # An untouched draft is neither a part nor a version of what a person drew.
            patches = {
                place: patch for place, patch in patches.items() if structure not in drafts().matching(patch)
            } or dict([patches.popitem()])
            rois = {place: rois[place] for place in patches}
            drawn = {place: patch for place, patch in patches.items() if patch}
            for place, patch in patches.items():
                inside = {other: share_inside(patch, drawn[other]) for other in drawn if patch and other != place}
                rois[place] = replace(rois[place], is_empty=patch is None, inside=inside)
        found[structure] = list(rois.values())
    return found


def check_names(name: str, source: Source, keys: set[str], found: set[str], faults: Faults, notes: list[str]) -> None:
    """Compare the names that a source asks for with those `found` in all its label files."""
    matched = {key: sorted(own for own in found if fits(own, key)) for key in sorted(keys)}
    missing = [key for key, names in matched.items() if not names]
    if missing and (source.map or len(missing) == len(matched)):
        faults.append(not_found(name, missing, sorted(found)))
    for key, names in matched.items():
        if has_wildcard(key) and names:
            notes.append(f"Names in {name} that fit {key}: {some_of(names, 200)}")
    if unmatched := {plain(own): own for own in sorted(found.difference(*matched.values()))}:
        why = "its `map` does not give" if source.map else "match no structure"
        notes.append(f"Names in {name} that {why}, left out: {some_of(unmatched.values(), 200)}")


def not_found(source: str, missing: Sequence[object], found: Sequence[object]) -> str:
    return (
        f"No label file of source {source} has {some_of(map(repr, missing), 20)}. "
        f"They have: {some_of(map(repr, found), 200) or 'nothing'}. Mend its `map`."
    )


def settle_rois(
    name: str,
    source: Source,
    cases: Sequence[tuple[SourceCase, Mapping[str, list[Roi]]]],
    faults: Faults,
    notes: list[str],
) -> list[SourceCase]:
    """The cases of one source with the segments of each outline, from what `find_rois` found in each."""
    evidence: dict[str, _Evidence] = {}
    for structure, found in (item for _, rois in cases for item in rois.items()):
        evidence.setdefault(structure, _Evidence()).add(found)
    settled, doubled = [], []
    for case, rois in cases:
        outlines = dict(case.outlines)
        for structure, found in rois.items():
            outline = outlines[structure]
            drawn = [roi for roi in found if not roi.is_empty]
            lacks_part = evidence[structure].lacks_part(drawn, outline)
            kept = [roi for roi in found if not (roi.is_empty and evidence[structure].covers(drawn, roi))]
            if twins := [pair for pair in combinations(drawn, 2) if _are_versions(*pair)]:
                doubled.append(f"{structure} in {case.name} ({' and '.join(repr(roi.name) for roi in twins[0])})")
                if source.doubled == "first":
                    later = [old for pair in twins for new, old in permutations(pair) if old.rank > new.rank]
                    kept = [roi for roi in kept if roi not in later]
                elif source.doubled == "unknown":
                    kept = []
            empty = source.meaning_of_empty(structure, part_missing=True) if lacks_part else outline.empty
            segments = tuple(roi.place for roi in kept)
            outlines[structure] = replace(outline, segments=segments, lacks_part=lacks_part, empty=empty)
        settled.append(replace(case, outlines=outlines))
    if doubled and source.doubled:
        notes.append(f"Outlined twice in {name}, and settled by doubled = '{source.doubled}': {some_of(doubled, 20)}")
    elif doubled:
        faults.append(
            f"Source {name} has structures that are outlined twice, and differently: {some_of(doubled, 20)}.\n"
            f"Say what to do under [sources.{name}]:\n"
            '  doubled = "first"      # take the name that comes first in `map`\n'
            '  doubled = "join"       # take the voxels of both\n'
            '  doubled = "unknown"    # take neither'
        )
    return settled


def _are_versions(first: Roi, second: Roi) -> bool:
    """Whether two ROIs are different drawings of the same thing."""
    shared = min(first.inside.get(second.place, 0), second.inside.get(first.place, 0))
    if not first.inside or shared == 1 or (first.file, first.name) == (second.file, second.name):
        return False
    same_side = likely_structure(first.name).side == likely_structure(second.name).side
    return first.meaning == second.meaning or (shared > _MOSTLY and same_side)


class _Evidence:
    """What the cases that have several ROIs of a structure show of how these lie."""

    def __init__(self) -> None:
        self._cases: dict[frozenset[str], list[list[Roi]]] = {}
        self._verdicts: dict[frozenset[str], dict[tuple[str, bool], bool]] = {}

    def add(self, rois: Sequence[Roi]) -> None:
        if len(drawn := [roi for roi in rois if not roi.is_empty]) > 1:
            self._cases.setdefault(frozenset(roi.meaning for roi in drawn), []).append(drawn)

    def lacks_part(self, drawn: Sequence[Roi], outline: OutlineSource) -> bool:
        """Whether the structure has another side, or other cases have a further ROI beside those that this one has."""
        named = [roi for roi in drawn if not roi.by_wildcard]
        if not named:
            return False
        names = [likely_structure(roi.name).name for roi in drawn]
        wanted = [likely_structure(key).name for key in map(str, outline.keys) if not has_wildcard(key)]
        for name in filter(side_of, names):
            others = [own for own in wanted if side_of(own) not in (None, side_of(name)) and _is_twin(own, name)]
            if others and not any(may_be_the_same(own, others[0]) for own in names):
                return True
        return any(beside and not optional for (_, optional), beside in self._further(named).items())

    def covers(self, drawn: Sequence[Roi], empty: Roi) -> bool:
        """Whether an empty ROI is only another name for what is drawn."""
        name = likely_structure(empty.name).name
        sides = {side_of(own) for roi in drawn if may_be_the_same(own := likely_structure(roi.name).name, name)}
        if {None, side_of(name)} & sides or len(sides) == 2:
            return True
        return any(meaning == empty.meaning and not beside for (meaning, _), beside in self._further(drawn).items())

    def _further(self, drawn: Sequence[Roi]) -> dict[tuple[str, bool], bool]:
        """For each ROI that other cases have as well as these, and whether a wildcard found it: if it lies beside."""
        held = frozenset(roi.meaning for roi in drawn)
        if held not in self._verdicts:
            votes: Counter[tuple[str, bool]] = Counter()
            for rois in (case for meanings, cases in self._cases.items() if held and held < meanings for case in cases):
                for roi in (roi for roi in rois if roi.meaning not in held):
                    inside = sum(roi.inside[other.place] for other in rois if other.meaning in held)
                    votes[roi.meaning, roi.by_wildcard] += 1 if inside <= _MOSTLY else -1
            self._verdicts[held] = {roi: count >= 0 for roi, count in votes.items()}
        return self._verdicts[held]


def _is_twin(first: str, second: str) -> bool:
    """Of two likely names that both start with their side."""
    return plain(first.partition("_")[2]) == plain(second.partition("_")[2])
