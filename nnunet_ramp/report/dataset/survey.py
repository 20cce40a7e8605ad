"""One pass over a dataset's files, for what its annotation table cannot tell."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_ramp.annotation.summary import ScanFacts
from nnunet_ramp.display.planes import ArrayAxes
from nnunet_ramp.imaging.grid import Grid, affine_from
from nnunet_ramp.imaging.orientation import orientation_code, reader_axes
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.report.scans import Scans, axes_of
from nnunet_ramp.storage.dataset.reader import has_header


@dataclass(frozen=True)
class CaseSurvey:
    facts: ScanFacts
    grid: ArrayAxes
    values: set[int]
    """The label values that occur."""
    sizes: dict[str, float]
    """Of the structures that occur."""
    leftward: dict[str, float]
    """How far each lies from the middle towards the patient's left, or a 2D image's right, in image widths."""


def survey_cases(scans: Scans) -> dict[str, CaseSurvey]:
    cases = list(scans.table.cases)
    found = map_cases(lambda case: _survey_case(scans, case), cases, "Reading cases", workers=4, threads=True)
    return dict(zip(cases, found, strict=True))


def _survey_case(scans: Scans, case: str) -> CaseSurvey:
    channels, properties, stored = scans.read_case(case)
    labels, grid = stored.values, axes_of(properties)
    axis, sign = 2, 1.0
    if grid.directions is not None:
        axis = int(np.argmax(abs(grid.directions[:, 0])))
        sign = float(np.sign(grid.directions[axis, 0]))
    boxes = {value: box for value, box in enumerate(ndimage.find_objects(labels), start=1) if box is not None}
    leftward = {}
    for name, members in scans.scheme.values.items():
        if sides := [boxes[value][axis] for value in members if value in boxes]:
            middle = (min(side.start for side in sides) + max(side.stop for side in sides)) / 2
            leftward[name] = sign * (middle / labels.shape[axis] - 0.5)
    facts = _facts(scans, case, channels, grid, has_header(properties))
    return CaseSurvey(facts, grid, set(boxes), scans.sizes(labels, grid, leftward), leftward)


def _facts(scans: Scans, case: str, channels: NDArray[Any], grid: ArrayAxes, located: bool) -> ScanFacts:
    """Of the file as it is stored, like those that `convert` prints: the reader's reorientation is undone."""
    if channels.shape[1] == 1 or grid.directions is None:
        spacing = scans.table.cases[case].spacing
        return ScanFacts.measure(list(channels), grid.spacing[1:] if located and not spacing else spacing, None)
    axes = reader_axes(scans.files[case].images[0], type(scans.reader.nnunet).__name__).inverse()
    steps = grid.directions * np.array(grid.spacing)[:, None]
    stored = axes.of_grid(Grid(channels.shape[1:], affine_from(steps, np.zeros(3))))
    return ScanFacts.measure(
        [axes.of_array(channel) for channel in channels], stored.spacing.tolist(), orientation_code(stored)
    )
