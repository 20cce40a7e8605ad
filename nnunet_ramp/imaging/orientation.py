"""Flipping and permuting a volume's axes, which moves no voxel in space."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import UPRIGHT, Grid

if TYPE_CHECKING:  # Exports carry this module to sites that have only what nnU-Net needs.
    from nnunet_ramp.annotation.table import SliceRange

REORIENTING_READER = "SimpleITKIOWithReorient"
_THICK = 1.9
_OBLIQUE = np.cos(np.radians(30))
_SKEW = 0.01
_OTHER_PLANE = np.cos(np.radians(60))
_DISPLAYED = (((0, 0, -1), (0, 1, 0)), ((0, 0, -1), (1, 0, 0)), ((0, 1, 0), (1, 0, 0)))
"""Down and to the right on a radiologist's screen, for a sagittal, a coronal and an axial image."""


@dataclass(frozen=True)
class Axes:
    """New axis `i` is old axis `order[i]`, reversed if `flipped[i]`."""

    order: tuple[int, ...] = (0, 1, 2)
    flipped: tuple[bool, ...] = (False, False, False)

    def of_array(self, voxels: NDArray[Any]) -> NDArray[Any]:
        turned = voxels.transpose(*self.order, *range(3, voxels.ndim))
        return turned[tuple(slice(None, None, -1 if flip else 1) for flip in self.flipped)]

    def of_grid(self, grid: Grid) -> Grid:
        affine = grid.affine[:, [*self.order, 3]]
        shape = tuple(grid.shape[axis] for axis in self.order)
        for axis in np.flatnonzero(self.flipped):
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        return replace(grid, shape=shape, affine=affine, qform=grid.qform if self == Axes() else None)

    def of_range(self, slices: "SliceRange", old_shape: Sequence[int]) -> "SliceRange":
        axis, length = self.order.index(slices.axis), old_shape[slices.axis]
        start, stop = (
            (length - slices.stop, length - slices.start) if self.flipped[axis] else (slices.start, slices.stop)
        )
        return type(slices)(axis=axis, start=start, stop=stop, from_end=slices.from_end != self.flipped[axis])

    def inverse(self) -> Self:
        order = tuple(self.order.index(axis) for axis in range(3))
        return type(self)(order, tuple(self.flipped[axis] for axis in order))


EXIF_TURNS = {
    tag: Axes((0, 1, 2) if tag < 5 else (0, 2, 1), (False, tag in (3, 4, 7, 8), tag in (2, 3, 6, 7)))
    for tag in range(1, 9)
}
"""What each value of EXIF's orientation tag asks a viewer to do to a picture."""


def closest_axes(grid: Grid, direction: NDArray[np.float64], slice_axis: int | None = None) -> Axes:
    """The axes that lie closest to `direction`. A stack's thick axis goes to `slice_axis`, wherever it points."""
    cosines = direction.T @ grid.direction
    thick = thick_axis(grid)
    orders = [own for own in permutations(range(3)) if thick is None or slice_axis is None or own[slice_axis] == thick]
    order = max(orders, key=lambda own: round(float(np.abs(cosines[range(3), own]).sum()), 6))
    return Axes(order, tuple(bool(cosine < -1e-6) for cosine in cosines[range(3), order]))


def flat_axes(grid: Grid) -> Axes:
    """A file with any axis of length one is a 2D image."""
    flat = grid.shape.index(1) if grid.shape.count(1) == 1 else 0
    return Axes((flat, *(axis for axis in range(3) if axis != flat)))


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
    return _to_ras(code)


def reoriented_axes(grid: Grid, reader: str | None) -> Axes:
    """`reader_axes` for a file that would be written with this grid."""
    if not (reader or "").endswith("WithReorient"):
        return Axes()
    if reader == REORIENTING_READER:
        return _to_ras(orientation_code(grid)[:3])
    import nibabel

    return _to_ras("".join(nibabel.aff2axcodes(np.diag([-1, -1, 1, 1]) @ grid.affine @ UPRIGHT.T)))


def network_spacing(grid: Grid, by_spacing: bool) -> list[float]:
    """As nnU-Net's readers give it: in single precision, and for a 2D image not scaled `by_spacing`, a made-up one."""
    spacing: list[float] = grid.spacing.astype(np.float32).tolist()
    if not grid.is_2d:
        return spacing
    return [999 * max(spacing[1:]), *spacing[1:]] if by_spacing else [999, 1, 1]


def _to_ras(code: str) -> Axes:
    letters = code[::-1]
    order = tuple(next(axis for axis in range(3) if letters[axis] in pair) for pair in ("SI", "AP", "RL"))
    return Axes(order, tuple(letters[axis] not in "SAR" for axis in order))


def orientation_code(grid: Grid) -> str:
    """Where columns, rows and slices point, such as 'LPS'."""
    code = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(grid.direction[:, ::-1].ravel().tolist())
    return f"{code} oblique" if np.abs(grid.direction).max(axis=0).min() < _OBLIQUE else str(code)


def coded_direction(code: str) -> tuple[float, ...]:
    """`Reading.stack_axes` for an orientation such as 'RAS'."""
    if sorted("RLAPSI".find(letter) // 2 for letter in code.upper()) != [0, 1, 2]:
        raise RampError(f"--orientation is '{code}'. Give one each of R or L, A or P, and S or I, such as RAS.")
    cosines = sitk.DICOMOrientImageFilter.GetDirectionCosinesFromOrientation(code.upper())
    return tuple(np.reshape(cosines, (3, 3))[:, ::-1].ravel().tolist())


def thick_axis(grid: Grid) -> int | None:
    spacing = grid.spacing
    return int(spacing.argmax()) if spacing.max() >= _THICK * np.median(spacing) else None


def is_oblique_stack(grid: Grid) -> bool:
    """Such a stack's thick axis may end up anywhere when it is turned to the nearest anatomical axes."""
    thick = thick_axis(grid)
    return thick is not None and bool(np.abs(grid.direction[:, thick]).max() < _OBLIQUE)


def mostly_oblique(grids: Sequence[Grid]) -> bool:
    """Whether the volumes are oblique stacks as a rule, as in cardiac MR. An odd one does not make them so."""
    return sum(map(is_oblique_stack, grids)) > len(grids) / 2


def typical_plane(grids: Sequence[Grid]) -> tuple[float, ...]:
    """`Reading.plane_axes` for these 2D images. Beside a picture with no header, all must lie as they are displayed."""
    if not all(grid.located for grid in grids):
        return ()
    return tuple(np.round(most_typical(grids, slice(1, 3)).direction[:, 1:], 2).ravel().tolist())


def plane_axes(grid: Grid, typical: Sequence[float]) -> Axes:
    """The turn that brings a 2D image closest to the `typical` one, or else to how its plane is displayed."""
    normal = np.cross(*grid.direction.T[1:])
    wanted = np.reshape(typical, (-1, 2))
    if not typical or abs(np.cross(*wanted.T) @ normal) < _OTHER_PLANE:
        # nibabel's header for a bare array says no more than a picture does.
        if grid.has_blank_header and np.allclose(grid.direction[:, 1:], -UPRIGHT[:3, 1:3]):
            return Axes()
        wanted = np.transpose(_DISPLAYED[int(np.abs(normal).argmax())])
    cosines = wanted.T @ grid.direction[:, 1:]
    order = (1, 0) if np.abs(cosines[[0, 1], [1, 0]]).sum() > np.abs(cosines.diagonal()).sum() + 1e-6 else (0, 1)
    return Axes((0, order[0] + 1, order[1] + 1), (False, *(bool(own < 0) for own in cosines[[0, 1], order])))


def most_typical(grids: Sequence[Grid], axes: slice = slice(3)) -> Grid:
    total = sum(grid.direction[:, axes] for grid in grids)
    return max(grids, key=lambda grid: round(float((grid.direction[:, axes] * total).sum()), 6))


def is_sheared(grid: Grid) -> bool:
    """Whether the axes are further from perpendicular than rounding explains, as from a tilted gantry."""
    left, _, right = np.linalg.svd(grid.direction)
    return bool(np.abs(left @ right - grid.direction).max() > _SKEW)


def squared(grid: Grid) -> Grid:
    """A grid that is not sheared, with exactly perpendicular axes, which nnU-Net's reader insists on."""
    left, _, right = np.linalg.svd(grid.direction)
    affine = grid.affine.copy()
    affine[:3, :3] = left @ right * grid.spacing
    return replace(grid, affine=affine)
