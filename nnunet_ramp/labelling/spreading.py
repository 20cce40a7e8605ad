"""Pairs of case and structure, spread over the structures, sources and patients that have the fewest outlines."""

from collections import Counter
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import AnnotationTable, CaseRecord
from nnunet_ramp.annotation.unions import covered

# Whole cases did best in benchmarks/suggestions.py, whose cases have three structures, at most four times as common.
_PER_CASE = 3
_AS_RARE = 4


class Pair(NamedTuple):
    case: str
    structure: str


def drawn_by_people(record: CaseRecord) -> list[str]:
    return [name for name in record.outlined if name not in record.model_labelled]


def open_pairs(table: AnnotationTable, scheme: LabelScheme) -> list[Pair]:
    """Those that no person has outlined, and that are not known to be absent."""
    pairs = []
    for case, record in sorted(table.cases.items()):
        absent = covered([name for name in record.scored if name not in record.marked], scheme.unions)
        settled = {*record.scored, *absent, *(inner for name in absent for inner in scheme.hierarchy.inside(name))}
        pairs += [Pair(case, name) for name in scheme.structures if name not in settled]
    return pairs


def spread_pairs(
    table: AnnotationTable, candidates: Sequence[Pair], count: int, per_case: int = _PER_CASE
) -> list[Pair]:
    """Up to `count` of the candidates. Each counts as outlined when the next is chosen, and their order settles ties.

    The structure and source with the fewest outlines come first, and within them the patient with the fewest. The
    case's other candidates follow at once, up to `per_case` in all, unless they are far more common.
    """
    outlines: Counter[tuple[object, ...]] = Counter()

    def groups(pair: Pair) -> list[tuple[object, ...]]:
        source, patient = table.cases[pair.case].source, table.patient_of(pair.case)
        return [
            ("source", source, pair.structure),
            ("structure", pair.structure),
            ("patient", patient, pair.structure),
            ("patient", patient),
        ]

    for case, record in table.cases.items():
        for name in drawn_by_people(record):
            outlines.update(groups(Pair(case, name)))

    def rank(place: int) -> tuple[int, ...]:
        return (*(outlines[group] for group in groups(candidates[place])), place)

    # Counts only grow, so a rank needs renewing only when it comes to the top.
    waiting, chosen = sorted(map(rank, range(len(candidates)))), list[Pair]()
    left: dict[str, set[int]] = {}
    for place, pair in enumerate(candidates):
        left.setdefault(pair.case, set()).add(place)
    while waiting and len(chosen) < count:
        *_, place = first = heappop(waiting)
        if place not in (places := left[candidates[place].case]):
            continue
        if first != rank(place):
            heappush(waiting, rank(place))
            continue
        for fewest, *_, place in sorted(map(rank, places))[:per_case]:
            if fewest <= _AS_RARE * max(first[0], 1):
                places.remove(place)
                chosen.append(candidates[place])
                outlines.update(groups(chosen[-1]))
    return chosen[:count]
