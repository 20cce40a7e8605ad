"""DICOM images: a folder with one series, some files of a larger tree, or one file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from nnunet_ramp.errors import RampError, blaming
from nnunet_ramp.imaging.dicom.compression import decode
from nnunet_ramp.imaging.dicom.headers import DicomFrame, frames_of, is_dicom, is_scan, open_file, unvalidated
from nnunet_ramp.imaging.dicom.intensities import Intensities
from nnunet_ramp.imaging.grid import Header, Raster
from nnunet_ramp.imaging.names import is_clutter
from nnunet_ramp.imaging.slices import Slices, normal_of

_PARALLEL = np.cos(np.radians(30))
_HOLE = 1.5
"""A gap that is this much wider than those beside it has lost a slice."""


@dataclass(frozen=True, eq=False)
class OpenedSeries:
    """The headers of a series. Its frames are in the order of its slices."""

    header: Header
    slices: Slices
    frames: list[DicomFrame]
    intensities: Intensities


def read_header(path: Path, files: Sequence[Path] = (), frames: Sequence[int] = ()) -> Header:
    return open_series(path, files, frames).header


@unvalidated()
def read(path: Path, files: Sequence[Path] = (), frames: Sequence[int] = ()) -> Raster:
    series = open_series(path, files, frames)
    voxels = None
    by_file = sorted(enumerate(series.frames), key=lambda item: (item[1].path, item[1].index))
    for file, group in groupby(by_file, key=lambda item: item[1].path):
        members = list(group)
        with blaming(file):
            planes = decode(open_file(file, pixels=True), [frame.index for _, frame in members])
            for (slot, frame), stored in zip(members, planes, strict=True):
                plane = series.intensities.of(frame, stored)
                if voxels is None:
                    voxels = np.empty((len(series.frames), *plane.shape), series.header.dtype)
                if voxels.dtype == np.int16 and not -(2**15) <= plane.min() <= plane.max() < 2**15:
                    voxels = voxels.astype(np.int32)
                voxels[slot] = plane
    assert voxels is not None
    return Raster(series.slices.image_on_grid(voxels), series.header.grid)


@unvalidated()
def open_series(path: Path, files: Sequence[Path] = (), frames: Sequence[int] = ()) -> OpenedSeries:
    """Read and check the headers of the series at `path`, or only of these `files`, or these `frames` of a file."""
    found = _find_frames(files or (_candidates(path) if path.is_dir() else [path]), frames)
    stack = _without_localisers(found)
    _check_alike(stack)
    stack, slices = _stacked(stack)
    first, intensities = stack[0].content, Intensities(stack)
    notes = {
        "Series with a localiser or another stray picture, read without it": len(stack) < len(found),
        "Series with a tilted gantry, resampled onto a rectangular grid": slices.is_tilted,
        "Series with uneven gaps between their slices, resampled onto an even grid": slices.is_uneven,
        "PET series, read as SUV by body weight": intensities.units == "SUV",
    }
    header = Header(
        slices.grid,
        intensities.dtype,
        patient=str(first.get("PatientID") or "").strip() or None,
        frame=first.get("FrameOfReferenceUID"),
        series=first.get("SeriesInstanceUID"),
        slices=slices,
        modality=intensities.modality,
        units=intensities.units,
        notes=tuple(note for note, holds in notes.items() if holds),
    )
    return OpenedSeries(header, slices, stack, intensities)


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


def _find_frames(files: Sequence[Path], wanted: Sequence[int]) -> list[DicomFrame]:
    """The frames of the images among `files`. A copy of a file counts once."""
    found: dict[tuple[object, str], list[DicomFrame]] = {}
    for file in files:
        with blaming(file):
            content = open_file(file)
            if is_scan(content):
                frames = frames_of(file, content)
                identity = (content.get("SOPInstanceUID") or file, str(frames[0].position))
                found.setdefault(identity, [frames[index] for index in wanted] or frames)
    if not found:
        raise RampError("holds no DICOM image. Point `images` at a series' folder or at an image file.")
    return [frame for frames in found.values() for frame in frames]


def _without_localisers(frames: list[DicomFrame]) -> list[DicomFrame]:
    """Scanners add a picture that shows where the slices lie. It is labelled so, or only faces another way."""
    frames = [frame for frame in frames if "LOCALIZER" not in (frame.content.get("ImageType") or ())] or frames
    normals = np.array([np.zeros(3) if frame.position is None else normal_of(frame.steps) for frame in frames])
    is_slice = np.abs(normals @ np.median(normals, axis=0)) > _PARALLEL
    if np.count_nonzero(~is_slice) > min(3, len(frames) // 5):
        return frames
    return [frame for frame, keep in zip(frames, is_slice, strict=True) if keep]


def _check_alike(frames: list[DicomFrame]) -> None:
    contents = {frame.path: frame.content for frame in frames}.values()
    series = Counter(content.get("SeriesInstanceUID") for content in contents)
    if len(series) > 1:
        raise RampError(
            f"holds {len(series)} DICOM series (of {' and '.join(map(str, series.values()))} files), where one was "
            "expected. Choose one with `series`, or give each a folder of its own."
        )
    kinds = {(content.Rows, content.Columns, content.get("FrameOfReferenceUID")) for content in contents}
    if len(kinds) > 1 or not np.allclose([frame.steps for frame in frames], frames[0].steps, atol=1e-3):
        raise RampError("holds slices that differ in size, direction or frame of reference. Keep one stack of them.")
    if len(frames) > 1 and frames[0].content.get("SamplesPerPixel", 1) > 1:
        raise RampError("holds colour slices, as screenshots do. Export the original series.")
    if len(frames) > 1 and any(frame.position is None for frame in frames):
        raise RampError(f"holds {len(frames)} images with no place in space. Let the pattern match each file alone.")


def _stacked(frames: list[DicomFrame]) -> tuple[list[DicomFrame], Slices]:
    first = frames[0]
    origins = np.array([np.zeros(3) if frame.position is None else frame.position for frame in frames])
    order = np.argsort(origins @ normal_of(first.steps))
    frames = [frames[index] for index in order]
    plane, located = (first.content.Rows, first.content.Columns), first.position is not None
    slices = Slices(origins[order], first.steps, plane, located, _numbers(frames), first.measure("SliceThickness"))
    if len(frames) > 1:
        _check_whole(frames, slices)
    return frames, slices


def _numbers(frames: list[DicomFrame]) -> tuple[int, ...] | None:
    if len({frame.path for frame in frames}) == 1:
        return tuple(frame.index + 1 for frame in frames)
    numbers = [frame.content.get("InstanceNumber") for frame in frames]
    return None if any(number in (None, "") for number in numbers) else tuple(map(int, numbers))


def _check_whole(frames: list[DicomFrame], slices: Slices) -> None:
    """Uneven gaps are a scanner's choice only if no number is skipped, and no single gap stands out."""
    gaps = np.diff(slices.depths)
    if gaps.min() < 1e-3:
        raise RampError("is 4D: it holds several images at one position. Make them channels, or choose with `series`.")
    if not slices.is_uneven:
        return
    beside = np.maximum(np.r_[gaps[1:], 0], np.r_[0, gaps[:-1]])
    counting = np.diff(np.sort(slices.numbers or ()))
    if (gaps > _HOLE * beside).any():
        at = int((gaps / beside).argmax())
    elif slices.numbers is None or not counting.all():
        raise RampError(
            f"has gaps of {gaps.min():.4g} to {gaps.max():.4g} mm between its slices, and no InstanceNumbers to show "
            "that there are no missing slices. Export the whole series again."
        )
    elif counting.min() < counting.max():
        at = int(np.abs(np.diff(slices.numbers)).argmax())
    else:
        return
    raise RampError(
        f"has missing slices: {gaps[at]:.4g} mm lie between {frames[at].path.name} and {frames[at + 1].path.name}, "
        f"and {gaps.min():.4g} mm between others. Export the whole series again."
    )
