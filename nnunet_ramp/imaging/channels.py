"""A case's image: its channels on one grid, read alike for training and for prediction."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.errors import Faults, RampError, blaming
from nnunet_ramp.imaging.dicom.index import index_folder
from nnunet_ramp.imaging.dicom.series_choice import SeriesFilter, choose_scans, describe
from nnunet_ramp.imaging.formats.displayed import as_displayed, split_colours
from nnunet_ramp.imaging.formats.readers import check_single, is_dicom_image, read_header, read_raster
from nnunet_ramp.imaging.grid import Grid, Header
from nnunet_ramp.imaging.image_files import Image, ImageFiles
from nnunet_ramp.imaging.orientation import Axes, is_sheared, matching_axes
from nnunet_ramp.imaging.resampling import rectangular, resample, share_covered

BYTES_PER_VOXEL = 12

_SHARED = 0.5


def scans_in(
    images: Sequence[Image], names: Sequence[str], filters: Sequence[SeriesFilter] = ()
) -> dict[str, tuple[Image, ...]]:
    """The scans that these files hold, each with an image per channel, by what is added to the case's name.

    One TIFF, 4D file or DICOM folder may hold all the channels `names`, and `filters` choose among a folder's series.
    A time series gives the scans '_t0', '_t1' and so on. Anything else is one scan, under the empty name.
    """
    first = ImageFiles.of(images[0])
    if first.members or first.part:
        return {"": tuple(images)}
    all_in_one = len(images) == 1 and len(names) > 1
    headers = []
    for image in images:
        with blaming(image):
            if is_dicom_image(image):
                return {"": _series_in(images, names, filters) if filters or all_in_one else tuple(images)}
            headers.append(read_header(image))
    time_points, channels = headers[0].time_points, headers[0].channels
    if all_in_one and (time_points, channels) == (len(names), 1):
        # NIfTI calls its fourth axis time, and the Decathlon and others keep channels there.
        return {"": tuple(first.at(index) for index in range(time_points))}
    for image, header in zip(images, headers, strict=True):
        if header.channels not in (1, given := len(names) if all_in_one else 1):
            raise RampError(f"{image} holds {header.channels} channels, and is given for {given}. Mend `channels`.")
        if header.time_points != time_points:
            raise RampError(
                f"{image} has {header.time_points} time points, and {first} {time_points}. Check the pairing."
            )
    if time_points * channels == 1:
        return {"": tuple(images)}
    return {
        f"_t{time}" * (time_points > 1): tuple(
            ImageFiles.of(image).at(time, channel) for image in images for channel in range(channels)
        )
        for time in range(time_points)
    }


def scan_header(images: Sequence[Image]) -> Header:
    """The first channel's header, on a grid that is not sheared, with a data type that holds all channels."""
    headers: list[Header] = []
    notes: list[str] = []
    for image in images:
        with blaming(image):
            headers.append(header := read_header(image))
            check_single(header)
            first = headers[0]
            notes += header.notes
            if _channel_axes(header.grid, first.grid) is None:
                _check_one_space(header, first, images[0])
                notes.append("Channels on a grid of their own, resampled onto the first")
    grid = first.grid
    if is_sheared(grid):
        grid = rectangular(grid)
        notes.append("Volumes with sheared axes, as from a tilted gantry, resampled with their outlines")
    if grid.spacing_only and not grid.is_2d:
        notes.append("Volumes whose files give no orientation, taken as they are stored (LPS)")
    dtype = np.result_type(*(header.dtype for header in headers))
    return replace(first, grid=grid, dtype=dtype, notes=tuple(dict.fromkeys(notes)), of_channels=tuple(headers))


def read_channels(
    images: Sequence[Image], names: Sequence[str], grid: Grid, notes: set[str] | None = None
) -> list[NDArray[Any]]:
    """An array on `grid` for each name: one per image, or the red, green and blue of a single picture.

    What only the voxels show to be needed is added to `notes`.
    """
    channels = []
    for image in images:
        with blaming(image):
            raster = read_raster(image)
            voxels = as_displayed(raster, set() if notes is None else notes)
            axes = _channel_axes(raster.grid, grid)
            channels += [
                resample(own, raster.grid, grid) if axes is None else axes.of_array(own)
                for own in split_colours(voxels, names if len(images) == 1 else names[:1])
            ]
    return channels


def scan_signature(voxels: NDArray[Any]) -> str:
    """Equal for copies of a scan, whatever their format, data type and orientation."""
    sums = [(plane.sum(dtype=float), plane.sum(0, dtype=float), plane.sum(1, dtype=float)) for plane in voxels]
    slices, columns, rows = zip(*sums, strict=True)
    # Single precision hides the order in which floating-point values were added.
    profiles = [np.array(own, np.float32) for own in (slices, sum(columns), sum(rows))]
    return hashlib.sha256(b"|".join(sorted(min(own.tobytes(), own[::-1].tobytes()) for own in profiles))).hexdigest()


def pixel_spacing(grid: Grid) -> tuple[float, float] | None:
    """Millimetres per row and column of a 2D image. A header's 1 x 1 is a default, not a measurement."""
    _, rows, columns = grid.spacing.tolist()
    return None if np.allclose([rows, columns], 1) else (rows, columns)


def _series_in(images: Sequence[Image], names: Sequence[str], filters: Sequence[SeriesFilter]) -> tuple[Image, ...]:
    """The series for each channel, out of one folder or of a folder per channel."""
    if len(images) > 1:
        return tuple(
            _series_in([image], [name], [wanted])[0] for image, name, wanted in zip(images, names, filters, strict=True)
        )
    faults = Faults()
    index = index_folder(ImageFiles.of(images[0]).path, workers=1)
    scans = choose_scans(replace(index, outline_sets=[]), names, filters, faults=faults, notes=[])
    if len(scans) == 1 and not faults:
        return scans[0].images
    if len(index.series) < 2 and not filters:
        return tuple(images)
    listing = "".join(f"\n  {describe(own)}" for own in index.series)
    raise RampError(
        f"{images[0]} has not exactly one series for each of {', '.join(names)}. Choose with `series`:{listing}"
    )


def _channel_axes(grid: Grid, first: Grid) -> Axes | None:
    """What lays a channel on the first one voxel for voxel, if anything does."""
    if grid.shape == first.shape and not (grid.has_a_place and first.has_a_place):
        return Axes()
    return matching_axes(grid, first)


def _check_one_space(header: Header, first: Header, first_image: Image) -> None:
    """A channel on another grid is resampled only where both headers can be believed."""
    grids = (header.grid, first.grid)
    if header.frame and first.frame and header.frame != first.frame:
        why = "lies in another frame of reference"
    elif any(not grid.has_a_place or grid.has_blank_header or grid.in_doubt for grid in grids):
        why = "one of the two headers gives no certain place in space"
    elif header.grid.is_2d != first.grid.is_2d or max(share_covered(*grids), share_covered(*grids[::-1])) < _SHARED:
        why = "shows mostly another place"
    else:
        return
    raise RampError(
        f"({header.grid.size}) is not on the grid of the first channel, {first_image} ({first.grid.size}), and {why}. "
        "Register the channels to each other."
    )
