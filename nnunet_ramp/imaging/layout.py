"""How a dataset stores its images: ending, scale and axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from nnunet_ramp.annotation.table import Reading
from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.formats import itk, nifti
from nnunet_ramp.imaging.formats.readers import PICTURES, read_raster
from nnunet_ramp.imaging.grid import Grid, Header, side
from nnunet_ramp.imaging.orientation import (
    REORIENTING_READER,
    Axes,
    closest_axes,
    most_typical,
    mostly_oblique,
    plane_axes,
    squared,
    thick_axis,
    typical_plane,
)
from nnunet_ramp.imaging.resampling import scaled_image
from nnunet_ramp.imaging.verification import verify_written

_VERY_DIFFERENT = 1.5


@dataclass(frozen=True)
class Layout:
    ending: str
    reading: Reading
    reader: str | None = None
    """The name of nnU-Net's reader, where the ending's default would not do."""

    @property
    def reorients(self) -> bool:
        return (self.reader or "").endswith("WithReorient")

    @property
    def needs_spacing(self) -> bool:
        """Whether nnU-Net resamples these 2D images by their spacing. Others it takes pixel for pixel."""
        reading = self.reading
        return reading.dimensions == 2 and self.ending not in PICTURES and not (reading.size or reading.sides)

    def axes(self, grid: Grid) -> Axes:
        """The turn that an image gets before it is stored. Its inverse turns a mask back."""
        if grid.is_2d:
            typical = self.reading.plane_axes
            return plane_axes(grid, typical) if grid.has_a_place and typical is not None else Axes()
        if self.reading.stack_axes is None:
            return Axes()
        return closest_axes(grid, np.reshape(self.reading.stack_axes, (3, 3)), self.reading.slice_axis)

    def grid(self, original: Grid) -> Grid:
        if self.reading.size is not None:
            return Grid((1, *self.reading.size))
        turned = self.axes(original).of_grid(original)
        if self.reading.sides is not None and not np.allclose(original.spacing, 1):
            return Grid(turned.shape)
        return squared(turned)

    def image(self, voxels: NDArray[Any], original: Grid) -> NDArray[Any]:
        """One channel as it is stored."""
        return scaled_image(self.axes(original).of_array(voxels), self.reading.size)

    def write(self, stem: Path, voxels: NDArray[Any], grid: Grid) -> Path:
        path = stem.with_name(stem.name + self.ending)
        write_file(path, voxels, grid)
        return path


def write_file(path: Path, voxels: NDArray[Any], grid: Grid) -> None:
    """Write an image in the format of its ending, and read it back. An `OSError` says that it is not whole."""
    if path.name.endswith((".nii", ".nii.gz")):
        nifti.write(path, voxels, grid)
    elif path.suffix in (".tif", ".tiff"):
        tifffile.imwrite(path, voxels[0], compression="zlib", photometric="minisblack")
    elif path.suffix in PICTURES:
        stored = voxels[0].astype(np.uint8 if voxels.dtype == np.uint8 or path.suffix != ".png" else np.uint16)
        if not np.array_equal(stored, voxels[0]):
            raise RampError(
                f"holds values from {voxels.min():g} to {voxels.max():g} that the dataset's {path.suffix} files "
                "cannot. Export it as the training images were."
            )
        Image.fromarray(stored).save(path)
    else:
        itk.write(path, voxels, grid)
    verify_written(path, voxels, lambda written: read_raster(written).voxels)


def choose_layout(sources: Mapping[str, Mapping[str, Header]], size: tuple[int, int] | None) -> Layout:
    """The layout for these images, by source and by their name in a message."""
    headers = {path: header for own in sources.values() for path, header in own.items()}
    flat = [path for path, header in headers.items() if header.grid.is_2d]
    if not flat:
        if size is not None:
            raise RampError("`size` scales 2D images, and these are volumes, which nnU-Net resamples. Remove it.")
        return volume_layout([header.grid for header in headers.values()])
    if len(flat) < len(headers):
        volume = next(path for path, header in headers.items() if not header.grid.is_2d)
        raise RampError(
            f"2D images ({len(flat)}, such as {flat[0]}) and 3D volumes ({len(headers) - len(flat)}, such as {volume}) "
            "cannot be in one dataset. Convert them separately."
        )
    ending = ".png" if all(header.dtype in (np.uint8, np.uint16) for header in headers.values()) else ".tif"
    plane = typical_plane([header.grid for header in headers.values()])
    if size is not None:
        return Layout(ending, Reading(dimensions=2, size=size, plane_axes=plane))
    medians = {name: np.median([side(header.grid) for header in own.values()]) for name, own in sources.items() if own}
    if max(medians.values()) > _VERY_DIFFERENT * min(medians.values()):
        listing = ", ".join(f"{name} about {median:.0f} px" for name, median in medians.items())
        raise RampError(
            f"The sources' images differ much in size ({listing}), and nnU-Net does not scale 2D images. "
            "Set one for all, such as size = [512, 512]."
        )
    sides = [side(header.grid) for header in headers.values()]
    return Layout(ending, Reading(dimensions=2, sides=(min(sides), max(sides)), plane_axes=plane))


def volume_layout(grids: Sequence[Grid]) -> Layout:
    """nnU-Net's reader turns every volume to RAS, unless most are oblique stacks, which would then lie every way."""
    if mostly_oblique(grids):
        return Layout(".nii.gz", typical_axes(grids))
    return Layout(".nii.gz", Reading(dimensions=3), REORIENTING_READER)


def typical_axes(grids: Sequence[Grid]) -> Reading:
    """A reading that brings every volume as close as flipping and permuting can to the most typical one."""
    oblique = mostly_oblique(grids)
    typical = most_typical([grid for grid in grids if thick_axis(grid) is not None] if oblique else grids)
    return Reading(
        dimensions=3,
        stack_axes=tuple(np.round(typical.direction, 2).ravel().tolist()),
        slice_axis=thick_axis(typical) if oblique else None,
    )
