"""Pairs of case and structure, spread over the structures, sources and patients that have the fewest outlines."""

from collections import Counter
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import AnnotationTable, CaseRecord
from nnunet_ramp.annotation.unions import covered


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


def spread_pairs(table: AnnotationTable, candidates: Sequence[Pair], count: int) -> list[Pair]:
    """Up to `count` of the candidates. Each counts as outlined when the next is chosen, and their order settles ties.

    The structure and source with the fewest outlines come first, and within them the patient with the fewest.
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
    while waiting and len(chosen) < count:
        if (first := heappop(waiting)) == (renewed := rank(first[-1])):
            chosen.append(candidates[first[-1]])
            outlines.update(groups(chosen[-1]))
        else:
            heappush(waiting, renewed)
    return chosen
