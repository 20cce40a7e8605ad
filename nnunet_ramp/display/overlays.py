"""Slices with outlines, as PNG. Names stay out of the pictures: the page sets them, in any script."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from contourpy import contour_generator
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray

from nnunet_ramp.annotation.colours import structure_colours
from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.display.planes import Plane

_SIDE_INCHES, _DPI = 3.6, 100


@dataclass(frozen=True)
class Picture:
    png: bytes = field(repr=False)
    caption: str


def outlines(
    scheme: LabelScheme, label_slice: NDArray[Any], structures: Iterable[str] | None = None
) -> list[tuple[str, NDArray[np.bool_]]]:
    """Colour and mask of each structure in a slice. A region includes those inside it, and is drawn before them."""
    colour = structure_colours(scheme.structures, scheme.unions)
    names = sorted(
        scheme.structures if structures is None else structures, key=lambda name: -len(scheme.outlines[name])
    )
    return [(colour[name], np.isin(label_slice, scheme.outlines[name])) for name in names]


def draw_slice(
    axes: Axes,
    image: NDArray[Any],
    masks: Iterable[tuple[str, NDArray[Any]]] = (),
    *,
    aspect: float = 1,
    dashed: NDArray[np.bool_] | None = None,
    ignored: NDArray[np.bool_] | None = None,
    heat: NDArray[Any] | None = None,
    window: tuple[float, float] | None = None,
    focus: NDArray[np.bool_] | None = None,
) -> None:
    """Masks may hold probabilities: the tint follows them, and the outline lies at one half."""
    low, high = window or np.percentile(image, (0.5, 99.5))
    shown = colormaps["gray"](colors.Normalize(low, high)(image))[..., :3]
    for colour, mask in masks:
        if mask.any():
            _tint(shown, colors.to_rgb(colour), 0.22 * mask)
            _outline(axes, mask, colors=colour, linewidths=1.6)
    if ignored is not None:
        _tint(shown, (0.45, 0.3, 0.75), 0.45 * ignored)
    if dashed is not None:
        _outline(axes, dashed, colors="black", linewidths=1.3)
        _outline(axes, dashed, colors="white", linewidths=1.3, linestyles="dashed")
    if heat is not None:
        _tint(shown, colormaps["autumn"](heat)[..., :3], 0.9 * heat.clip(0, 1))
    axes.imshow((255 * shown).round().astype(np.uint8), aspect=aspect)
    (top, bottom), (left, right) = view_around(np.ones(image.shape, bool) if focus is None else focus)
    axes.set(xlim=(left - 0.5, right - 0.5), ylim=(bottom - 0.5, top - 0.5))
    axes.set_axis_off()


def view_around(focus: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Start and stop of the rows and of the columns to show: all of `focus`, and enough around it to find one's way."""
    shape = np.array(focus.shape, float)
    places = np.argwhere(focus if focus.any() else ~focus)
    first, last = places.min(axis=0), places.max(axis=0) + 1
    size = shape * np.clip(1.5 * ((last - first) / shape).max(), 0.4, 1)
    start = np.clip((first + last - size) / 2, 0, shape - size)
    return np.column_stack([start, start + size])


def _tint(shown: NDArray[np.float64], rgb: Any, opacity: NDArray[Any]) -> None:
    """In place: as a layer of its own, each tint would be resampled to the picture's size."""
    where = opacity > 0
    shown[where] += opacity[where, None] * (np.broadcast_to(rgb, shown.shape)[where] - shown[where])


def _outline(axes: Axes, mask: NDArray[Any], **style: Any) -> None:
    # The margin closes an outline that touches the edge.
    lines: Any = contour_generator(z=np.pad(mask.astype(float), 1), line_type="Separate").lines(0.5)
    axes.add_collection(LineCollection([line - 1 for line in lines], **style), autolim=False)


def slice_picture(
    caption: str,
    plane: Plane,
    image: NDArray[Any],
    masks: Iterable[tuple[str, NDArray[Any]]] = (),
    **layers: Any,
) -> Picture:
    """`image`, `masks` and the `layers` of `draw_slice` are already cut by `plane`."""
    figure = Figure(figsize=(_SIDE_INCHES, _SIDE_INCHES), facecolor="black")
    axes = figure.add_axes((0, 0, 1, 1))
    draw_slice(axes, image, masks, aspect=plane.aspect, **layers)
    style: Mapping[str, Any] = {"color": "white", "fontsize": 11, "bbox": {"color": "black", "alpha": 0.6, "pad": 2}}
    for letter, place in zip(plane.letters, ((0.485, 0.95), (0.015, 0.485)), strict=True):
        if letter:
            figure.text(*place, letter, **style)
    return Picture(png_of(figure), caption)


def png_of(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI)
    return buffer.getvalue()
