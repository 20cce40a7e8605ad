"""Results as plain text for a terminal or a log."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nnunet_ramp.evaluation.comparison import Comparison, Difference
from nnunet_ramp.evaluation.intervals import Estimate
from nnunet_ramp.evaluation.scores import Evaluation, GroupScore

if TYPE_CHECKING:  # These import torch, which an evaluation does without.
    from nnunet_ramp.evaluation.complete import Completion
    from nnunet_ramp.evaluation.find_best import Selection

DIGITS = {"dice": 3, "iou": 3, "hd95": 1, "asd": 2, "surface_dice": 3}
TITLES = ("Dice", "IoU", "95HD", "ASD", "Surface Dice")


def evaluation_text(evaluation: Evaluation) -> str:
    def row(title: str, group: GroupScore) -> list[str]:
        values = [_shown(getattr(group, metric), digits) for metric, digits in DIGITS.items()]
        return [title, str(group.cases), *values, group.unit or "-"]

    rows = [["Structure", "Cases", *TITLES, "Unit"]]
    for name, group in evaluation.structures.items():
        rows.append(row(name, group))
        sources = {source: groups[name] for source, groups in evaluation.sources.items() if name in groups}
        if len(evaluation.sources) > 1:
            rows += [row(f"  at {source}", each) for source, each in sources.items()]
    rows.append(row("Mean of structures", evaluation.overall))
    lines = [_aligned(rows), "", "Brackets: 95% bootstrap interval over patients, from three patients on."]
    if evaluation.overall.unit:
        lines.append(f"Surface Dice has a tolerance of {evaluation.tolerance:g} in the row's unit.")
    for name, group in evaluation.structures.items():
        counts = {"missed": group.missed, "predicted though absent": group.spurious}
        if any(counts.values()):
            found = " and ".join(f"{what} in {count}" for what, count in counts.items() if count)
            lines.append(f"{name}: {found} of {group.cases} cases, where Dice is 0 and distances are the diagonal.")
        if group.rightly_empty:
            lines.append(
                f"{name}: rightly empty in {group.rightly_empty} of {group.cases} cases, which no mean counts."
            )
    comparison = ["", _comparison_text(evaluation.comparison)] if evaluation.comparison else []
    return "\n".join([*lines, *evaluation.notes, *comparison])


def _comparison_text(comparison: Comparison) -> str:
    def row(title: str, difference: Difference) -> list[str]:
        values = [_shown(difference.metrics.get(metric, Estimate()), digits, "+") for metric, digits in DIGITS.items()]
        return [title, f"{difference.better}/{difference.equal}/{difference.worse}", *values, difference.unit or "-"]

    rows = [["First minus second", "Dice higher/equal/lower", *TITLES, "Unit"]]
    rows += [row(name, difference) for name, difference in comparison.structures.items()]
    rows.append(row("Mean of structures", comparison.overall))
    return f"{_aligned(rows)}\n\nWhere an interval includes 0, these cases do not show which model is better."


def selection_text(selection: "Selection") -> str:
    rows = [["Model", "Dice", "Cases"]]
    rows += [[each.name, _shown(each.dice, 4), str(each.dice.cases)] for each in selection.candidates]
    lines = [f"Cross-validation over folds {' '.join(map(str, selection.folds))}, on annotated structures:", ""]
    lines += [_aligned(rows), "", f"Best: {selection.best.name}", "", "Keeping only the largest component of"]
    for decision in selection.decisions:
        lines.append(f"  {decision.step.name}: {'adopted' if decision.adopted else 'not adopted'} ({decision.reason})")
    lines.append(f"Dice after postprocessing: {_shown(selection.postprocessed.dice, 4)}")
    lines.append("These cases made the choice, so expect somewhat less on new ones.")
    return "\n".join([*lines, *selection.notes, "", "Predict with:", *(f"  {each}" for each in selection.commands)])


def completion_text(completion: "Completion") -> str:
    rows = [["Review first", "Uncertainty", "Structure"]]
    for review in completion.review[:10]:
        first = review.filled[0]
        rows.append([review.case, f"{first.uncertainty:.3f}", first.structure + ("" if first.voxels else " (empty)")])
    lines = [
        f"Wrote {completion.dataset.raw}.",
        f"{len(completion.review)} cases hold model-labelled structures, from {completion.choice}"
        + (", with postprocessing." if completion.choice.postprocessing else "."),
    ]
    if empty := sum(bool(review.empty) for review in completion.review):
        lines.append(f"In {empty} of them a structure was left empty, and training will take it as absent there.")
    lines += ["", _aligned(rows), f"The whole list is {completion.review_file}.", "", "Train on it with:"]
    lines += [f"  {command}" for command in completion.commands]
    lines += [
        "Stock nnU-Net trains on it too. It copies the case names into each prediction folder, unless you predict with "
        "its 'nnunet-ramp export':",
        f"  {completion.stock_command}",
    ]
    if not completion.mirroring:
        lines.append("That trainer does not mirror, like the model above: mirroring mixes up one-sided structures.")
    if completion.folds:
        folds = "fold 0" if completion.folds == 1 else f"folds 0 to {completion.folds - 1}"
        lines.append(f"The splits have {folds}, and validate only on cases that were complete before.")
        if completion.folds < 5:
            lines.append("Train no other numbered fold: nnU-Net would validate it on model-labelled cases.")
    else:
        lines.append("Train fold all: no case that was complete before can be held out to validate on.")
    lines.append(
        "Cross-validation on this dataset is no independent estimate: the model that filled in the labels has seen "
        "the same cases. Judge the result on a separate test set."
    )
    return "\n".join(lines)


def _shown(estimate: Estimate, digits: int, sign: str = "") -> str:
    if math.isnan(estimate.mean):
        return "-"
    mean, low, high = (f"{value:{sign}.{digits}f}" for value in (estimate.mean, estimate.low, estimate.high))
    return mean if math.isnan(estimate.low) else f"{mean} [{low}, {high}]"


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
