"""Results as plain text for a terminal or a log."""

import math

from nnunet_ramp.evaluation.comparison import Comparison, Difference
from nnunet_ramp.evaluation.metrics.bootstrap import Estimate
from nnunet_ramp.evaluation.scores import Evaluation, GroupScore
from nnunet_ramp.tables import aligned

DIGITS = {"dice": 3, "iou": 3, "hd95": 1, "asd": 2, "surface_dice": 3}
TITLES = ("Dice", "IoU", "95HD", "ASD", "Surface Dice")


def evaluation_text(evaluation: Evaluation) -> str:
    def row(title: str, group: GroupScore) -> list[str]:
        values = [estimate_text(getattr(group, metric), digits) for metric, digits in DIGITS.items()]
        return [title, str(group.cases), *values, group.unit or "-"]

    rows = [["Structure", "Cases", *TITLES, "Unit"]]
    for name, group in evaluation.structures.items():
        rows.append(row(name, group))
        sources = {source: groups[name] for source, groups in evaluation.sources.items() if name in groups}
        if len(evaluation.sources) > 1:
            rows += [row(f"  at {source}", each) for source, each in sources.items()]
    rows.append(row("Mean of structures", evaluation.overall))
    lines = [aligned(rows), "", "Brackets: 95% bootstrap interval over patients, from three patients on."]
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
        values = [
            estimate_text(difference.metrics.get(metric, Estimate()), digits, "+") for metric, digits in DIGITS.items()
        ]
        return [title, f"{difference.better}/{difference.equal}/{difference.worse}", *values, difference.unit or "-"]

    rows = [["First minus second", "Dice higher/equal/lower", *TITLES, "Unit"]]
    rows += [row(name, difference) for name, difference in comparison.structures.items()]
    rows.append(row("Mean of structures", comparison.overall))
    return f"{aligned(rows)}\n\nWhere an interval includes 0, these cases do not show which model is better."


def estimate_text(estimate: Estimate, digits: int, sign: str = "") -> str:
    if math.isnan(estimate.mean):
        return "-"
    mean, low, high = (f"{value:{sign}.{digits}f}" for value in (estimate.mean, estimate.low, estimate.high))
    return mean if math.isnan(estimate.low) else f"{mean} [{low}, {high}]"
