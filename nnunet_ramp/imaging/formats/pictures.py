"""PNG, GIF, BMP and JPEG."""

from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import MAX_PIXELS, Grid, Header, Raster
from nnunet_ramp.imaging.orientation import EXIF_TURNS

ORIENTATION_TAG = 274


def read_header(path: Path) -> Header:
    with _open(path) as picture:
        # A PNG's own getexif decodes all pixels, to find a tag behind them that viewers do not look for.
        grid = upright((1, *picture.size[::-1]), Image.Image.getexif(picture).get(ORIENTATION_TAG, 1))
        return Header(grid, np.dtype(np.uint16 if _is_deep(picture) else np.uint8))


def read(path: Path) -> Raster:
    grid = read_header(path).grid
    with _open(path) as picture:
        palette = None
        if _is_deep(picture):
            # Pillow would cut 16-bit colour down to 8 bits.
            pixels = imagecodecs.png_decode(path.read_bytes())
        elif picture.mode == "P":
            pixels = np.asarray(picture)
            picture.apply_transparency()
            palette = np.zeros((256, 4), np.uint8)
            colours = np.reshape(picture.getpalette("RGBA") or [], (-1, 4))
            palette[: len(colours)] = colours
            palette = palette if picture.has_transparency_data else palette[:, :3]
        else:
            pixels = np.asarray(picture if picture.mode in ("1", "L", "LA", "RGBA") else picture.convert("RGB"))
        voxels = EXIF_TURNS[grid.exif_orientation].of_array(as_slices(pixels[None]))
        return Raster(voxels, grid, palette, lossy=picture.format in ("JPEG", "MPO"))


def upright(stored_shape: tuple[int, ...], tag: int) -> Grid:
    """The grid of a picture as it is displayed."""
    tag = int(tag) if tag in EXIF_TURNS else 1
    return Grid(tuple(stored_shape[axis] for axis in EXIF_TURNS[tag].order), exif_orientation=tag)


def as_slices(pixels: Any) -> Any:
    """Numbers for bits, and four colours for grey with alpha."""
    if pixels.dtype == bool:
        pixels = pixels.astype(np.uint8)
    if pixels.ndim == 4 and pixels.shape[-1] == 2:
        pixels = pixels[..., [0, 0, 0, 1]]
    if pixels.ndim == 4 and pixels.shape[-1] > 4:
        raise RampError(f"holds {pixels.shape[-1]} colours per pixel. Save each channel as a file of its own.")
    return pixels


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
