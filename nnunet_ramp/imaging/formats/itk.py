"""NRRD and MetaImage, through SimpleITK."""

from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import UPRIGHT, Grid, Header, Raster, file_grid

READERS = {".nrrd": "Nrrd", ".nhdr": "Nrrd", ".mha": "Meta", ".mhd": "Meta", ".gipl": "Gipl"}


def open_file(path: Path) -> Any:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(f"{READERS[path.suffix.lower()]}ImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def grid_of(reader: Any) -> Grid:
    size, dimensions = reader.GetSize(), reader.GetDimension()
    if np.prod(size[3:]) > 1:
        raise _four_dimensional(size)
    used = min(dimensions, 3)
    steps = np.reshape(reader.GetDirection(), (dimensions, dimensions)) * reader.GetSpacing()
    affine = np.eye(4)
    affine[:used, :used] = steps[:used, :used]
    affine[:used, 3] = reader.GetOrigin()[:used]
    return file_grid((*size, 1)[2::-1], affine @ UPRIGHT)


def read_layers(reader: Any) -> NDArray[Any]:
    """The voxels, with a fourth axis for their components."""
    return sitk.GetArrayFromImage(reader.Execute()).reshape(*grid_of(reader).shape, -1)


def read_header(path: Path) -> Header:
    reader = open_file(path)
    grid, components = grid_of(reader), reader.GetNumberOfComponents()
    if components > 1 and not (grid.is_2d and components in (3, 4)):
        raise _four_dimensional((*reader.GetSize(), components))
    return Header(grid, sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype)


def read(path: Path) -> Raster:
    grid = read_header(path).grid
    voxels = read_layers(open_file(path))
    return Raster(voxels[..., 0] if voxels.shape[-1] == 1 else voxels, grid)


def write(path: Path, voxels: NDArray[Any], grid: Grid) -> None:
    used = 2 if grid.needs_no_depth else 3
    image = sitk.GetImageFromArray(voxels[0] if used == 2 else voxels)
    image.SetSpacing(grid.spacing[::-1][:used].tolist())
    image.SetOrigin(grid.origin[:used].tolist())
    image.SetDirection(grid.direction[:, ::-1][:used, :used].ravel().tolist())
    try:
        sitk.WriteImage(image, path, useCompression=True)
    except RuntimeError as error:
        raise OSError(f"Cannot write {path}") from error


def _four_dimensional(size: tuple[int, ...]) -> RampError:
    return RampError(
        f"is 4D ({' x '.join(map(str, size))}), where a 2D image or a 3D volume was expected. "
        "Save each time point or channel as a file of its own."
    )
