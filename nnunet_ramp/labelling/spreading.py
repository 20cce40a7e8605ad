"""Pairs of case and structure, spread over the structures, sources and patients that have the fewest outlines."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import AnnotationTable, CaseRecord


class Pair(NamedTuple):
    case: str
    structure: str


def drawn_by_people(record: CaseRecord) -> list[str]:
    return [name for name in record.outlined if name not in record.model_labelled]


def open_pairs(table: AnnotationTable, scheme: LabelScheme) -> list[Pair]:
    """Those that no person has outlined, and that are not known to be absent."""
    pairs = []
    for case, record in sorted(table.cases.items()):
        absent = [name for name in record.scored if name not in record.marked]
        settled = {*record.scored, *(inner for name in absent for inner in scheme.hierarchy.inside(name))}
        pairs += [Pair(case, name) for name in scheme.structures if name not in settled]
    return pairs


def spread(table: AnnotationTable, candidates: Sequence[Pair], count: int) -> list[Pair]:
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
    left, chosen = {pair: groups(pair) for pair in candidates}, list[Pair]()
    while left and len(chosen) < count:
        chosen.append(min(left, key=lambda pair: [outlines[group] for group in left[pair]]))
        outlines.update(left.pop(chosen[-1]))
    return chosen
