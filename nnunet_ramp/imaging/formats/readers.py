"""Which reader a file gets."""

from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Protocol

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.dicom import series
from nnunet_ramp.imaging.dicom.headers import is_dicom, open_file
from nnunet_ramp.imaging.dicom.rtstruct import StructureSet
from nnunet_ramp.imaging.dicom.seg import Segmentation
from nnunet_ramp.imaging.formats import itk, nifti, pictures, tiff
from nnunet_ramp.imaging.formats.slicer import SlicerSegments
from nnunet_ramp.imaging.grid import Grid, Header, Raster
from nnunet_ramp.imaging.image_files import Image, ImageFiles
from nnunet_ramp.imaging.orientation import flat_axes

PICTURES = (".png", ".tif", ".tiff", ".gif", ".bmp", ".jpg", ".jpeg")


class Segments(Protocol):
    """A file of named outlines."""

    names: list[str]

    def draw(self, index: int, image: Header) -> Raster | None:
        """The binary mask of `names[index]`, or None if nothing was drawn."""


def read_header(image: Image) -> Header:
    own = ImageFiles.of(image)
    header = (
        series.read_header(own.path, own.members, own.frames)
        if own.members
        else _reader(own.path).read_header(own.path)
    )
    header = replace(header, grid=flat_axes(header.grid).of_grid(header.grid))
    return header if own.part is None else replace(header, time_points=1, channels=1)


def read_raster(image: Image) -> Raster:
    own = ImageFiles.of(image)
    if own.members:
        raster = series.read(own.path, own.members, own.frames)
    else:
        reader = _reader(own.path)
        if own.part is None and reader is not series:
            check_single(reader.read_header(own.path))
        raster = reader.read(own.path, *own.part or ())
    axes = flat_axes(raster.grid)
    return replace(raster, voxels=axes.of_array(raster.voxels), grid=axes.of_grid(raster.grid))


def stored_grid(path: Path) -> Grid:
    """The file's grid in its own axis order, even where that makes it a 2D image by another axis than the first."""
    return _reader(path).read_header(path).grid


def is_dicom_image(image: Image) -> bool:
    return _reader(ImageFiles.of(image).path) is series


def check_single(header: Header) -> None:
    if (count := header.time_points * header.channels) > 1:
        raise RampError(f"is 4D, with {count} time points or channels, where one was expected. Save each on its own.")


def open_segments(path: Path) -> Segments | None:
    """None for a file that holds plain values."""
    reader = _reader(path)
    if reader is itk:
        segments = SlicerSegments(itk.open_file(path))
        return segments if segments.names or path.name.lower().endswith(".seg.nrrd") else None
    if reader is series and path.is_file():
        content = open_file(path)
        if content.get("Modality") == "RTSTRUCT":
            return StructureSet(content)
        if content.get("Modality") == "SEG":
            return Segmentation(path, content)
    return None


def _reader(path: Path) -> ModuleType:
    name = path.name.lower()
    if not path.exists():
        raise RampError("is missing, or is a link that leads nowhere.")
    if path.is_dir():
        return series
    if name.endswith((".nii", ".nii.gz")):
        return nifti
    if name.endswith(tuple(itk.READERS)):
        return itk
    if name.endswith(tiff.ENDINGS):
        return tiff
    if name.endswith(PICTURES):
        return pictures
    if name.endswith(".dcm") or is_dicom(path):
        return series
    raise RampError("is in no format that can be read: DICOM, NIfTI, NRRD, MHA, PNG, TIFF, GIF, BMP or JPEG.")
