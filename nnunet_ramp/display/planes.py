"""An array's slices as a radiologist expects to see them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SUPERIOR = 2
_START_LETTERS = "RAS"
"""The patient's side at the left or top edge of a picture, for an edge along x, y or z."""


@dataclass(frozen=True)
class ArrayAxes:
    """The geometry of a `(z, y, x)` array."""

    spacing: tuple[float, ...]
    directions: NDArray[np.float64] | None
    """Per array axis, a unit vector in coordinates that run towards the patient's left, back and head."""

    @property
    def slice_axis(self) -> int:
        """The axis across thick slices, or else the first."""
        thickest = int(np.argmax(self.spacing))
        return thickest if self.spacing[thickest] > 1.5 * self.spacing[0] else 0


@dataclass(frozen=True)
class Plane:
    """One slice, with the patient's right on the left and the front or the head at the top."""

    grid: ArrayAxes
    axis: int
    index: int

    def _layout(self) -> list[tuple[int, int, str]]:
        """For rows and then columns: the array axis, the step along it, and the letter at its start."""
        in_plane = [axis for axis in range(3) if axis != self.axis]
        if self.grid.directions is None:
            return [(axis, 1, "") for axis in in_plane]
        layout = []
        for axis in in_plane:
            along = int(np.argmax(abs(self.grid.directions[axis])))
            ascending = (self.grid.directions[axis, along] > 0) != (along == _SUPERIOR)
            layout.append((along, (axis, 1 if ascending else -1, _START_LETTERS[along])))
        return [entry for _, entry in sorted(layout, key=lambda item: -item[0])]

    def cut(self, array: NDArray[Any]) -> NDArray[Any]:
        (rows, row_step, _), (columns, column_step, _) = self._layout()
        return array.transpose(self.axis, rows, columns)[self.index, ::row_step, ::column_step]

    @property
    def aspect(self) -> float:
        """A pixel's height over its width."""
        (rows, _, _), (columns, _, _) = self._layout()
        return self.grid.spacing[rows] / self.grid.spacing[columns]

    @property
    def letters(self) -> tuple[str, str]:
        """The patient's side at the top and at the left, or empty."""
        (_, _, top), (_, _, left) = self._layout()
        return top, left


def fullest_plane(grid: ArrayAxes, mask: NDArray[np.bool_], axis: int | None = None) -> Plane:
    """The slice that holds most of the mask, or the middle one if it is empty."""
    axis = grid.slice_axis if axis is None else axis
    areas = mask.sum(axis=tuple(other for other in range(3) if other != axis))
    fullest = np.flatnonzero(areas == areas.max())
    return Plane(grid, axis, int(fullest[len(fullest) // 2]))
