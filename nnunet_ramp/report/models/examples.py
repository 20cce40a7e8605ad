"""The cases that a report shows: the worst, the best, and those that lost a structure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from nnunet_ramp.display.overlays import Picture, outlines, slice_picture
from nnunet_ramp.display.planes import Plane, fullest_plane
from nnunet_ramp.evaluation.scores import CaseScore, Evaluation
from nnunet_ramp.report.models.dropouts import Finding
from nnunet_ramp.report.models.runs import ValidatedRun


@dataclass(frozen=True)
class Example:
    score: CaseScore
    is_best: bool
    plane: Plane
    is_volume: bool
    pictures: list[Picture]
    has_uncertainty: bool


def worst_and_best(evaluation: Evaluation, count: int) -> tuple[list[CaseScore], list[CaseScore]]:
    """Up to `count` of each. The structures take turns, or the hardest one would supply all of the worst."""
    ranked: dict[str, list[CaseScore]] = {}
    for score in sorted((score for score in evaluation.scores if not math.isnan(score.dice)), key=lambda s: s.dice):
        ranked.setdefault(score.structure, []).append(score)
    worst, best = [], []
    for scores in ranked.values():
        # An odd one out, such as a structure's only case, joins the side that its score belongs to.
        middle = (len(scores) + (scores[len(scores) // 2].dice <= evaluation.overall.dice.mean)) // 2
        worst += [(turn, score.dice, score) for turn, score in enumerate(scores[:middle])]
        best += [(turn, -score.dice, score) for turn, score in enumerate(reversed(scores[middle:]))]

    def first(entries: Sequence[tuple[int, float, CaseScore]]) -> list[CaseScore]:
        chosen = sorted(entries, key=lambda entry: entry[:2])[:count]
        return [score for _, _, score in sorted(chosen, key=lambda entry: entry[1])]

    return first(worst), first(best)


def example(run: ValidatedRun, score: CaseScore, is_best: bool) -> Example:
    """A worst case shows the slice with most wrong voxels, and a best case the structure's largest."""
    scans, scheme = run.scans, run.scans.scheme
    image, grid = scans.image(score.case)
    labels, predicted = scans.labels(score.case).values, run.predicted_labels(score.case)
    truth, ignored = scans.mask(labels, score.structure), scans.ignored(labels)
    wrong = (truth != scans.mask(predicted, score.structure)) & ~ignored
    plane = fullest_plane(grid, truth if is_best or not wrong.any() else wrong)
    cut, annotated = plane.cut, scans.table.cases[score.case].scored
    draw = partial(slice_picture, plane=plane, image=cut(image), focus=cut(truth | (predicted > 0)))
    caption = "Annotation" if cut(truth).any() else f"Annotation: no {score.structure} here"
    pictures = [
        draw(caption, masks=outlines(scheme, cut(labels), annotated), ignored=cut(ignored)),
        draw("Model", masks=outlines(scheme, cut(predicted)), dashed=cut(truth)),
    ]
    if (uncertainty := run.uncertainty(score.case)) is not None:
        pictures.append(draw("Uncertainty", heat=cut(uncertainty)))
    return Example(score, is_best, plane, len(image) > 1, pictures, uncertainty is not None)


def dropout_picture(run: ValidatedRun, finding: Finding) -> Picture:
    """The source's typical case, not its worst."""
    scans = run.scans
    case = sorted(finding.sizes, key=finding.sizes.__getitem__)[(len(finding.sizes) - 1) // 2]
    (image, grid), predicted = scans.image(case), run.predicted_labels(case)
    # The fullest slice of a lost structure would flatter the model, so the others choose the slice.
    structure = scans.mask(predicted, finding.structure)
    plane = fullest_plane(grid, structure if finding.oversized else (predicted > 0) & ~structure)
    caption = f"{case}: the model's outlines. Look for {finding.structure}."
    return slice_picture(caption, plane, plane.cut(image), outlines(scans.scheme, plane.cut(predicted)))
