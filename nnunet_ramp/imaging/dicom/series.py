"""DICOM images: a folder with one series, or one file. No message quotes an identifier from a header."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom.pixels import apply_color_lut, apply_modality_lut, iter_pixels

from nnunet_ramp.errors import RampError, blaming
from nnunet_ramp.imaging.dicom import jpeg
from nnunet_ramp.imaging.grid import UPRIGHT, Grid, Header, Raster, affine_from
from nnunet_ramp.imaging.names import is_clutter

# pydicom's warnings about harmless deviations quote the values, identifiers among them.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE

_NOT_SCANS = ("SEG", "RTSTRUCT", "RTDOSE", "RTPLAN", "SR", "PR", "KO", "REG")


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice of an image or a segmentation."""

    path: Path
    index: int
    position: NDArray[np.float64] | None
    steps: NDArray[np.float64]
    """The vectors from row to row, and from column to column."""
    slope: float
    intercept: float
    number: tuple[int | None, int]

    @property
    def normal(self) -> NDArray[np.float64]:
        normal = np.cross(self.steps[1], self.steps[0])
        return np.asarray(normal / np.linalg.norm(normal))


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(132)
    # Old systems write no preamble, and begin with an element of group 2 or 8.
    return start[128:] == b"DICM" or start[:2] in (b"\x02\x00", b"\x08\x00")


def open_file(path: Path, pixels: bool = False) -> Any:
    if not is_dicom(path):
        raise RampError("is not a DICOM file, or is truncated. Copy it again, or remove it.")
    content = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    if "TransferSyntaxUID" not in content.file_meta:
        implicit = content.original_encoding[0]
        syntax = pydicom.uid.ImplicitVRLittleEndian if implicit else pydicom.uid.ExplicitVRLittleEndian
        content.file_meta.TransferSyntaxUID = syntax
    return content


def is_scan(content: Any) -> bool:
    if content.get("Modality") in _NOT_SCANS:
        return False
    kind = content.file_meta.get("MediaStorageSOPClassUID") or content.get("SOPClassUID")
    if "Rows" not in content and (kind is None or "Image Storage" in kind.name):
        raise RampError("is a truncated DICOM image. Copy it again.")
    return "Rows" in content


def frame_value(content: Any, index: int, sequence: str, keyword: str) -> Any:
    """A frame's attribute: its own, the one that all frames share, or that of a classic single-frame file."""
    own = content.get("PerFrameFunctionalGroupsSequence")
    for group in (*([own[index]] if own else ()), *(content.get("SharedFunctionalGroupsSequence") or ())):
        if group.get(sequence) and keyword in group.get(sequence)[0]:
            return group.get(sequence)[0].get(keyword)
    return content.get(keyword)


def frames_of(path: Path, content: Any) -> list[Frame]:
    count = int(content.get("NumberOfFrames") or 1)
    if count > max(1, len(content.get("PerFrameFunctionalGroupsSequence") or ())):
        raise RampError(f"holds {count} frames with no place in space, as a film does. Save one frame per file.")
    frames = []
    for index in range(count):
        position = frame_value(content, index, "PlanePositionSequence", "ImagePositionPatient")
        cosines = frame_value(content, index, "PlaneOrientationSequence", "ImageOrientationPatient")
        spacing = np.array(frame_value(content, index, "PixelMeasuresSequence", "PixelSpacing") or (1, 1), float)
        located = bool(position and cosines)
        if not (located or spacing.all()):
            # Scanned films give 0 for a spacing that is not known.
            spacing = np.ones(2)
        axes = np.array(cosines, float).reshape(2, 3)[::-1] if located else UPRIGHT[:3, 1:3].T
        slope = frame_value(content, index, "PixelValueTransformationSequence", "RescaleSlope")
        intercept = frame_value(content, index, "PixelValueTransformationSequence", "RescaleIntercept")
        number = content.get("InstanceNumber")
        frames.append(
            Frame(
                path,
                index,
                np.array(position, float) if located else None,
                axes * spacing[:, None],
                float(slope or 1),
                float(intercept or 0),
                (None if number is None else int(number), index),
            )
        )
    return frames


def read_header(path: Path) -> Header:
    return _read_series(path)[0]


def read(path: Path) -> Raster:
    header, frames = _read_series(path)
    voxels = None
    by_file = sorted(enumerate(frames), key=lambda item: (item[1].path, item[1].index))
    for file, members in groupby(by_file, key=lambda item: item[1].path):
        with blaming(file):
            content = open_file(file, pixels=True)
            for (slot, frame), stored in zip(members, decode(content), strict=False):
                plane = _intensities(content, frame, stored)
                if voxels is None:
                    voxels = np.empty((len(frames), *plane.shape), header.dtype)
                if voxels.dtype == np.int16 and not -(2**15) <= plane.min() <= plane.max() < 2**15:
                    voxels = voxels.astype(np.int32)
                voxels[slot] = plane
    assert voxels is not None
    return Raster(voxels, header.grid)


def decode(content: Any, indices: list[int] | None = None) -> Any:
    ours = jpeg.is_available(content.file_meta.TransferSyntaxUID)
    wanted = range(int(content.get("NumberOfFrames") or 1)) if indices is None else indices
    return iter_pixels(content, indices=wanted, decoding_plugin=jpeg.PLUGIN if ours else "")


def _intensities(content: Any, frame: Frame, stored: NDArray[Any]) -> NDArray[Any]:
    if content.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, content)
        return np.asarray(colours >> 8 * (colours.dtype.itemsize - 1))
    if content.PhotometricInterpretation == "MONOCHROME1":
        stored = (-1 if content.PixelRepresentation else 2**content.BitsStored - 1) - stored.astype(np.int64)
    if content.get("ModalityLUTSequence"):
        return np.asarray(apply_modality_lut(stored, content))
    return stored if (frame.slope, frame.intercept) == (1, 0) else stored * frame.slope + frame.intercept


def _candidates(folder: Path) -> list[Path]:
    """The DICOM files in and below a folder, and those that should be. A slice must never go missing unnoticed."""
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(map(is_clutter, file.relative_to(folder).parts))
    ]
    found = {file for file in files if is_dicom(file)}
    endings = {file.suffix.lower() for file in found} | {".dcm"}
    named_alike = {file for file in files if file.suffix.lower() in endings or file.suffix[1:].isdecimal()}
    return [file for file in files if file in found or (file in named_alike and file.stat().st_size < 132)]


def _read_series(path: Path) -> tuple[Header, list[Frame]]:
    frames: list[Frame] = []
    series: Counter[str] = Counter()
    kinds, seen = set(), set()
    for file in _candidates(path) if path.is_dir() else [path]:
        with blaming(file):
            content = open_file(file)
            if not is_scan(content):
                continue
            own = frames_of(file, content)
            identity = (content.get("SOPInstanceUID") or file, str(own[0].position))
            if identity not in seen:
                seen.add(identity)
                frames += own
                series[content.get("SeriesInstanceUID")] += 1
                kinds.add((content.Rows, content.Columns, content.get("FrameOfReferenceUID")))
                example = content
    if not frames:
        raise RampError("holds no DICOM image. Point `images` at a series' folder or at an image file.")
    if len(series) > 1:
        raise RampError(
            f"holds {len(series)} DICOM series (of {' and '.join(map(str, series.values()))} files), where one was "
            "expected. Give each series a folder of its own."
        )
    if len(kinds) > 1 or any(not np.allclose(frame.steps, frames[0].steps, atol=1e-3) for frame in frames):
        raise RampError("holds slices that differ in size, direction or frame of reference. Remove any localiser.")
    if len(frames) > 1 and example.get("SamplesPerPixel", 1) > 1:
        raise RampError("holds colour slices, as screenshots do. Export the original series.")
    frames, grid = _stack(frames, (example.Rows, example.Columns))
    numbers = [frame.number for frame in frames]
    ordered = len(set(numbers)) == len(numbers) and (len(seen) == 1 or all(n is not None for n, _ in numbers))
    return Header(
        grid,
        _dtype(example, frames),
        patient=str(example.get("PatientID") or "").strip() or None,
        frame=example.get("FrameOfReferenceUID"),
        slice_order=tuple(sorted(range(len(frames)), key=numbers.__getitem__)) if ordered else (),
    ), frames


def _stack(frames: list[Frame], plane: tuple[int, int]) -> tuple[list[Frame], Grid]:
    first = frames[0]
    if len(frames) == 1:
        located = first.position is not None
        origin = first.position if located else np.zeros(3)
        return frames, Grid((1, *plane), affine_from([first.normal, *first.steps], origin), located)
    if any(frame.position is None for frame in frames):
        raise RampError(f"holds {len(frames)} images with no place in space. Let the pattern match each file alone.")
    frames = sorted(frames, key=lambda frame: float(first.normal @ frame.position))  # type: ignore[operator]
    positions = np.array([frame.position for frame in frames])
    gaps = np.diff(positions @ first.normal)
    if gaps.min() < 1e-3:
        raise RampError("is 4D: it holds several images at one position. Give each phase or echo a folder of its own.")
    step = (positions[-1] - positions[0]) / (len(frames) - 1)
    drift = np.linalg.norm(positions - positions[0] - np.arange(len(frames))[:, None] * step, axis=1)
    # A tenth of a slice allows for positions that were rounded to one decimal.
    if drift.max() > 0.11 * gaps.mean():
        widest = int(gaps.argmax())
        raise RampError(
            f"has missing slices or uneven spacing: {gaps[widest]:.4g} mm lie between {frames[widest].path.name} and "
            f"{frames[widest + 1].path.name}, and {gaps.min():.4g} mm between others. Export the whole series again."
        )
    return frames, Grid((len(frames), *plane), affine_from([step, *first.steps], positions[0]), located=True)


def _dtype(example: Any, frames: list[Frame]) -> np.dtype[Any]:
    rescales = {(frame.slope, frame.intercept) for frame in frames}
    if example.PhotometricInterpretation == "PALETTE COLOR":
        return np.dtype(np.uint8)
    if example.get("ModalityLUTSequence"):
        return np.dtype(np.uint16)
    if "PixelRepresentation" not in example or any(slope != 1 or intercept % 1 for slope, intercept in rescales):
        return np.dtype(np.float32)
    if rescales == {(1, 0)}:
        return np.dtype(f"{'i' if example.PixelRepresentation else 'u'}{max(1, example.BitsAllocated // 8)}")
    # `read` widens this for the rare series that needs it.
    return np.dtype(np.int16)
