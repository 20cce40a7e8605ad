"""Voxel grids and what lies on them. Every array has three axes: slices, rows, columns. A 2D image is one slice."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.errors import RampError

if TYPE_CHECKING:
    from nnunet_ramp.imaging.slices import Slices

MAX_VOXELS = 2**31
MAX_PIXELS = 80_000_000
UPRIGHT = np.eye(4)[:, [2, 1, 0, 3]]
"""The affine of a file that says nothing of its place: columns along x, rows along y, slices along z."""


@dataclass(frozen=True, eq=False)
class Grid:
    shape: tuple[int, ...]
    affine: NDArray[np.float64] = field(default_factory=UPRIGHT.copy)
    """From an array index to millimetres towards the patient's left, back and head (LPS)."""
    located: bool = False
    """Whether the file gives a place in space."""
    in_doubt: bool = False
    """Whether it gives two that disagree, as a NIfTI's qform, sform and pixdim can."""
    qform: NDArray[np.float64] | None = None
    """A NIfTI's other affine, where it has two."""
    spacing_only: bool = False
    """Whether the file gives no direction and no origin, as a TIFF stack does. The affine's are then made up."""
    exif_orientation: int = 1
    """The tag by which a picture was turned upright."""

    def __post_init__(self) -> None:
        limit = MAX_PIXELS if self.is_2d else MAX_VOXELS
        if not 0 < prod(self.shape) <= limit or min(self.shape) < 1:
            raise RampError(f"claims a size of {self.size}, and the limit is {limit:,} voxels. Crop or re-export it.")
        if not np.isfinite(self.affine).all() or not self.spacing.all() or abs(np.linalg.det(self.direction)) < 0.1:
            raise RampError("has no valid spacing or direction in its header. Export it again.")

    @property
    def is_2d(self) -> bool:
        return self.shape[0] == 1

    @property
    def has_a_place(self) -> bool:
        """Whether its direction and origin come from its file."""
        return self.located and not self.spacing_only

    @property
    def needs_no_depth(self) -> bool:
        """Whether a header of two dimensions can say where the image lies."""
        return self.is_2d and bool(np.allclose(self.affine[2, 1:], 0))

    @property
    def size(self) -> str:
        return " x ".join(map(str, self.shape[self.is_2d :]))

    @property
    def spacing(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def direction(self) -> NDArray[np.float64]:
        """One unit column per array axis."""
        return self.affine[:3, :3] / self.spacing

    @property
    def origin(self) -> NDArray[np.float64]:
        return self.affine[:3, 3]

    @property
    def has_blank_header(self) -> bool:
        """Whether the header is the one that a library makes up for a bare array."""
        return bool(np.allclose(self.spacing, 1) and np.allclose(self.origin, 0))

    def part(self, box: tuple[slice, ...]) -> Self:
        affine = self.affine.copy()
        affine[:, 3] = self.affine @ [*(side.start for side in box), 1]
        return replace(self, shape=tuple(side.stop - side.start for side in box), affine=affine)

    def same_as(self, other: "Grid") -> bool:
        """Whether the voxels coincide, but for rounding."""
        drift = np.abs(np.linalg.solve(other.affine, self.affine) - np.eye(4))[:3] @ [*np.subtract(self.shape, 1), 1]
        return self.shape == other.shape and bool(drift.max() < 0.1)


def affine_from(steps: Any, origin: Any) -> NDArray[np.float64]:
    """From the vectors between neighbouring slices, rows and columns, and the first voxel's centre."""
    affine = np.eye(4)
    affine[:3] = np.column_stack([*steps, origin])
    return affine


def file_grid(shape: tuple[int, ...], affine: NDArray[np.float64], **facts: Any) -> Grid:
    """The grid of a NIfTI, NRRD or MHA file. In 2D, the default header says no more than a PNG does."""
    located = shape[0] > 1 or not np.allclose(affine[:, 1:], UPRIGHT[:, 1:])
    return Grid(shape, affine, located, **facts)


@dataclass(frozen=True, eq=False)
class Header:
    """What is known of a file before its voxels are read."""

    grid: Grid
    dtype: np.dtype[Any]
    patient: str | None = None
    """DICOM's PatientID. It only ever groups cases."""
    frame: str | None = None
    """DICOM's frame of reference."""
    series: str | None = None
    """DICOM's SeriesInstanceUID. It is never stored."""
    slices: "Slices | None" = None
    """The slices of a DICOM image as they were acquired, for which `grid` stands."""
    modality: str | None = None
    """DICOM's code, such as CT, MR or PT."""
    units: str | None = None
    """HU or SUV, where the file says that its values are."""
    notes: tuple[str, ...] = ()
    """What is done to the image as it is read, as phrases for a summary."""
    time_points: int = 1
    """The length of the file's fourth axis, unless it says that this holds channels."""
    channels: int = 1
    """How many the file holds. The colours of a picture count as one."""
    of_channels: "tuple[Header, ...]" = ()
    """In the header of a whole scan: those of its files, each on its own grid."""


@dataclass(frozen=True, eq=False)
class Raster:
    """A file's values. A colour image has a fourth axis, of three values or four with alpha."""

    voxels: NDArray[Any]
    grid: Grid
    palette: NDArray[np.uint8] | None = None
    """The colour of each value."""
    white: int | None = None
    """Where 0 displays as white: the value that displays as black."""
    lossy: bool = False


def side(grid: Grid) -> int:
    """The side of a square with a 2D image's area."""
    return round(float(np.sqrt(np.prod(grid.shape))))
