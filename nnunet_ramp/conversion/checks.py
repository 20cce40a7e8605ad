"""Faults and remarks that only a look across all cases shows."""

from collections import Counter
from collections.abc import Mapping, Sequence

from nnunet_ramp.conversion.case.writer import Outcome
from nnunet_ramp.conversion.sources.file_source import Case
from nnunet_ramp.conversion.sources.schema import Sources
from nnunet_ramp.errors import Faults, some_of
from nnunet_ramp.imaging.mask_values import Key
from nnunet_ramp.imaging.names import plain

_LISTED = 20


def check_names(
    config: Sources, cases: Sequence[Case], names: Mapping[str, list[str]], faults: Faults, notes: list[str]
) -> None:
    """Compare the `map` of each source with the ROI and segment `names` of its cases, and set their `lacking`."""
    for source, settings in config.sources.items():
        own = [case for case in cases if case.source == source and case.name in names]
        if not own:
            continue
        found = {plain(name): name for case in own for name in names[case.name]}
        wanted = {plain(str(key)): key for case in own for keys in case.keys.values() for key in keys}
        missing = [key for spelling, key in wanted.items() if spelling not in found]
        if missing and (settings.map or len(missing) == len(wanted)):
            faults.append(_not_found(source, missing, sorted(found.values())))
        if unmatched := [name for spelling, name in found.items() if spelling not in wanted]:
            why = "its `map` does not give" if settings.map else "match no structure"
            notes.append(f"Names in {source} that {why}, left out: {some_of(sorted(unmatched), 200)}")
        # Names that never meet in one file are synonyms. Those that do are parts, of which a case may lack one.
        for structure, keys in settings.map.items():
            spellings = {plain(str(key)) for key in keys}
            held = [frozenset(spellings.intersection(map(plain, names[case.name]))) for case in own]
            distinct = set(held)
            for case, parts in zip(own, held, strict=True):
                if any(parts < other for other in distinct):
                    case.lacking.add(structure)
                    case.empty[structure] = settings.meaning_of_empty(structure, part_missing=True)


def check_outcomes(
    config: Sources, cases: Sequence[Case], outcomes: Sequence[Outcome], faults: Faults, notes: list[str]
) -> None:
    for outcome in outcomes:
        faults += outcome.faults
    for source in config.sources:
        own = [(case, outcome) for case, outcome in zip(cases, outcomes, strict=True) if case.source == source]
        hopeless = _check_values(source, config, own, faults, notes)
        _check_empty(source, own, hopeless, faults)
        _check_palettes(source, own, faults)
        for note in sorted({note for _, outcome in own for note in outcome.notes}):
            notes.append(f"{note}: {some_of(case.name for case, outcome in own if note in outcome.notes)}")
    _check_overlaps(config, cases, outcomes, faults, notes)


def check_coverage(config: Sources, outcomes: Sequence[Outcome], faults: Faults, notes: list[str]) -> None:
    records = [outcome.record for outcome in outcomes if outcome.record is not None]
    outlined = {name for outcome in outcomes for name in outcome.ambiguous}
    marked = outlined | {name for record in records for name in record.marked}
    outlined |= {name for record in records for name in record.outlined}
    if never := [name for name in config.structures if name not in outlined]:
        faults.append(f"No case annotates {some_of(never, 200)}. Add a source that does, or shorten `structures`.")
    elif not marked:
        faults.append("Every mask is empty, so there is nothing to learn. Check the masks and `map`.")
    elif never := [name for name in config.structures if name not in marked]:
        notes.append(f"Absent wherever they are annotated, so never to be predicted: {some_of(never, 200)}")


def _not_found(source: str, missing: Sequence[Key], found: Sequence[Key]) -> str:
    return (
        f"No label file of source {source} has {some_of(map(repr, missing), _LISTED)}. "
        f"They have: {some_of(map(repr, found), 200) or 'nothing'}. Mend its `map`."
    )


def _check_values(
    source: str, config: Sources, own: Sequence[tuple[Case, Outcome]], faults: Faults, notes: list[str]
) -> set[str]:
    """Returns the structures that are mapped to a value that no case holds."""
    read = [(case, outcome.values) for case, outcome in own if outcome.values is not None]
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
        return set(config.structures)
    unmapped = Counter(
        value for case, values in read for value in set(values).difference([case.ignore], *case.keys.values())
    )
    if unmapped:
        listing = some_of((f"{value} (in {unmapped[value]})" for value in found if value in unmapped), 200)
        notes.append(f"Values in the label files of {source} that nothing maps, left as background: {listing}")
    if settings.nnunet:
        return set()
    mapped = dict.fromkeys(key for keys in settings.map.values() for key in keys)
    # A file that could not be read may hold the rest.
    missing = [key for key in mapped if key not in found and len(read) == sum(bool(case.labels) for case, _ in own)]
    if missing:
        faults.append(_not_found(source, missing, found))
    return {name for name, keys in settings.map.items() if set(keys) & set(missing)}


def _check_palettes(source: str, own: Sequence[tuple[Case, Outcome]], faults: Faults) -> None:
    """Programs that optimise a palette number its colours anew in each file."""
    first: dict[str, tuple[int, str]] = {}
    for case, outcome in own:
        for colour, index in outcome.indices.items():
            earlier, where = first.setdefault(colour, (index, case.name))
            if earlier != index:
                faults.append(
                    f"The label files of source {source} number their colours differently: {colour} is {earlier} in "
                    f'{where} and {index} in {case.name}. Give colours, such as "{colour}", in its `map`.'
                )
                return


def _check_empty(source: str, own: Sequence[tuple[Case, Outcome]], skipped: set[str], faults: Faults) -> None:
    ambiguous: dict[str, list[str]] = {}
    for case, outcome in own:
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
    config: Sources, cases: Sequence[Case], outcomes: Sequence[Outcome], faults: Faults, notes: list[str]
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
        notes.append(f"Overlap: {winner}, the smaller, took {voxels:,} voxels from {loser} in {len(overlaps)} cases")
