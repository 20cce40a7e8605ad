"""What the values in a mask or a label map mean."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.imaging.grid import Raster

Key = int | str
"""What a file calls an outline: a value, a colour such as '#ff0000', or a name."""

_NEAR_INTEGER = 0.05
_DARKEST_WHITE = 100
WHOLE_BORDER = 0.95
_LUMA = np.array([0.299, 0.587, 0.114])


def bounding_box(voxels: NDArray[Any]) -> tuple[slice, ...] | None:
    """The smallest box around all that is not 0."""
    slices = np.flatnonzero([plane.any() for plane in voxels])
    if not len(slices):
        return None
    shadow: Any = voxels[slices[0] : slices[-1] + 1].any(axis=0)
    used = (slices, np.flatnonzero(shadow.any(axis=1)), np.flatnonzero(shadow.any(axis=0)))
    return tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in used)


def without_nan(voxels: NDArray[Any], background: float | None = None) -> NDArray[Any]:
    """The voxels, or a copy in which the NaN outside the field of view are `background`, or the lowest value."""
    if voxels.dtype.kind != "f" or np.isfinite([voxels.min(), voxels.max()]).all():
        return voxels
    missing = np.isnan(voxels)
    enclosed = (ndimage.binary_fill_holes(~missing.squeeze()) & missing.squeeze()).any()
    if enclosed or missing.all() or np.isinf(voxels).any():
        raise RampError("holds NaN within its field of view, or infinite values. Replace them with the right ones.")
    return np.where(missing, np.nanmin(voxels) if background is None else background, voxels)


def border_share(voxels: NDArray[Any]) -> float:
    """How much of the edge of a picture is not 0."""
    return float(np.concatenate([voxels[0, 0], voxels[0, -1], voxels[0, :, 0], voxels[0, :, -1]]).astype(bool).mean())


def is_grey(raster: Raster) -> bool:
    colours = raster.voxels if raster.palette is None else raster.palette[np.unique(raster.voxels)][None, None]
    return colours.ndim == 3 or not np.ptp(colours[..., :3], axis=-1).any()


def binary_mask(raster: Raster) -> Raster:
    """The mask of one structure. A soft edge is cut at half its height; a label map is an error."""
    voxels = _brightness(raster)
    box = bounding_box(voxels)
    mask = np.zeros(voxels.shape, bool)
    if box is not None:
        mask[box] = _threshold(voxels[box], raster.lossy)
    return Raster(mask, raster.grid)


class LabelMap:
    """A file with a value or a colour per structure. `keys` are those that it holds, apart from the background."""

    def __init__(self, raster: Raster, mapped: Collection[Key]) -> None:
        self._grid = raster.grid
        voxels = _facing_up(raster) if raster.white == 1 else raster.voxels
        self._mapped = mapped
        self._by_colour = any(isinstance(key, str) and key.startswith("#") for key in mapped)
        if raster.palette is not None and (self._by_colour or _greys_are_values(raster, mapped)):
            voxels = raster.palette[voxels]
        palette = raster.palette if voxels.ndim == 3 else None
        if voxels.ndim == 4:
            voxels = _visible(voxels)
            self._by_colour |= bool(np.ptp(voxels, axis=-1).any())
            voxels = voxels.astype(np.int32) @ [1 << 16, 1 << 8, 1] if self._by_colour else voxels[..., 0]
        elif self._by_colour:
            voxels = voxels.astype(np.int32) * 0x010101
        if set(mapped) == {255} and raster.grid.is_2d and _is_soft_mask(voxels, raster.lossy):
            voxels = (voxels > 127) * 255
        elif raster.lossy:
            raise RampError("is a JPEG, which blurs a label map's values. Export it as PNG.")
        self._voxels = _whole_numbers(voxels)
        self._values = {self._key(value): value for value in _distinct(self._voxels).tolist()}
        self.keys = [key for key, value in self._values.items() if value or key in mapped]
        colours = [] if palette is None else [(f"#{bytes(palette[i, :3]).hex()}", i) for i in self._values.values()]
        self.indices = dict(colours) if len(dict(colours)) == len(colours) else {}
        """Where a palette file is read by index, and its colours tell the indices apart: the index of each."""

    def draw(self, keys: Collection[Key]) -> Raster:
        mask = np.zeros(self._voxels.shape, bool)
        for key in self._values.keys() & keys:
            for marked, plane in zip(mask, self._voxels, strict=True):
                marked |= plane == self._values[key]
        return Raster(mask, self._grid)

    def _key(self, value: int) -> Key:
        if not self._by_colour:
            return value
        grey = value & 0xFF
        return grey if value == grey * 0x010101 and grey in self._mapped else f"#{value:06x}"


def _distinct(voxels: NDArray[Any]) -> NDArray[Any]:
    # Only where a value changes can a new one start, and in a mask that is rare.
    rows = (plane.ravel() for plane in voxels)
    return np.unique(np.concatenate([np.unique(np.append(row[1:][row[1:] != row[:-1]], row[0])) for row in rows]))


def _visible(colours: NDArray[Any]) -> NDArray[Any]:
    """Red, green and blue, black where they are transparent."""
    return colours[..., :3] * (colours[..., 3:] > 0) if colours.shape[-1] == 4 else colours


def _on_white(colours: NDArray[Any]) -> bool:
    """Whether this is a drawing in colour on a white ground, as QuPath exports one. There is no black in it."""
    white, spread = np.iinfo(colours.dtype).max, np.ptp(colours, axis=-1)
    shows_white = (colours.min(axis=-1) > 0.97 * white).any()
    return bool(shows_white and spread.max() > white / 4 and colours.max(axis=-1).min() > white / 8)


def _facing_up(raster: Raster) -> NDArray[Any]:
    """In a TIFF whose 0 is white, some programs mean the stored values and others the displayed ones."""
    share = border_share(raster.voxels)
    if raster.white is None or share <= 0.5:
        return raster.voxels
    if share <= WHOLE_BORDER:
        raise RampError(
            "displays 0 as white, and its border does not tell which side is the structure. Save it as PNG."
        )
    return raster.white - raster.voxels


def _brightness(raster: Raster) -> NDArray[Any]:
    voxels = _facing_up(raster) if raster.white else raster.voxels
    if raster.palette is not None:
        shown = raster.palette[voxels]
        if (shown == shown[0, 0, 0]).all() and np.ptp(voxels):
            return voxels
        # An empty tile shows only the ground, and its palette still tells that this is what white is.
        if not voxels.any() and _on_white(raster.palette[:2, :3]) and shown[0, 0, 0, :3].min() > 247:
            return voxels
        voxels = shown
    if voxels.ndim == 3:
        return without_nan(voxels, 0)
    if voxels.shape[-1] == 4 and not voxels[..., 3].any() and not np.ptp(voxels, axis=(0, 1, 2)).any():
        return voxels[..., 3]
    if voxels.shape[-1] == 4 and np.ptp(voxels[..., 3]):
        alpha = voxels[..., 3] / voxels[..., 3].max()
        # A drawing on a transparent layer is a mask whatever its colour, black included.
        brightness = alpha * (voxels[..., :3] @ _LUMA if _visible(voxels).any() else 1)
    elif voxels.dtype.kind == "u" and _on_white(voxels[..., :3]):
        brightness = (voxels.max() - voxels[..., :3]) @ _LUMA
    elif np.ptp(voxels[..., :3], axis=-1).any():
        brightness = voxels[..., :3] @ _LUMA
    else:
        return voxels[..., 0]
    return np.rint(brightness * (255 / brightness.max())).astype(np.uint8)


def _threshold(voxels: NDArray[Any], lossy: bool) -> NDArray[np.bool_]:
    lowest, highest = float(voxels.min()), float(voxels.max())
    if voxels.dtype.kind == "f" and lowest > -0.5 and highest < 1.5:
        return voxels > 0.5
    if lossy and highest > _DARKEST_WHITE:
        return voxels > highest / 2
    values = _distinct(np.rint(voxels) if voxels.dtype.kind == "f" else voxels)
    values = values[values != 0]
    if lowest > -0.5 and (len(values) == 1 or (highest >= _DARKEST_WHITE and _has_soft_edge(voxels, values))):
        return voxels > highest / 2
    raise RampError(
        f"holds the values {some_of(f'{value:g}' for value in values)}, where a mask of one structure was expected. "
        "If it is a label map, name it under `labels`, with a `map`."
    )


def _has_soft_edge(voxels: NDArray[Any], values: NDArray[Any]) -> bool:
    """Whether the lesser values are only an edge: they form no area of their own, nor lie apart from the mask."""
    highest = float(values.max())
    lesser = (voxels > 0) & (voxels < 0.98 * highest)
    size = (3 if len(voxels) > 1 else 1, 3, 3)
    flat = ndimage.minimum_filter(voxels, size, mode="constant") == ndimage.maximum_filter(voxels, size)
    if (flat & lesser).sum() > 0.05 * lesser.sum():
        return False
    pieces, count = ndimage.label(voxels > 0, np.ones((3, 3, 3)))
    peaks = ndimage.maximum(voxels, pieces, np.arange(1, count + 1))
    stray = np.isin(pieces, np.flatnonzero(np.asarray(peaks) <= highest / 2) + 1) & (voxels > 0.1 * highest)
    return bool(stray.sum() <= 0.05 * lesser.sum())


def _is_soft_mask(voxels: NDArray[Any], lossy: bool) -> bool:
    values = _distinct(voxels)
    return values.max() == 255 and (lossy or (len(values) > 3 and _has_soft_edge(voxels, values)))


def _greys_are_values(raster: Raster, mapped: Collection[Key]) -> bool:
    """Saving a grey label map as GIF renumbers the indices, differently in each file, and keeps the greys."""
    assert raster.palette is not None
    indices = _distinct(raster.voxels)
    colours = _visible(raster.palette[indices])
    greys = set(colours[:, 0].tolist())
    if np.ptp(colours, axis=1).any() or len(greys) < len(indices):
        return False
    return max(greys) < 32 or bool((greys - {0}) & set(mapped))


def _whole_numbers(voxels: NDArray[Any]) -> NDArray[Any]:
    if voxels.dtype.kind != "f":
        return voxels
    voxels = without_nan(voxels, 0)
    rounded = np.empty(voxels.shape, np.int16 if max(voxels.max(), -voxels.min()) < 32767 else np.int64)
    for whole, plane in zip(rounded, voxels, strict=True):
        whole[...] = np.rint(plane)
        if (off := np.abs(plane - whole) > _NEAR_INTEGER).any():
            raise RampError(
                f"holds values such as {plane[off][0]:.3g}, where a label map has whole numbers. "
                "If it was resampled, do that again with nearest-neighbour interpolation."
            )
    return rounded
