"""Between the contours on one slice and its mask. A point is a row and a column; pixel centres are whole numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import contourpy
import numpy as np
from numpy.typing import NDArray
from skimage.draw import line
from skimage.measure import points_in_poly

Points = NDArray[np.float64]

_ON_CENTRE = 0.12
"""Pixels by which a traced point may miss a centre. That allows for millimetres rounded to one decimal."""


@dataclass(frozen=True, eq=False)
class _Area:
    """The pixels of one contour, within its bounding box."""

    points: Points
    box: tuple[slice, ...]
    pixels: NDArray[np.bool_]
    signed_area: float

    def within(self, outer: "_Area") -> tuple[slice, ...] | None:
        """This box as part of the other, if it is one."""
        sides = list(zip(self.box, outer.box, strict=True))
        if any(side.start < around.start or side.stop > around.stop for side, around in sides):
            return None
        return tuple(slice(side.start - around.start, side.stop - around.start) for side, around in sides)


def lies_on_centres(points: Points, tolerance: float = _ON_CENTRE) -> bool:
    return bool(np.abs(points - np.rint(points)).max() < tolerance)


def fill(contours: Sequence[Points], shape: Sequence[int], exclusive: bool = False) -> NDArray[np.bool_]:
    """The pixels whose centres the contours enclose.

    Contours add up, and one that lies inside another is a hole; `exclusive` ones cancel wherever two overlap.
    If all points are pixel centres, the contours were traced over a mask's border pixels, which then belong to it.
    A contour of one or two points encloses nothing, and marks the pixels under it.
    """
    traced = all(map(lies_on_centres, contours))
    contours = [np.rint(points) for points in contours] if traced else contours
    areas = [_area(points, shape, traced) for points in contours if len(points) > 2]
    mask = np.zeros(shape, bool)
    if exclusive:
        for area in areas:
            mask[area.box] ^= area.pixels
    else:
        for area, pixels in _solids(areas, traced):
            mask[area.box] |= pixels
    for points in contours:
        if traced:
            _mark(mask, _centres_along(points))
        elif len(points) <= 2:
            _mark(mask, np.transpose(line(*np.rint(points[[0, -1]]).astype(int).ravel())))
    return mask


def trace(mask: NDArray[np.bool_]) -> list[Points]:
    """One contour around each connected part, halfway between its pixels and the others. `fill` undoes it.

    A hole is joined to the contour around it by a channel of no width: the keyhole of DICOM PS3.3, C.8.8.6.3. So no
    contour encloses another, and programs that differ on what that means agree on these.
    """
    generator = contourpy.contour_generator(z=np.pad(mask, 1), name="serial", fill_type="OuterOffset")
    contours = []
    for points, offsets in zip(*generator.filled(0.5, 2), strict=True):
        outer, *holes = (_corners(ring[:-1, ::-1] - 1) for ring in np.split(np.asarray(points), offsets[1:-1]))
        for hole in sorted(holes, key=lambda ring: ring[:, 0].min()):
            outer = _joined(outer, hole)
        contours.append(outer)
    return contours


def _area(points: Points, shape: Sequence[int], traced: bool) -> _Area:
    low = np.clip(np.ceil(points.min(axis=0)), 0, shape).astype(int)
    high = np.clip(np.floor(points.max(axis=0)) + 1, low, shape).astype(int)
    pixels = _enclosed(points - low, *(high - low))
    if traced:
        _mark(pixels, _centres_along(points) - low)
    ends = np.roll(points, -1, axis=0)
    signed_area = float((points[:, 0] * ends[:, 1] - points[:, 1] * ends[:, 0]).sum() / 2)
    return _Area(points, tuple(map(slice, low.tolist(), high.tolist())), pixels, signed_area)


def _enclosed(points: Points, rows: int, columns: int) -> NDArray[np.bool_]:
    """The centres that have an odd number of edges to their left.

    scikit-image tests every pixel against every edge, which takes seconds for one outline of a body.
    """
    ends = np.roll(points, -1, axis=0)
    downwards = (points[:, 0] < ends[:, 0])[:, None]
    top, bottom = np.where(downwards, points, ends), np.where(downwards, ends, points)
    first, stop = (np.clip(np.ceil(end[:, 0]), 0, rows).astype(int) for end in (top, bottom))
    edge, step = _repeated(stop - first)
    row, top, run = first[edge] + step, top[edge], (bottom - top)[edge]
    column = np.clip(np.ceil(top[:, 1] + (row - top[:, 0]) * run[:, 1] / run[:, 0]), 0, columns).astype(int)
    crossed = np.zeros((rows, columns + 1), bool)
    np.logical_xor.at(crossed, (row, column), True)
    return np.logical_xor.accumulate(crossed[:, :-1], axis=1)


def _centres_along(points: Points) -> NDArray[np.intp]:
    """The pixel centres on the edges of a contour whose points are centres."""
    starts = points.astype(np.intp)
    runs = np.roll(starts, -1, axis=0) - starts
    counts = np.maximum(np.gcd(*runs.T), 1)
    edge, step = _repeated(counts)
    return np.asarray(starts[edge] + step[:, None] * (runs // counts[:, None])[edge])


def _repeated(counts: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For the counts 2 and 3: the owners 0 0 1 1 1, and the steps 0 1 0 1 2."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _mark(mask: NDArray[np.bool_], pixels: NDArray[np.intp]) -> None:
    mask[tuple(pixels[((pixels >= 0) & (pixels < mask.shape)).all(axis=1)].T)] = True


def _solids(areas: list[_Area], traced: bool) -> list[tuple[_Area, NDArray[np.bool_]]]:
    """Each contour that is no hole, with its pixels less those of its holes."""
    areas = [area for area in areas if area.pixels.any()]
    areas.sort(key=lambda area: (np.count_nonzero(area.pixels), abs(area.signed_area)), reverse=True)
    bounds = np.array([[(-side.start, side.stop) for side in area.box] for area in areas]).reshape(-1, 4)
    depths: list[int] = []
    solids: dict[int, NDArray[np.bool_]] = {}
    for index, area in enumerate(areas):
        candidates = np.flatnonzero((bounds[:index] >= bounds[index]).all(axis=1)).tolist()
        around = [other for other in candidates if _is_inside(area, areas[other], traced)]
        depths.append(max((depths[other] + 1 for other in around), default=0))
        if depths[index] % 2 == 0:
            solids[index] = area.pixels.copy()
            continue
        for other in around:
            if depths[other] == depths[index] - 1:
                solids[other][area.within(areas[other])] &= ~area.pixels
    return [(areas[index], pixels) for index, pixels in solids.items()]


def _is_inside(inner: _Area, outer: _Area, traced: bool) -> bool:
    """Whether one contour lies in another, and does not only overlap or repeat it."""
    if (inner.pixels & ~outer.pixels[inner.within(outer)]).any():
        return False
    if traced:
        # Both contours of a thin ring may run over the same pixels, but they run opposite ways.
        return bool(inner.pixels.sum() < outer.pixels.sum() or inner.signed_area * outer.signed_area < 0)
    share = abs(inner.signed_area) / max(abs(outer.signed_area), 1e-9)
    return share < 0.9 or (share < 0.9999 and bool(points_in_poly(inner.points, outer.points).all()))


def _corners(ring: Points) -> Points:
    """A ring without the points that lie on a straight line."""
    before, after = ring - np.roll(ring, 1, axis=0), np.roll(ring, -1, axis=0) - ring
    return np.asarray(ring[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]])


def _joined(outer: Points, hole: Points) -> Points:
    """One contour of both, with a channel that runs up from the hole, between two columns of pixel centres."""
    column = hole[hole[:, 0].argmin(), 1] + 0.25
    edges, rows = _crossings(hole, column)
    start, row = edges[rows.argmin()] + 1, rows.min()
    edges, rows = _crossings(outer, column)
    above = np.where(rows < row, rows, -np.inf).argmax()
    mouth, foot, cut = [(rows[above], column)], [(row, column)], edges[above] + 1
    return np.concatenate([outer[:cut], mouth, foot, hole[start:], hole[:start], foot, mouth, outer[cut:]])


def _crossings(ring: Points, column: float) -> tuple[NDArray[np.intp], Points]:
    """The edges that cross a column, and the rows at which they do."""
    ends = np.roll(ring, -1, axis=0)
    edges = np.flatnonzero((ring[:, 1] < column) != (ends[:, 1] < column))
    start, run = ring[edges], ends[edges] - ring[edges]
    return edges, start[:, 0] + (column - start[:, 1]) * run[:, 0] / run[:, 1]
