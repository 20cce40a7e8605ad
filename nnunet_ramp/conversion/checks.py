"""Faults and remarks that only a look across all cases shows."""

from collections import Counter
from collections.abc import Sequence

from nnunet_ramp.conversion.case.outlines import MaskEdge
from nnunet_ramp.conversion.case.writer import Outcome
from nnunet_ramp.conversion.sources.named_outlines import not_found
from nnunet_ramp.conversion.sources.schema import Sources
from nnunet_ramp.conversion.sources.source_case import SourceCase
from nnunet_ramp.errors import Faults, some_of
from nnunet_ramp.imaging.mask_values import WHOLE_BORDER

_LISTED = 20
_PART_OF_BORDER = 0.25


def check_outcomes(
    config: Sources, cases: Sequence[SourceCase], outcomes: Sequence[Outcome], faults: Faults, notes: list[str]
) -> None:
    for outcome in outcomes:
        faults += outcome.faults
    for source in config.sources:
        results = [(case, outcome) for case, outcome in zip(cases, outcomes, strict=True) if case.source == source]
        hopeless = _check_values(source, config, results, faults, notes)
        _check_empty(source, results, hopeless, faults)
        _check_palettes(source, results, faults)
        _check_bright_on_black([edge for _, outcome in results for edge in outcome.edges], faults, notes)
        for note in sorted({note for _, outcome in results for note in outcome.notes}):
            notes.append(f"{note}: {some_of(case.name for case, outcome in results if note in outcome.notes)}")
    _check_overlaps(config, cases, outcomes, faults, notes)


def check_coverage(config: Sources, outcomes: Sequence[Outcome], faults: Faults, notes: list[str]) -> None:
    records = [outcome.record for outcome in outcomes if outcome.record is not None]
    outlined = {name for outcome in outcomes for name in outcome.ambiguous}
    marked = outlined | {name for record in records for name in record.marked}
    outlined |= {name for record in records for name in record.outlined}
    if never := [name for name in config.structures if name not in outlined]:
        joined = " A union does not show where its parts divide." * bool(config.unions)
        faults.append(
            f"No case annotates {some_of(never, 200)}.{joined} Add a source that does, or shorten `structures`."
        )
    elif not marked:
        faults.append("Every mask is empty, so there is nothing to learn. Check the masks and `map`.")
    elif never := [name for name in config.structures if name not in marked]:
        notes.append(f"Absent wherever they are annotated, so never to be predicted: {some_of(never, 200)}")


def _check_values(
    source: str, config: Sources, results: Sequence[tuple[SourceCase, Outcome]], faults: Faults, notes: list[str]
) -> set[str]:
    """Returns the structures that are mapped to a value that no case holds."""
    read = [(case, outcome.values) for case, outcome in results if outcome.values is not None]
    if not read:
        return set()
    settings = config.sources[source]
    found = sorted({value for _, values in read for value in values}, key=lambda value: (str(type(value)), value))
    if not (settings.map or settings.nnunet):
        listing = some_of(map(repr, found), 200)
        faults.append(
            f"Source {source} needs a `map`, such as map = {{ {config.structures[0]} = 1 }}. "
            f"Its label files hold: {listing}."
        )
        return set(config.outlines)
    unmapped = Counter(value for case, values in read for value in set(values).difference([case.ignore], case.keys))
    if unmapped:
        listing = some_of((f"{value} (in {unmapped[value]})" for value in found if value in unmapped), 200)
        notes.append(f"Values in the label files of {source} that nothing maps, left as background: {listing}")
    if settings.nnunet:
        return set()
    mapped = dict.fromkeys(key for keys in settings.map.values() for key in keys)
    # A file that could not be read may hold the rest.
    missing = [key for key in mapped if key not in found and len(read) == sum(bool(case.labels) for case, _ in results)]
    if missing:
        faults.append(not_found(source, missing, found))
    return {name for name, keys in settings.map.items() if set(keys) & set(missing)}


def _check_palettes(source: str, results: Sequence[tuple[SourceCase, Outcome]], faults: Faults) -> None:
    """Programs that optimise a palette number its colours anew in each file."""
    first: dict[str, tuple[int, str]] = {}
    for case, outcome in results:
        for colour, index in outcome.indices.items():
            earlier, where = first.setdefault(colour, (index, case.name))
            if earlier != index:
                faults.append(
                    f"The label files of source {source} number their colours differently: {colour} is {earlier} in "
                    f'{where} and {index} in {case.name}. Give colours, such as "{colour}", in its `map`.'
                )
                return


def _check_bright_on_black(edges: Sequence[MaskEdge], faults: Faults, notes: list[str]) -> None:
    """A mask that is marked all around is a tile inside its structure, or a dark outline on white.

    The source's other masks must show that they are bright on black, and that its structures outgrow the pictures.
    """
    around = [edge.file for edge in edges if edge.share > WHOLE_BORDER]
    outgrown = any(edge.is_full or _PART_OF_BORDER < edge.share <= WHOLE_BORDER for edge in edges)
    if around and outgrown and any(edge.share < 0.5 for edge in edges):
        notes.append(f"Masks that are marked all along their border, taken as they are: {some_of(around)}")
    elif around:
        faults.append(
            f"Masks are marked all along their border, like a dark outline on white: {some_of(around)}. Save them as "
            "bright on black. If they are right, name them under `labels`, with a `map` such as { tumour = 255 }."
        )


def _check_empty(source: str, results: Sequence[tuple[SourceCase, Outcome]], skipped: set[str], faults: Faults) -> None:
    ambiguous: dict[str, list[str]] = {}
    for case, outcome in results:
        for name in outcome.ambiguous:
            if name not in skipped:
                ambiguous.setdefault(name, []).append(case.name)
    if ambiguous:
        listing = "\n".join(f"  {name}: {some_of(cases, _LISTED)}" for name, cases in ambiguous.items())
        faults.append(
            f"Source {source} has outlines that are empty, or lack one of their values, names or files:\n{listing}\n"
            f"Say what that means under [sources.{source}], or with --empty for merge:\n"
            '  empty = "absent"     # really not there\n'
            '  empty = "unknown"    # nobody outlined it\n'
            f'  empty = {{ {next(iter(ambiguous))} = "absent" }}    # per structure, as a missing file or name needs'
        )


def _check_overlaps(
    config: Sources, cases: Sequence[SourceCase], outcomes: Sequence[Outcome], faults: Faults, notes: list[str]
) -> None:
    pairs: dict[tuple[str, str], dict[str, tuple[int, float]]] = {}
    for case, outcome in zip(cases, outcomes, strict=True):
        for pair, overlap in outcome.overlaps.items():
            pairs.setdefault(pair, {})[case.name] = overlap
    for (winner, loser), overlaps in pairs.items():
        inside = [f"{case} ({share:.0%})" for case, (_, share) in overlaps.items() if share > 0.5]
        if inside and winner not in config.carve:
            faults.append(
                f"{winner} lies mostly inside {loser} in {some_of(inside)}. If those masks are right, say which holds "
                f"at the top of the sources file:\n"
                f'  regions = {{ {loser} = ["{winner}"] }}    # it is a part of {loser}\n'
                f'  carve = ["{winner}"]    # it only lies on {loser}, and is cut out of it'
            )
        voxels = sum(count for count, _ in overlaps.values())
        where = "1 case" if len(overlaps) == 1 else f"{len(overlaps)} cases"
        notes.append(f"Overlap: {winner}, the smaller, took {voxels:,} voxels from {loser} in {where}")
