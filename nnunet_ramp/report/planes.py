"""A case as nnU-Net reads it, and its slices as a radiologist expects to see them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import AnnotationTable
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.storage.dataset.ct_window import QUARTILES_KEY
from nnunet_ramp.storage.dataset.raw_dataset import annotation_of, raw_cases
from nnunet_ramp.storage.dataset.reader import LabelReader, Labels
from nnunet_ramp.storage.folders import Dataset

Item = TypeVar("Item")
_CT_MARGIN = 200
_SUPERIOR = 2
_START_LETTERS = "RAS"
"""The patient's side at the left or top edge of a picture, for an edge along x, y or z."""


@dataclass(frozen=True)
class Grid:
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

    grid: Grid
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


def fullest_plane(grid: Grid, mask: NDArray[np.bool_]) -> Plane:
    """The slice that holds most of the mask, or the middle one if it is empty."""
    axis = grid.slice_axis
    areas = mask.sum(axis=tuple(other for other in range(3) if other != axis))
    fullest = np.flatnonzero(areas == areas.max())
    return Plane(grid, axis, int(fullest[len(fullest) // 2]))


def grid_of(properties: Mapping[str, Any]) -> Grid:
    directions = None
    if len(direction := properties.get("sitk_stuff", {}).get("direction", ())) == 9:
        directions = np.reshape(direction, (3, 3)).T[::-1]
    elif stuff := properties.get("nibabel_stuff"):
        affine = stuff.get("reoriented_affine", stuff["original_affine"])
        directions = (affine[:3, :3].T * [-1, -1, 1])[::-1]
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return Grid(tuple(float(step) for step in properties["spacing"]), directions)


class Scans:
    """A raw dataset's cases, read one at a time with the dataset's own nnU-Net reader."""

    def __init__(self, dataset: Dataset) -> None:
        if not dataset.has_raw:
            raise RampError(f"Pictures need the images of {dataset.name}. Run this where nnUNet_raw holds them.")
        self.dataset = dataset
        self.dataset_json = dataset.dataset_json()
        self.scheme = LabelScheme.from_dataset_json(self.dataset_json)
        self.table: AnnotationTable = annotation_of(dataset)
        self.files = raw_cases(dataset.raw, self.dataset_json)
        if not self.files:
            raise RampError(f"{dataset.raw} holds no training image.")
        if differing := sorted(self.files.keys() ^ self.table.cases.keys()):
            raise RampError(
                f"In {dataset.raw}, only one of the images and the annotation table has {some_of(differing)}. "
                "Convert or annotate the dataset again."
            )
        self._label_reader = LabelReader(self.dataset_json, next(iter(self.files.values())).label)
        self.reader = self._label_reader.nnunet

    @property
    def sources(self) -> dict[str, list[str]]:
        """The cases of each source."""
        sources: dict[str, list[str]] = {}
        for case, record in self.table.cases.items():
            sources.setdefault(record.source, []).append(case)
        return sources

    def channels(self, case: str) -> tuple[NDArray[np.float32], dict[str, Any]]:
        """With the properties that nnU-Net's reader gives."""
        paths = [str(path) for path in self.files[case].images]
        try:
            return self.reader.read_images(paths)
        except Exception as error:  # Each of nnU-Net's readers fails in its own library's way.
            raise RampError(f"Cannot read {' with '.join(paths)}: {str(error).strip()}") from None

    def image(self, case: str) -> tuple[NDArray[np.float32], Grid]:
        """The first channel, for display. A CT is windowed around its structures, or soft tissue would look flat."""
        array, properties = self.channels(case)
        if quartiles := list(self.dataset_json.get(QUARTILES_KEY, {}).get("0", {}).values()):
            np.clip(array[0], np.min(quartiles) - _CT_MARGIN, np.max(quartiles) + _CT_MARGIN, out=array[0])
        return array[0], grid_of(properties)

    def label_map(self, path: Path) -> tuple[Labels, Grid]:
        found = self._label_reader.reference(path)
        return found.values, grid_of(found.properties)

    def labels(self, case: str) -> Labels:
        return self.label_map(self.files[case].label)[0]

    def mask(self, labels: NDArray[Any], *structures: str) -> NDArray[np.bool_]:
        return np.isin(labels, [value for name in structures for value in self.scheme.values[name]], kind="sort")

    def ignored(self, labels: Labels) -> NDArray[np.bool_]:
        return np.zeros(labels.shape, bool) if self.scheme.ignore is None else labels == self.scheme.ignore

    def sizes(self, labels: Labels, grid: Grid, structures: Iterable[str]) -> dict[str, float]:
        """Volumes, or for 2D images, which may lack a spacing, shares of the image."""
        voxel = 1 / labels.size if len(labels) == 1 else float(np.prod(grid.spacing))
        values, counts = np.unique(labels[labels > 0], return_counts=True)
        return {name: voxel * float(counts[self.mask(values, name)].sum()) for name in structures}


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items, evenly spaced."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[place] for place in places]
