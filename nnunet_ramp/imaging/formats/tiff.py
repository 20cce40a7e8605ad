"""TIFF: one picture, or a stack with channels and time points as ImageJ, OME and nnU-Net write them."""

import json
import re
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.formats.pictures import ORIENTATION_TAG, as_slices, upright
from nnunet_ramp.imaging.grid import UPRIGHT, Grid, Header, Raster
from nnunet_ramp.imaging.orientation import EXIF_TURNS

ENDINGS = (".tif", ".tiff")
_MILLIMETRES = {"nm": 1e-6, "mm": 1.0, "cm": 10.0, "m": 1e3, "inch": 25.4} | dict.fromkeys(
    ["um", "micron", "microns", "\u00b5m", "\u03bcm", "\\u00B5m"], 1e-3
)


def read_header(path: Path) -> Header:
    with tifffile.TiffFile(path) as file:
        return _Stack(path, file).header


def read(path: Path, time: int = 0, channel: int = 0) -> Raster:
    with tifffile.TiffFile(path) as file:
        stack, page = _Stack(path, file), file.pages.first
        if page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
            raise RampError("is in CMYK. Save it as RGB or grey.")
        pixels, grid = stack.pixels(time, channel), stack.header.grid
        palette = white = None
        if stack.has_palette and page.colormap is not None:
            palette = (page.colormap.T >> 8 * (page.colormap.max() > 255)).astype(np.uint8)
        elif page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            white = 2**page.bitspersample - 1 if pixels.dtype.kind in "ub" else 0
        return Raster(EXIF_TURNS[grid.exif_orientation].of_array(as_slices(pixels)), grid, palette, white)


class _Stack:
    """The file's array, with its axes named T for time, C for channels, Z, Y, X, and S for colours."""

    def __init__(self, path: Path, file: Any) -> None:
        self._file, page = file, file.pages.first
        # A stack that was written page by page is a series per page.
        self._series = [own for own in file.series if own is file.series[0] or not own.keyframe.is_reduced]
        first = self._series[0]
        if len(self._series) > 1 and any(own.shape != page.shape for own in self._series):
            raise RampError("holds several pictures or stacks. Save each as a file of its own.")
        self._shape = (len(self._series), *first.shape)
        spacing = _spacing_beside(path)
        axes = re.sub("[QI]", "Z", f"Z{first.axes}")
        if spacing is not None and len(first.shape) == 3:
            # nnU-Net takes any three axes for a volume, and tifffile writes three or four slices as colours.
            axes = "ZZYX"
        elif page.photometric < tifffile.PHOTOMETRIC.RGB and not (page.samplesperpixel == 2 and any(page.extrasamples)):
            axes = axes.replace("S", "C")
        self._axes = "".join(axis for axis, length in zip(axes, self._shape, strict=True) if length > 1 or axis in "YX")
        sizes = {axis: length for axis, length in zip(axes, self._shape, strict=True) if length > 1 or axis in "YX"}
        if len(sizes) < len(self._axes) or not set(sizes) <= set("TCZYXS"):
            raise RampError(f"does not say what its axes of {first.shape} are. Save it from ImageJ or as OME-TIFF.")
        self._shape = tuple(sizes.values())
        # ImageJ keeps the colours in which it shows an image as a palette, and the values are the measurement.
        self.has_palette = page.photometric == tifffile.PHOTOMETRIC.PALETTE and not (file.is_imagej and len(sizes) > 2)
        shape = (sizes.get("Z", 1), sizes["Y"], sizes["X"])
        if shape[0] == 1:
            grid = upright(shape, page.tags.valueof(ORIENTATION_TAG, 1))
        else:
            steps = spacing or _stated_spacing(file) or (1, 1, 1)
            grid = Grid(shape, UPRIGHT * [*steps, 1], located=True, spacing_only=True)
        dtype = np.dtype(np.uint8 if self.has_palette else page.dtype)
        self.header = Header(grid, dtype, time_points=sizes.get("T", 1), channels=sizes.get("C", 1))

    def pixels(self, time: int, channel: int) -> Any:
        """Slices, rows, columns, and colours if there are any."""
        wanted = tuple({"T": time, "C": channel}.get(axis, slice(None)) for axis in self._axes)
        first, page = self._series[0], self._file.pages.first
        leading = self._shape[: len(self._shape) - len(page.shape)]
        if len(self._series) > 1:
            pixels = np.stack([own.asarray() for own in self._series])[wanted]
        elif leading and len(first.pages) == prod(leading):
            pages = np.arange(prod(leading)).reshape(leading)[wanted[: len(leading)]]
            pixels = self._file.asarray(key=pages.ravel().tolist(), series=first).reshape(*pages.shape, *page.shape)
            pixels = pixels[(..., *wanted[len(leading) :])]
        else:
            pixels = first.asarray().reshape(self._shape)[wanted]
        axes = re.sub("[TC]", "", self._axes)
        pixels = pixels.transpose([axes.index(axis) for axis in "ZYXS" if axis in axes])
        return pixels if "Z" in axes else pixels[None]


def spacing_files(path: Path) -> list[Path]:
    """nnU-Net keeps the spacing of NAME_0000.tif and of NAME.tif in NAME.json."""
    stems = path.stem, re.sub(r"_\d{4}$", "", path.stem)
    return [beside for stem in stems if (beside := path.with_name(f"{stem}.json")).is_file()]


def _spacing_beside(path: Path) -> tuple[float, ...] | None:
    for beside in spacing_files(path):
        try:
            return tuple(np.reshape(json.loads(beside.read_bytes())["spacing"], 3).astype(float).tolist())
        except (KeyError, TypeError, ValueError):
            # Other programs keep other things in such a file.
            continue
    return None


def _stated_spacing(file: Any) -> tuple[float, ...] | None:
    if file.is_ome:
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (image[0] if isinstance(image, list) else image)["Pixels"]
        if all(f"PhysicalSize{axis}" in pixels for axis in "ZYX"):
            units = [_MILLIMETRES.get(pixels.get(f"PhysicalSize{axis}Unit", "um"), 1) for axis in "ZYX"]
            return tuple(pixels[f"PhysicalSize{axis}"] * unit for axis, unit in zip("ZYX", units, strict=True))
    elif file.is_imagej:
        stated = file.imagej_metadata
        columns, rows = (1 / (per_unit or 1) for per_unit in file.pages.first.resolution)
        units = [_MILLIMETRES.get(stated.get(key, stated.get("unit")), 1) for key in ("zunit", "yunit", "unit")]
        return tuple(np.multiply([abs(stated.get("spacing", 1)), rows, columns], units).tolist())
    return None
