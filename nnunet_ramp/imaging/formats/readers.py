"""Which reader a file gets."""

from pathlib import Path
from types import ModuleType
from typing import Protocol

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.dicom import series as dicom
from nnunet_ramp.imaging.dicom.headers import is_dicom, open_file
from nnunet_ramp.imaging.dicom.rtstruct import StructureSet
from nnunet_ramp.imaging.dicom.seg import Segmentation
from nnunet_ramp.imaging.formats import itk, nifti, pictures
from nnunet_ramp.imaging.formats.slicer import SlicerSegments
from nnunet_ramp.imaging.grid import Header, Raster

PICTURES = (".png", ".tif", ".tiff", ".gif", ".bmp", ".jpg", ".jpeg")


class Segments(Protocol):
    """A file of named outlines."""

    names: list[str]

    def draw(self, index: int, image: Header) -> Raster | None:
        """The binary mask of `names[index]`, or None if nothing was drawn."""


def read_header(path: Path) -> Header:
    return _reader(path).read_header(path)


def read_raster(path: Path) -> Raster:
    return _reader(path).read(path)


def open_segments(path: Path) -> Segments | None:
    """None for a file that holds plain values."""
    reader = _reader(path)
    if reader is itk:
        segments = SlicerSegments(itk.open_file(path))
        return segments if segments.names or path.name.lower().endswith(".seg.nrrd") else None
    if reader is dicom and path.is_file():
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
        return dicom
    if name.endswith((".nii", ".nii.gz")):
        return nifti
    if name.endswith(tuple(itk.READERS)):
        return itk
    if name.endswith(PICTURES):
        return pictures
    if name.endswith(".dcm") or is_dicom(path):
        return dicom
    raise RampError("is in no format that can be read: DICOM, NIfTI, NRRD, MHA, PNG, TIFF, GIF, BMP or JPEG.")
