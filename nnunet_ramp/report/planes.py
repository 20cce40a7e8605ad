"""A case as nnU-Net reads it, and its slices as a radiologist expects to see them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.storage.dataset.ct_window import QUARTILES_KEY
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.dataset.reader import Labels

Item = TypeVar("Item")
_CT_MARGIN = 200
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


def fullest_plane(grid: ArrayAxes, mask: NDArray[np.bool_]) -> Plane:
    """The slice that holds most of the mask, or the middle one if it is empty."""
    axis = grid.slice_axis
    areas = mask.sum(axis=tuple(other for other in range(3) if other != axis))
    fullest = np.flatnonzero(areas == areas.max())
    return Plane(grid, axis, int(fullest[len(fullest) // 2]))


def axes_of(properties: Mapping[str, Any]) -> ArrayAxes:
    directions = None
    if len(direction := properties.get("sitk_stuff", {}).get("direction", ())) == 9:
        directions = np.reshape(direction, (3, 3)).T[::-1]
    elif stuff := properties.get("nibabel_stuff"):
        affine = stuff.get("reoriented_affine", stuff["original_affine"])
        directions = (affine[:3, :3].T * [-1, -1, 1])[::-1]
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return ArrayAxes(tuple(float(step) for step in properties["spacing"]), directions)


class Scans(OpenDataset):
    """A raw dataset, with what pages need of its cases."""

    def image(self, case: str) -> tuple[NDArray[np.float32], ArrayAxes]:
        """The first channel, for display. A CT is windowed around its structures, or soft tissue would look flat."""
        array, properties = self.reader.image(self.files[case].images)
        if quartiles := list(self.dataset_json.get(QUARTILES_KEY, {}).get("0", {}).values()):
            np.clip(array[0], np.min(quartiles) - _CT_MARGIN, np.max(quartiles) + _CT_MARGIN, out=array[0])
        return array[0], axes_of(properties)

    def label_map(self, path: Path) -> tuple[Labels, ArrayAxes]:
        found = self.reader.reference(path)
        return found.values, axes_of(found.properties)

    def mask(self, labels: NDArray[Any], *structures: str) -> NDArray[np.bool_]:
        return np.isin(labels, [value for name in structures for value in self.scheme.values[name]], kind="sort")

    def ignored(self, labels: Labels) -> NDArray[np.bool_]:
        return np.zeros(labels.shape, bool) if self.scheme.ignore is None else labels == self.scheme.ignore

    def sizes(self, labels: Labels, grid: ArrayAxes, structures: Iterable[str]) -> dict[str, float]:
        """Volumes, or for 2D images, which may lack a spacing, shares of the image."""
        voxel = 1 / labels.size if len(labels) == 1 else float(np.prod(grid.spacing))
        values, counts = np.unique(labels[labels > 0], return_counts=True)
        return {name: voxel * float(counts[self.mask(values, name)].sum()) for name in structures}


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items, evenly spaced."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[place] for place in places]
