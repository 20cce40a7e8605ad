"""Flipping and permuting a volume's axes, which moves no voxel in space."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_ramp.annotation.table import Reading, SliceRange
from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import Grid

REORIENTING_READER = "SimpleITKIOWithReorient"
_THICK = 1.9
_OBLIQUE = np.cos(np.radians(30))
_SKEW = 0.01


@dataclass(frozen=True)
class Axes:
    """New axis `i` is old axis `order[i]`, reversed if `flipped[i]`."""

    order: tuple[int, ...] = (0, 1, 2)
    flipped: tuple[bool, ...] = (False, False, False)

    def of_array(self, voxels: NDArray[Any]) -> NDArray[Any]:
        return voxels.transpose(self.order)[tuple(slice(None, None, -1 if flip else 1) for flip in self.flipped)]

    def of_grid(self, grid: Grid) -> Grid:
        affine = grid.affine[:, [*self.order, 3]]
        shape = tuple(grid.shape[axis] for axis in self.order)
        for axis in np.flatnonzero(self.flipped):
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        return replace(grid, shape=shape, affine=affine)

    def of_range(self, slices: SliceRange, old_shape: Sequence[int]) -> SliceRange:
        axis, length = self.order.index(slices.axis), old_shape[slices.axis]
        start, stop = (
            (length - slices.stop, length - slices.start) if self.flipped[axis] else (slices.start, slices.stop)
        )
        return SliceRange(axis=axis, start=start, stop=stop, from_end=slices.from_end != self.flipped[axis])

    def inverse(self) -> Self:
        order = tuple(self.order.index(axis) for axis in range(3))
        return type(self)(order, tuple(self.flipped[axis] for axis in order))


def closest_axes(grid: Grid, direction: NDArray[np.float64], slice_axis: int | None = None) -> Axes:
    """The axes that lie closest to `direction`. A stack's thick axis goes to `slice_axis`, wherever it points."""
    cosines = direction.T @ grid.direction
    thick = thick_axis(grid)
    orders = [own for own in permutations(range(3)) if thick is None or slice_axis is None or own[slice_axis] == thick]
    order = max(orders, key=lambda own: round(float(np.abs(cosines[range(3), own]).sum()), 6))
    return Axes(order, tuple(bool(cosine < -1e-6) for cosine in cosines[range(3), order]))


def matching_axes(grid: Grid, other: Grid) -> Axes | None:
    """The axes that make `grid` the same as `other`, if there are any."""
    axes = closest_axes(grid, other.direction)
    return axes if axes.of_grid(grid).same_as(other) else None


def reader_axes(path: Path, reader: str | None) -> Axes:
    """What nnU-Net's reader of this name does to the file's axes."""
    if not (reader or "").endswith("WithReorient"):
        return Axes()
    if reader != REORIENTING_READER:
        import nibabel

        image: Any = nibabel.load(path)
        code = "".join(nibabel.aff2axcodes(image.affine))
    else:
        header = sitk.ImageFileReader()
        header.SetFileName(str(path))
        header.ReadImageInformation()
        code = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(header.GetDirection())
    letters = code[::-1]
    order = tuple(next(axis for axis in range(3) if letters[axis] in pair) for pair in ("SI", "AP", "RL"))
    return Axes(order, tuple(letters[axis] not in "SAR" for axis in order))


def orientation_code(grid: Grid) -> str:
    """Where columns, rows and slices point, such as 'LPS'."""
    code = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(grid.direction[:, ::-1].ravel().tolist())
    return f"{code} oblique" if np.abs(grid.direction).max(axis=0).min() < _OBLIQUE else str(code)


def coded_axes(code: str) -> Reading:
    """A reading that turns every volume to an orientation such as 'RAS'."""
    if sorted("RLAPSI".find(letter) // 2 for letter in code.upper()) != [0, 1, 2]:
        raise RampError(f"--orientation is '{code}'. Give one each of R or L, A or P, and S or I, such as RAS.")
    cosines = sitk.DICOMOrientImageFilter.GetDirectionCosinesFromOrientation(code.upper())
    return Reading(dimensions=3, stack_axes=tuple(np.reshape(cosines, (3, 3))[:, ::-1].ravel().tolist()))


def thick_axis(grid: Grid) -> int | None:
    spacing = grid.spacing
    return int(spacing.argmax()) if spacing.max() >= _THICK * np.median(spacing) else None


def is_oblique_stack(grid: Grid) -> bool:
    """Such a stack's thick axis may end up anywhere when it is turned to the nearest anatomical axes."""
    thick = thick_axis(grid)
    return thick is not None and bool(np.abs(grid.direction[:, thick]).max() < _OBLIQUE)


def typical_axes(grids: Sequence[Grid]) -> Reading:
    """A reading that brings every volume as close as flipping and permuting can to the most typical one."""
    oblique = [grid for grid in grids if is_oblique_stack(grid)]
    candidates = [grid for grid in grids if thick_axis(grid) is not None] if oblique else grids
    total = sum(grid.direction for grid in candidates)
    typical = max(candidates, key=lambda grid: float((grid.direction * total).sum()))
    return Reading(
        dimensions=3,
        stack_axes=tuple(np.round(typical.direction, 2).ravel().tolist()),
        slice_axis=thick_axis(typical) if oblique else None,
    )


def squared(grid: Grid) -> Grid:
    """`grid` with exactly perpendicular axes, which nnU-Net's reader insists on."""
    left, _, right = np.linalg.svd(grid.direction)
    if np.abs(left @ right - grid.direction).max() > _SKEW:
        raise RampError(
            "has sheared axes, as from a tilted gantry, which nnU-Net cannot represent. Resample it onto a "
            "rectangular grid first, for example with dcm2niix or 3D Slicer."
        )
    affine = grid.affine.copy()
    affine[:3, :3] = left @ right * grid.spacing
    return replace(grid, affine=affine)
