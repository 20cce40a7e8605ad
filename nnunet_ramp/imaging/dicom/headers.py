"""DICOM files and what their headers say of each frame. No message quotes an identifier from a header."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import UPRIGHT

_NOT_SCANS = ("SEG", "RTSTRUCT", "RTDOSE", "RTPLAN", "SR", "PR", "KO", "REG")
_lock, _switch = threading.Lock(), ExitStack()
_blocks = 0


@contextmanager
def unvalidated() -> Iterator[None]:
    """Silence pydicom's warnings about harmless deviations, which quote the values, identifiers among them.

    pydicom checks a value when it is first used. Its switch is one for all threads, so the last to leave resets it.
    """
    global _blocks
    with _lock:
        if not _blocks:
            _switch.enter_context(pydicom.config.disable_value_validation())
        _blocks += 1
    try:
        yield
    finally:
        with _lock:
            _blocks -= 1
            if not _blocks:
                _switch.close()


@dataclass(frozen=True, eq=False)
class DicomFrame:
    """One slice of an image or a segmentation."""

    path: Path
    content: Any
    """The header of its file."""
    index: int
    position: NDArray[np.float64] | None
    steps: NDArray[np.float64]
    """The vectors from row to row, and from column to column."""

    def value(self, sequence: str, keyword: str) -> Any:
        return frame_value(self.content, self.index, sequence, keyword)

    def measure(self, keyword: str) -> float | None:
        """SliceThickness or SpacingBetweenSlices, where it is given."""
        return abs(float(self.value("PixelMeasuresSequence", keyword) or 0)) or None


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(132)
    # Old systems write no preamble, and begin with an element of group 2 or 8.
    return start[128:] == b"DICM" or start[:2] in (b"\x02\x00", b"\x08\x00")


@unvalidated()
def open_file(path: Path, pixels: bool = False) -> Any:
    if not is_dicom(path):
        raise RampError("is not a DICOM file, or is truncated. Copy it again, or remove it.")
    content = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    if "TransferSyntaxUID" not in content.file_meta:
        implicit = content.original_encoding[0]
        syntax = pydicom.uid.ImplicitVRLittleEndian if implicit else pydicom.uid.ExplicitVRLittleEndian
        content.file_meta.TransferSyntaxUID = syntax
    return content


@unvalidated()
def is_scan(content: Any) -> bool:
    if content.get("Modality") in _NOT_SCANS:
        return False
    kind = content.file_meta.get("MediaStorageSOPClassUID") or content.get("SOPClassUID")
    if "Rows" not in content and (kind is None or "Image Storage" in kind.name):
        raise RampError("is a truncated DICOM image. Copy it again.")
    return "Rows" in content


def frame_value(content: Any, index: int, sequence: str, keyword: str) -> Any:
    """A frame's attribute: its own, the one that all frames share, or that of a classic single-frame file."""
    per_frame = content.get("PerFrameFunctionalGroupsSequence")
    for group in (*([per_frame[index]] if per_frame else ()), *(content.get("SharedFunctionalGroupsSequence") or ())):
        if (items := group.get(sequence)) and keyword in items[0]:
            return items[0].get(keyword)
    return content.get(keyword)


def frames_of(path: Path, content: Any) -> list[DicomFrame]:
    count = int(content.get("NumberOfFrames") or 1)
    if count > max(1, len(content.get("PerFrameFunctionalGroupsSequence") or ())):
        raise RampError(f"holds {count} frames with no place in space, as a film does. Save one frame per file.")
    frames = []
    for index in range(count):
        position = frame_value(content, index, "PlanePositionSequence", "ImagePositionPatient")
        cosines = frame_value(content, index, "PlaneOrientationSequence", "ImageOrientationPatient")
        located = bool(position and cosines)
        axes = np.array(cosines, float).reshape(2, 3)[::-1] if located else UPRIGHT[:3, 1:3].T
        steps = axes * _pixel_spacing(content, index, located)[:, None]
        frames.append(DicomFrame(path, content, index, np.array(position, float) if located else None, steps))
    return frames


def _pixel_spacing(content: Any, index: int, located: bool) -> NDArray[np.float64]:
    stated = np.array(frame_value(content, index, "PixelMeasuresSequence", "PixelSpacing") or (), float)
    # Scanned films give 0 for a spacing that is not known.
    if len(stated) and (located or stated.all()):
        return stated
    # A radiograph gives the spacing at its detector, where the patient appears enlarged.
    magnification = float(content.get("EstimatedRadiographicMagnificationFactor") or 1)
    for keyword in ("ImagerPixelSpacing", "NominalScannedPixelSpacing", "ImagePlanePixelSpacing"):
        if (spacing := content.get(keyword)) and all(spacing):
            return np.array(spacing, float) / magnification
    return np.ones(2)
