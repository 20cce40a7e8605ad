"""Which cases belong together."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path

from nnunet_ramp.annotation.table import AnnotationTable
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.imaging.patterns import expression
from nnunet_ramp.storage.dataset.splits import make_splits
from nnunet_ramp.storage.folders import read_json


def group_numbers(ties: Mapping[str, Iterable[Hashable | None]]) -> dict[str, int | None]:
    """A number for each group of cases that share a tie, directly or through others. None for a case on its own."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(node: Hashable) -> Hashable:
        while (above := leaders.setdefault(node, node)) != node:
            leaders[node] = leaders[above]
            node = above
        return node

    for case, own in ties.items():
        for tie in own:
            if tie is not None:
                leaders[leader(("case", case))] = leader(("tie", tie))
    groups = {case: leader(("case", case)) for case in ties}
    shared = (group for group, count in Counter(groups.values()).items() if count > 1)
    numbers = {group: number for number, group in enumerate(shared, 1)}
    return {case: numbers.get(group) for case, group in groups.items()}


def patients_by_pattern(pattern: str, cases: Iterable[str]) -> dict[str, str]:
    """The patient in each case's name, by a pattern such as '{patient}_frame*'. Every name must fit."""
    if "{patient}" not in pattern:
        raise RampError(f"The pattern '{pattern}' has no {{patient}}. Write one such as '{{patient}}_frame*'.")
    matches = {case: expression(pattern).fullmatch(case) for case in cases}
    if misfits := [case for case, match in matches.items() if match is None]:
        raise RampError(f"The patient pattern '{pattern}' does not fit {some_of(misfits)}. Widen it with *.")
    return {case: match["patient"] for case, match in matches.items() if match}


def own_fold_groups(path: Path, cases: Iterable[str], table: AnnotationTable | None) -> dict[str, str]:
    """Cases that the user's own splits never part, for they may be one patient's. Empty if nobody chose the splits."""
    from nnunetv2.utilities.crossval_split import generate_crossval_split

    try:
        splits = [{side: sorted(split[side]) for side in ("train", "val")} for split in read_json(path)]
    except (KeyError, TypeError):
        raise RampError(f"{path} is not a list of splits with 'train' and 'val'. Mend or remove it.") from None
    listed = sorted({case for split in splits for side in split.values() for case in side})
    random = json.loads(json.dumps(generate_crossval_split(listed, seed=12345))) if len(listed) >= 5 else None
    if splits == random or (table is not None and splits == make_splits(table)):
        return {}
    trained = [set(split["train"]) for split in splits]
    return {case: str([case in own for own in trained]) for case in set(listed).intersection(cases)}


def splits_within(table: AnnotationTable, fold_groups: Mapping[str, Hashable | None]) -> list[dict[str, list[str]]]:
    """The table's splits, which also keep each of the groups together."""
    numbers = group_numbers({case: (record.patient, fold_groups.get(case)) for case, record in table.cases.items()})
    cases = {case: record.model_copy(update={"patient": numbers[case]}) for case, record in table.cases.items()}
    return make_splits(AnnotationTable(cases=cases))
