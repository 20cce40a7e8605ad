"""A case's image: its channels on one grid, read alike for training and for prediction."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.errors import RampError, blaming
from nnunet_ramp.imaging.formats.readers import read_header, read_raster
from nnunet_ramp.imaging.grid import Grid, Header, Raster
from nnunet_ramp.imaging.names import plain
from nnunet_ramp.imaging.orientation import Axes, matching_axes, squared

BYTES_PER_VOXEL = 12

_COLOURS = frozenset({"r", "g", "b", "red", "green", "blue", "rgbto01"})


def scan_header(paths: Sequence[Path]) -> Header:
    """The first channel's header, with a data type that holds all channels."""
    headers = []
    for path in paths:
        with blaming(path):
            headers.append(read_header(path))
            squared(headers[-1].grid)
            _channel_axes(headers[-1].grid, headers[0].grid, paths[0])
    return replace(headers[0], dtype=np.result_type(*(header.dtype for header in headers)))


def read_channels(paths: Sequence[Path], names: Sequence[str], grid: Grid) -> list[NDArray[Any]]:
    """An array on `grid` for each name: one per file, or the red, green and blue of a single picture."""
    channels = []
    for path in paths:
        with blaming(path):
            raster = read_raster(path)
            axes = _channel_axes(raster.grid, grid, paths[0])
            channels += [
                axes.of_array(own) for own in _split(_as_displayed(raster), names if len(paths) == 1 else names[:1])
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


def _channel_axes(grid: Grid, first: Grid, first_path: Path) -> Axes:
    if grid.shape == first.shape and not (grid.located and first.located):
        return Axes()
    if (axes := matching_axes(grid, first)) is None:
        raise RampError(
            f"({grid.size}) is not on the grid of the first channel, {first_path.name} ({first.size}). "
            "Register and resample the channels onto one grid."
        )
    return axes


def _as_displayed(raster: Raster) -> NDArray[Any]:
    voxels = raster.voxels if raster.palette is None else raster.palette[raster.voxels]
    if voxels.dtype.kind == "f" and not np.isfinite([voxels.min(), voxels.max()]).all():
        raise RampError("holds NaN or infinite voxels. Replace them with the background's intensity.")
    if raster.white is not None:
        voxels = raster.white - voxels
    if voxels.dtype == np.float16:
        return voxels.astype(np.float32)
    return voxels


def _split(voxels: NDArray[Any], names: Sequence[str]) -> list[NDArray[Any]]:
    count = len(names)
    if voxels.ndim == 3:
        if count > 1 and (len(voxels) > 1 or not _COLOURS.issuperset(map(plain, names))):
            raise RampError(f"holds one channel, and the dataset has {count}. Give one pattern per channel.")
        return [voxels] * count
    if count == 1:
        colours = voxels[..., :3]
        # Compression and burnt-in markers colour a few pixels of a grey image.
        if (np.ptp(colours, axis=-1) > 0.03 * float(colours.max())).mean() > 0.01:
            raise RampError(
                'is in colour, where one channel was expected. Set channels = ["R", "G", "B"], or save it in grey.'
            )
        return [np.median(colours, axis=-1).astype(voxels.dtype)]
    if not 3 <= count <= voxels.shape[-1]:
        raise RampError(f"holds {voxels.shape[-1]} colour channels, and the dataset has {count}. Mend `channels`.")
    return [voxels[..., index] for index in range(count)]
