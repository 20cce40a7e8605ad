"""A look at a dataset before it is planned or trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_ramp.annotation.summary import summarise
from nnunet_ramp.annotation.table import SliceRange
from nnunet_ramp.arguments import as_list
from nnunet_ramp.display.overlays import Picture, outlines, slice_picture
from nnunet_ramp.display.planes import Plane, fullest_plane
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.parallel import shown
from nnunet_ramp.report.dataset.mixes import Mix, can_mix, draw_cases, mix
from nnunet_ramp.report.dataset.problems import find_problems
from nnunet_ramp.report.dataset.survey import survey_cases
from nnunet_ramp.report.html import check_output, write_page
from nnunet_ramp.report.scans import Scans, spread
from nnunet_ramp.storage.folders import Dataset

OVERLAYS_PER_SOURCE = 3
RANGES = 8
MIXES = 3


@dataclass(frozen=True)
class RangeEnds:
    """The slices on both sides of both ends of a weak label's range."""

    case: str
    structure: str
    first: int
    last: int
    """Counted from 1 in the original file, as in the presence table."""
    indices: list[int]
    pictures: list[Picture]

    @property
    def length(self) -> int:
        return self.last - self.first + 1


@dataclass(frozen=True, repr=False)
class Inspection:
    """What `inspect` found. Printing it gives the summary and the problems."""

    path: Path
    summary: str
    problems: list[str]
    overlays: dict[str, list[Picture]]
    """By source."""
    ranges: list[RangeEnds]
    mixes: list[Mix]

    def __repr__(self) -> str:
        return f"<Inspection {self.path}: {len(self.problems)} problems>"

    def __str__(self) -> str:
        problems = "\n".join(["To check", *(f"  - {problem}" for problem in self.problems)])
        return f"{self.summary}\n\n{problems if self.problems else 'No problems found.'}\n\nPictures: {self.path}"


def inspect(dataset: int | str, output: Path | str | None = None, *, cases: str | Sequence[str] = ()) -> Inspection:
    """Summarise a raw dataset, look for problems, and write one offline HTML page with pictures.

    Args:
        dataset: Its id or name.
        output: The page. By default `inspection.html` in the raw dataset's folder.
        cases: Show these cases and all their weak-label ranges, in place of a few of each source.
    """
    found = Dataset.find(dataset)
    scans = Scans.find_raw(found)
    scans.check_cases_listed()
    records, cases = scans.table.cases, as_list(cases)
    if unknown := [case for case in cases if case not in records]:
        raise RampError(f"{found.name} has no case {some_of(unknown)}. Its cases are {some_of(records, 4)}.")
    path = check_output(found.raw / "inspection.html" if output is None else Path(output))

    surveys = survey_cases(scans)
    facts = {case: found.facts for case, found in surveys.items()}
    chosen = cases or [case for listed in scans.table.sources.values() for case in spread(listed, OVERLAYS_PER_SOURCE)]
    overlays: dict[str, list[Picture]] = {}
    for case in shown(chosen, "Drawing cases"):
        overlays.setdefault(records[case].source, []).append(_overlay(scans, case))
    ranges = [
        (case, name, label)
        for case in cases or records
        for name, label in records[case].presence.items()
        if isinstance(label, SliceRange)
    ]
    rng = np.random.default_rng(0)
    draws = [draw_cases(scans, rng) for _ in range(MIXES if can_mix(scans) else 0)]
    inspection = Inspection(
        path=path,
        summary=summarise(scans.table, scans.scheme, scans.splits, facts),
        problems=find_problems(scans, surveys),
        overlays=overlays,
        ranges=[_ends(scans, *each) for each in shown(ranges if cases else spread(ranges, RANGES), "Drawing ranges")],
        mixes=[mix(scans, drawn, rng) for drawn in shown([drawn for drawn in draws if drawn], "Mixing samples")],
    )
    write_page("inspection.html", path, scans, inspection=inspection, range_count=len(ranges))
    return inspection


def _overlay(scans: Scans, case: str) -> Picture:
    (image, grid), labels = scans.image(case), scans.labels(case).values
    annotated = scans.table.cases[case].annotated
    plane = fullest_plane(grid, scans.mask(labels, *annotated))
    cut = plane.cut(labels)
    masks = outlines(scans.scheme, cut, annotated)
    return slice_picture(case, plane, plane.cut(image), masks, ignored=scans.ignored(cut))


def _ends(scans: Scans, case: str, structure: str, span: SliceRange) -> RangeEnds:
    (image, grid), labels = scans.image(case), scans.labels(case).values
    window = tuple(np.percentile(image[::2, ::2, ::2], (0.5, 99.5)))
    in_original_order = range(image.shape[span.axis])[:: -1 if span.from_end else 1]
    first, last = sorted(in_original_order.index(index) + 1 for index in (span.start, span.stop - 1))
    indices, pictures = [], []
    for number in (first - 1, first, last, last + 1):
        if 1 <= number <= len(in_original_order):
            plane = Plane(grid, span.axis, in_original_order[number - 1])
            masks = outlines(scans.scheme, plane.cut(labels), scans.table.cases[case].annotated)
            caption = f"Slice {number}: {'present' if first <= number <= last else 'absent'}"
            indices.append(plane.index)
            pictures.append(slice_picture(caption, plane, plane.cut(image), masks, window=window))
    return RangeEnds(case, structure, first, last, indices, pictures)
