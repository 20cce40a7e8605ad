"""Which cases belong together."""

from collections.abc import Hashable, Iterable, Mapping

from scipy.cluster.hierarchy import DisjointSet

from nnunet_ramp.annotation.table import AnnotationTable
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.imaging.patterns import expression
from nnunet_ramp.storage.dataset.history import HISTORY_FILE
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.dataset.splits import (
    Splits,
    chosen_splits,
    extend_splits,
    leaking_cases,
    listed_cases,
)


def group_numbers(ties: Mapping[str, Iterable[Hashable | None]]) -> dict[str, int | None]:
    """A number for each group of cases that share a tie, directly or through others. None for a case on its own."""
    sets, first_with = DisjointSet(ties), dict[Hashable, str]()
    for case, case_ties in ties.items():
        for tie in case_ties:
            if tie is not None:
                sets.merge(case, first_with.setdefault(tie, case))
    shared = dict.fromkeys(sets[case] for case in ties if sets.subset_size(case) > 1)
    numbers = {group: number for number, group in enumerate(shared, 1)}
    return {case: numbers.get(sets[case]) for case in ties}


def patients_by_pattern(pattern: str, cases: Iterable[str]) -> dict[str, str]:
    """The patient in each case's name, by a pattern such as '{patient}_frame*'. Every name must fit."""
    if "{patient}" not in pattern:
        raise RampError(f"The pattern '{pattern}' has no {{patient}}. Write one such as '{{patient}}_frame*'.")
    matches = {case: expression(pattern).fullmatch(case) for case in cases}
    if misfits := [case for case, match in matches.items() if match is None]:
        raise RampError(f"The patient pattern '{pattern}' does not fit {some_of(misfits)}. Widen it with *.")
    return {case: match["patient"] for case, match in matches.items() if match}


def splits_keeping(
    table: AnnotationTable, earlier: Iterable[tuple[OpenDataset, Mapping[str, str]]], regrouped: bool, notes: list[str]
) -> Splits:
    """The table's splits, within those that users chose for the `earlier` datasets.

    Each comes with the table's names for its cases. `regrouped` says that a pattern has newly named the patients, so
    that splits which part a patient are void.
    """
    kept, free = [], set(table.cases)
    for opened, names in earlier:
        in_place = all(old == new for old, new in names.items())
        chosen = chosen_splits(opened.splits_files, opened.stored_table)
        # Models of a converted dataset may lie on another machine, and their successors rely on its folds.
        lasting = in_place and (opened.folder / HISTORY_FILE).is_file()
        if not (chosen := chosen or (opened.splits if lasting else [])):
            continue
        subject = f"The splits that came with {opened.dataset.name}"
        renamed = [{side: [names[c] for c in cases if c in names] for side, cases in fold.items()} for fold in chosen]
        if not listed_cases(renamed):
            notes.append(f"{subject} name none of its cases, and are replaced")
        elif regrouped and any(leaking_cases(fold, table) for fold in renamed):
            notes.append(f"{subject} part a patient's cases, and are replaced")
        else:
            kept.append(renamed)
            # A case that the table did not know is new. Any other that the splits leave out was left out on purpose.
            known = opened.stored_table.cases if opened.stored_table else names
            settled = {names[case] for case in known if case in names}
            unused = sorted(settled - listed_cases(renamed))
            free -= settled | listed_cases(renamed)
            notes.append(f"{subject} are kept" + (f". They do not use {some_of(unused)}" if unused else ""))
    splits = extend_splits(table, kept, free)
    for number, fold in enumerate(splits if kept else ()):
        if leaking := leaking_cases(fold, table):
            fold["train"] += [case for case in leaking if case not in fold["train"]]
            fold["val"] = [case for case in fold["val"] if case not in leaking]
            notes.append(f"Fold {number} trains on the patient of {some_of(leaking)}, so it does not validate there")
        outlined = {name for record in table.cases.values() for name in record.outlined}
        if untaught := outlined.difference(*(table.cases[case].outlined for case in fold["train"])):
            notes.append(f"Fold {number} cannot be trained, as none of its cases annotates {some_of(sorted(untaught))}")
    return splits
