"""PNG, TIFF, GIF, BMP and JPEG."""

from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import MAX_PIXELS, Grid, Header, Raster

_ORIENTATION_TAG = 274


def read_header(path: Path) -> Header:
    if _is_tiff(path):
        with tifffile.TiffFile(path) as file:
            page = _only_page(file)
            shown = np.uint8 if page.photometric == tifffile.PHOTOMETRIC.PALETTE else page.dtype
            return Header(Grid((1, page.imagelength, page.imagewidth)), np.dtype(shown))
    with _open(path) as picture:
        return Header(Grid((1, *picture.size[::-1])), np.dtype(np.uint16 if _is_deep(picture) else np.uint8))


def read(path: Path) -> Raster:
    grid = read_header(path).grid
    if _is_tiff(path):
        return _read_tiff(path, grid)
    with _open(path) as picture:
        palette = None
        if _is_deep(picture):
            # Pillow would cut 16-bit colour down to 8 bits.
            pixels = imagecodecs.png_decode(path.read_bytes())
        elif picture.mode == "P":
            pixels = np.asarray(picture)
            palette = np.zeros((256, 3), np.uint8)
            colours = np.reshape(picture.getpalette() or [], (-1, 3))
            palette[: len(colours)] = colours
        else:
            pixels = np.asarray(picture if picture.mode in ("1", "L", "LA", "RGBA") else picture.convert("RGB"))
        _check_upright(picture.getexif().get(_ORIENTATION_TAG, 1))
        return Raster(_as_slice(pixels), grid, palette, lossy=picture.format in ("JPEG", "MPO"))


def _is_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


def _is_deep(picture: Any) -> bool:
    return picture.format == "PNG" and ";16" in str(picture.tile[0][3])


def _open(path: Path) -> Image.Image:
    try:
        picture = Image.open(path, formats=["PNG", "GIF", "BMP", "JPEG"])
    except Image.DecompressionBombError:
        raise RampError(f"claims more than the limit of {MAX_PIXELS:,} pixels. Crop or re-export it.") from None
    if picture.format != "MPO" and getattr(picture, "is_animated", False):
        picture.close()
        raise RampError("holds several frames, where one image was expected. Save each as a file of its own.")
    return picture


def _only_page(file: Any) -> Any:
    page = file.pages.first
    if len(file.series[0].shape) > len(page.shape) or sum(not other.keyframe.is_reduced for other in file.pages) > 1:
        raise RampError("holds several pages, and TIFF gives a volume no place in space. Save it as NIfTI or NRRD.")
    return page


def _read_tiff(path: Path, grid: Grid) -> Raster:
    with tifffile.TiffFile(path) as file:
        page = _only_page(file)
        _check_upright(page.tags.valueof(_ORIENTATION_TAG, 1))
        if page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
            raise RampError("is in CMYK. Save it as RGB or grey.")
        pixels = page.asarray()
        if page.axes.startswith("S"):
            pixels = np.moveaxis(pixels, 0, -1)
        palette = white = None
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            palette = (page.colormap.T >> 8 * (page.colormap.max() > 255)).astype(np.uint8)
        elif page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            white = 2**page.bitspersample - 1 if pixels.dtype.kind in "ub" else 0
        return Raster(_as_slice(pixels), grid, palette, white)


def _check_upright(orientation: int) -> None:
    if orientation not in (0, 1):
        raise RampError(
            "carries a tag that some programs turn it by and others ignore, so image and mask may not agree. "
            "Save it again upright, without the orientation tag."
        )


def _as_slice(pixels: Any) -> Any:
    if pixels.dtype == bool:
        pixels = pixels.astype(np.uint8)
    if pixels.ndim == 3 and pixels.shape[-1] == 2:
        pixels = pixels[..., [0, 0, 0, 1]]
    if pixels.ndim == 3 and pixels.shape[-1] > 4:
        raise RampError(f"holds {pixels.shape[-1]} values per pixel. Save each channel as a file of its own.")
    return pixels[None]
