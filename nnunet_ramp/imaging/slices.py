"""The slices of a scan as they were acquired, and the rectangular, evenly spaced grid that stands for them.

The two are the same unless the gantry was tilted or the gaps between slices differ. The grid keeps the slices' own
directions and pixel size. It is wide enough for all of them, and as finely spaced as their finest run.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_ramp.imaging.grid import Grid, Raster, affine_from
from nnunet_ramp.imaging.orientation import closest_axes

_SHEAR = 0.01


@dataclass(frozen=True, eq=False)
class Slices:
    """Parallel slices, sorted along their normal."""

    origins: NDArray[np.float64]
    """The centre of each slice's first pixel, in millimetres (LPS)."""
    steps: NDArray[np.float64]
    """The vectors from row to row, and from column to column."""
    plane: tuple[int, ...]
    """Rows and columns."""
    located: bool = True
    numbers: tuple[int, ...] | None = None
    """The number that a viewer shows on each slice, if each has one."""
    thickness: float | None = None

    @classmethod
    def of(cls, grid: Grid) -> Self:
        """The slices along the first axis of a grid."""
        origins = grid.origin + np.arange(grid.shape[0])[:, None] * grid.affine[:3, 0]
        return cls(origins, grid.affine[:3, 1:3].T, grid.shape[1:], grid.located)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(np.array(stored["origins"]), np.array(stored["steps"]), tuple(stored["plane"]), stored["located"])

    def as_json(self) -> dict[str, Any]:
        origins, steps = self.origins.tolist(), self.steps.tolist()
        return {"origins": origins, "steps": steps, "plane": list(self.plane), "located": self.located}

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.origins), *self.plane)

    @cached_property
    def normal(self) -> NDArray[np.float64]:
        return normal_of(self.steps)

    @cached_property
    def depths(self) -> NDArray[np.float64]:
        """Millimetres from the first slice, along the normal."""
        return np.asarray((self.origins - self.origins[0]) @ self.normal)

    @cached_property
    def gap(self) -> float:
        """The mean distance between slices."""
        return float(self.depths[-1] / (len(self.depths) - 1)) if len(self.depths) > 1 else 1.0

    @cached_property
    def is_uneven(self) -> bool:
        return bool(np.abs(self.depths - self.gap * np.arange(len(self.depths))).max() > self._rounding)

    @cached_property
    def is_tilted(self) -> bool:
        """Whether the slices are shifted against each other, within their planes."""
        aside = np.linalg.norm(self._offsets @ self.steps, axis=1)
        return bool((aside > np.maximum(_SHEAR * np.abs(self.depths), self._rounding)).any())

    @property
    def is_resampled(self) -> bool:
        return self.is_uneven or self.is_tilted

    @cached_property
    def grid(self) -> Grid:
        if not self.is_resampled:
            count = len(self.origins)
            step = (self.origins[-1] - self.origins[0]) / (count - 1) if count > 1 else self.normal
            return Grid(self.shape, affine_from([step, *self.steps], self.origins[0]), self.located)
        low, high = np.rint(self._offsets.min(axis=0)), np.rint(self._offsets.max(axis=0))
        shape = (int(self._slots[-1]) + 1, *(int(side) for side in self.plane + high - low))
        origin = self.origins[0] + low @ self.steps
        return Grid(shape, affine_from([self.normal * self._step, *self.steps], origin), located=True)

    @property
    def nominal_grid(self) -> Grid:
        """The slices as ITK and most viewers stack them: straight behind the first, at their mean distance."""
        if not self.is_resampled:
            return self.grid
        return Grid(self.shape, affine_from([self.normal * self.gap, *self.steps], self.origins[0]), located=True)

    def pixels_of(self, points: NDArray[np.float64], index: int) -> NDArray[np.float64]:
        """The row and column of points in space, on one of the slices."""
        return np.asarray((points - self.origins[index]) @ self._to_pixels)

    def nearest(self, depths: Any) -> NDArray[np.intp]:
        """The index of the slice that is closest to each depth."""
        return np.rint(np.interp(depths, self.depths, np.arange(len(self.depths)))).astype(np.intp)

    def reach(self, index: int) -> float:
        """The distance from a slice to its closer neighbour."""
        gaps = np.diff(self.depths[max(index - 1, 0) : index + 2])
        return float(gaps.min()) if len(gaps) else 1.0

    def image_on_grid(self, voxels: NDArray[Any]) -> NDArray[Any]:
        """Intensities of the slices, interpolated linearly. Beside a slice lies its lowest intensity."""
        if not self.is_resampled:
            return voxels
        resampled = np.empty(self.grid.shape, voxels.dtype)
        for slot, place in enumerate(self._places):
            below, share = int(place), float(place % 1)
            plane = self._shifted(voxels[below], below)
            if share:
                plane += share * (self._shifted(voxels[below + 1], below + 1) - plane)
            resampled[slot] = plane if voxels.dtype.kind == "f" else np.rint(plane)
        return resampled

    def labels_on_grid(self, labels: NDArray[Any]) -> NDArray[Any]:
        """A mask or label map of the slices. Each voxel of the grid takes its nearest pixel of the nearest slice."""
        if not self.is_resampled:
            return labels
        resampled = np.zeros(self.grid.shape, labels.dtype)
        for slot, index in enumerate(self._sources):
            if labels[index].any():
                resampled[slot][self._window(index)] = labels[index]
        return resampled

    def from_grid(self, labels: NDArray[Any]) -> NDArray[Any]:
        """A mask or label map of the grid, back on the slices. It undoes `labels_on_grid`."""
        if not self.is_resampled:
            return labels
        return np.stack([labels[slot][self._window(index)] for index, slot in enumerate(self._slots)])

    def range_on_grid(self, indices: range) -> range:
        """The grid's slices that stand for a range of the slices."""
        if not self.is_resampled:
            return indices
        start, stop = np.searchsorted(self._sources, [indices.start, indices.stop]).tolist()
        return range(start, max(stop, start + 1))

    def adopt(self, mask: Raster) -> Raster:
        """A mask that was drawn slice for slice, moved onto the grid. Any other mask is returned as it is.

        A header cannot hold uneven gaps, and ITK drops a tilt, so such a mask lies right only on its first slice.
        """
        if not self.is_resampled or not mask.grid.located or mask.grid.same_as(self.grid):
            return mask
        axes = closest_axes(mask.grid, self.grid.direction)
        turned = axes.of_grid(mask.grid)
        own = Slices.of(turned)
        if own.shape != self.shape or not np.allclose(own.steps, self.steps, atol=1e-3):
            return mask
        if np.linalg.norm(own.origins - self.origins, axis=1)[[0, -1]].min() > self._rounding:
            return mask
        return Raster(self.labels_on_grid(axes.of_array(mask.voxels)), self.grid)

    @property
    def _rounding(self) -> float:
        """Millimetres by which a position may be off. Some are stored with one decimal."""
        return float(np.clip(0.11, 0.11 * abs(self.gap), 0.25 * abs(self.gap)))

    @cached_property
    def _to_pixels(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.pinv(self.steps), float)

    @cached_property
    def _offsets(self) -> NDArray[np.float64]:
        """Each slice's shift against the first, in rows and columns."""
        return self.pixels_of(self.origins, 0)

    @cached_property
    def _step(self) -> float:
        if not self.is_uneven:
            return self.gap
        # Where two blocks of slices meet, one gap may be a sliver, and must not make the whole grid that fine.
        gaps = np.diff(self.depths)
        return float(max(gaps.min(), np.maximum(gaps[1:], gaps[:-1]).min() / 2))

    @cached_property
    def _places(self) -> NDArray[np.float64]:
        """Where each of the grid's slices lies, as a fractional index of the slices."""
        indices = np.arange(len(self.depths), dtype=float)
        if not self.is_uneven:
            return indices
        return np.asarray(np.interp(self._step * np.arange(self.grid.shape[0]), self.depths, indices).round(3))

    @cached_property
    def _slots(self) -> NDArray[np.intp]:
        """The grid's slice that is closest to each of the slices."""
        return np.floor(self.depths / self._step + 0.499).astype(np.intp)

    @cached_property
    def _sources(self) -> NDArray[np.intp]:
        """The slice from which each of the grid's slices takes its labels."""
        # Ties all go one way, so that equally thick slices get equally many. None may go against the way back.
        sources = np.floor(self._places + 0.499).astype(np.intp)
        sources[self._slots] = np.arange(len(self.depths))
        return sources

    def _window(self, index: int) -> tuple[slice, ...]:
        starts = (np.rint(self._offsets[index]) - np.rint(self._offsets.min(axis=0))).astype(int)
        return tuple(slice(start, start + side) for start, side in zip(starts, self.plane, strict=True))

    def _shifted(self, plane: NDArray[Any], index: int) -> NDArray[np.float32]:
        placed, window = np.full(self.grid.shape[1:], plane.min(), np.float32), self._window(index)
        rest = self._offsets[index] - np.rint(self._offsets[index])
        moves = np.abs(rest).max() > 1e-3
        placed[window] = ndimage.shift(plane, rest, np.float32, order=1, mode="nearest") if moves else plane
        return placed


def normal_of(steps: NDArray[np.float64]) -> NDArray[np.float64]:
    """The unit vector along which DICOM stacks slices with these steps from row to row and column to column."""
    normal = np.cross(steps[1], steps[0])
    return np.asarray(normal / np.linalg.norm(normal))
