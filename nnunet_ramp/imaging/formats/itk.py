"""NRRD and MetaImage, through SimpleITK."""

from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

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
    time_points, channels = prod(reader.GetSize()[3:]), 1 if grid.is_2d and components in (3, 4) else components
    if path.name.lower().endswith(".seq.nrrd"):
        # 3D Slicer keeps a sequence's time points as the components of each voxel.
        time_points, channels = time_points * components, 1
    dtype = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype
    return Header(grid, dtype, time_points=time_points, channels=channels)


def read(path: Path, time: int = 0, channel: int = 0) -> Raster:
    header, reader = read_header(path), open_file(path)
    voxels = sitk.GetArrayFromImage(reader.Execute())
    voxels = voxels.reshape(-1, *header.grid.shape, reader.GetNumberOfComponents())
    if len(voxels) < header.time_points:
        time, channel = 0, time
    if voxels.shape[-1] > 1 and header.time_points * header.channels == len(voxels):
        return Raster(voxels[time], header.grid)
    return Raster(np.ascontiguousarray(voxels[time, ..., channel]), header.grid)


def write(path: Path, voxels: NDArray[Any], grid: Grid, fields: Mapping[str, str] | None = None) -> None:
    """A file with `fields` in its header is always a volume, and its voxels may have layers along a fourth axis."""
    used = 2 if grid.needs_no_depth and not fields else 3
    image = sitk.GetImageFromArray(voxels[0] if used == 2 else voxels, isVector=voxels.ndim == 4)
    for key, text in (fields or {}).items():
        image.SetMetaData(key, text)
    image.SetSpacing(grid.spacing[::-1][:used].tolist())
    image.SetOrigin(grid.origin[:used].tolist())
    image.SetDirection(grid.direction[:, ::-1][:used, :used].ravel().tolist())
    try:
        sitk.WriteImage(image, path, useCompression=True)
    except RuntimeError as error:
        raise OSError(f"Cannot write {path}") from error
