"""A mask laid on its image: by its position in space, or, where a 2D file has none, edge to edge."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import UPRIGHT, Grid, Raster
from nnunet_ramp.imaging.mask_values import bounding_box
from nnunet_ramp.imaging.orientation import EXIF_TURNS, matching_axes

_TOLERATED_OUTSIDE = 0.02


@dataclass(frozen=True, eq=False)
class Patch:
    """A mask on an image's grid, cut to its extent."""

    voxels: NDArray[np.bool_]
    box: tuple[slice, ...]


def cut_out(voxels: NDArray[np.bool_], start: Any = (0, 0, 0)) -> Patch | None:
    if (box := bounding_box(voxels)) is None:
        return None
    moved = (slice(side.start + int(shift), side.stop + int(shift)) for side, shift in zip(box, start, strict=True))
    return Patch(voxels[box].copy(), tuple(moved))


def union(first: Patch | None, second: Patch | None) -> Patch | None:
    if first is None or second is None:
        return first or second
    box = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first.box, second.box, strict=True))
    voxels = np.zeros([side.stop - side.start for side in box], bool)
    for patch in (first, second):
        voxels[_within(patch.box, box)] |= patch.voxels
    return Patch(voxels, box)


def share_inside(patch: Patch, other: Patch) -> float:
    """How much of one mask lies within another."""
    box = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(patch.box, other.box, strict=True)]
    if any(side.start >= side.stop for side in box):
        return 0.0
    first, second = (own.voxels[_within(box, own.box)] for own in (patch, other))
    return np.count_nonzero(first & second) / np.count_nonzero(patch.voxels)


def _within(inner: Sequence[slice], box: Sequence[slice]) -> tuple[slice, ...]:
    return tuple(slice(own.start - side.start, own.stop - side.start) for own, side in zip(inner, box, strict=True))


def place(mask: Raster, image: Grid, notes: set[str]) -> Patch | None:
    """The binary `mask` on the grid `image`, or None if it is empty. What had to be done is added to `notes`."""
    mask = _as_drawn(mask, image)
    grid = mask.grid
    if (patch := cut_out(mask.voxels)) is None or grid.same_as(image):
        return patch
    if image.qform is not None and not grid.in_doubt and grid.same_as(Grid(image.shape, image.qform)):
        notes.add("Masks on their image's qform, which differs from its sform, taken voxel for voxel")
        return patch
    if grid.spacing_only or image.spacing_only:
        if grid.shape == image.shape:
            return patch
        if not (grid.is_2d or image.is_2d):
            raise RampError(
                f"is {grid.size} voxels and its image {image.size}, and one of the two files gives no place in space. "
                "Save the mask in the image's size."
            )
    if grid.has_a_place and (image.has_a_place or np.allclose(grid.spacing[1:], image.spacing[1:], rtol=1e-3)):
        return _by_position(patch, grid, image, notes)
    if not (grid.is_2d and image.is_2d):
        raise RampError(f"({grid.size}) has no place in space on its image ({image.size}). Pair 2D with 2D files.")
    if not (np.allclose(grid.direction[:, 1:], UPRIGHT[:3, 1:3]) and np.allclose(grid.origin, 0)):
        raise RampError("is flipped or shifted in space, but its image has no place there. Save the mask as PNG.")
    if grid.shape == image.shape:
        return patch
    if not _same_aspect(grid.shape, image.shape):
        raise RampError(f"is {grid.size} pixels and its image {image.size}, another aspect ratio. Check the pairing.")
    notes.add("Masks at another resolution, scaled onto their image")
    return scale(patch, grid.shape, image.shape)


def scale(patch: Patch, shape: Sequence[int], new_shape: Sequence[int]) -> Patch:
    """A 2D mask at another resolution: the pixels that it covers by more than half."""
    plane = np.zeros(shape, np.float32)
    plane[patch.box] = patch.voxels
    picture, size = Image.fromarray(plane[0]), (new_shape[2], new_shape[1])
    cover = np.asarray(picture.resize(size, _filter(picture, size)))
    # A pixel that two structures halve goes to the one at its centre, so that neither grows nor shrinks.
    tied = np.abs(cover - 0.5) < 1e-4
    scaled = cut_out(np.where(tied, np.asarray(picture.resize(size, Image.Resampling.NEAREST)) > 0, cover > 0.5)[None])
    if scaled is None:
        raise RampError(f"has an outline that yields no pixel at {size[1]} x {size[0]}. Choose a larger `size`.")
    return scaled


def _same_aspect(shape: Sequence[int], other: Sequence[int]) -> bool:
    # Either side of the smaller picture may have been rounded by a pixel.
    return abs(shape[1] * other[2] - shape[2] * other[1]) <= max(*shape, *other)


def _as_drawn(mask: Raster, image: Grid) -> Raster:
    """Some programs draw on a photograph as it is displayed, and others as it is stored. The shapes must tell."""
    if mask.grid.exif_orientation == image.exif_orientation:
        return mask
    stored = EXIF_TURNS[mask.grid.exif_orientation].inverse().of_array(mask.voxels)
    turned = EXIF_TURNS[image.exif_orientation].of_array(stored)
    if not _same_aspect(turned.shape, image.shape) or np.array_equal(turned, mask.voxels):
        return mask
    if _same_aspect(mask.grid.shape, image.shape):
        raise RampError(
            "and its image differ in their orientation tag, which some programs turn a picture by and others ignore, "
            "and it would fit either way. Save both again upright, without the tag."
        )
    return Raster(turned, Grid(turned.shape))


def _filter(picture: Image.Image, size: tuple[int, int]) -> Image.Resampling:
    whole_factors = all(old % new == 0 for old, new in zip(picture.size, size, strict=True))
    return Image.Resampling.BOX if whole_factors else Image.Resampling.BILINEAR


def _by_position(patch: Patch, grid: Grid, image: Grid, notes: set[str]) -> Patch:
    if grid.in_doubt or image.in_doubt:
        raise RampError(
            "is not on its image's grid, and one of the two has a qform and an sform that disagree (with each other or "
            "with pixdim), so its place is in doubt. Save both files again from a viewer in which they align."
        )
    # A blank header can be true, but only where the image's own header bears it out.
    cut_from_mask = np.allclose(image.spacing, 1) and not image.has_blank_header and _encloses(grid, image)
    if grid.has_blank_header and not (cut_from_mask or matching_axes(grid, image)):
        raise RampError(
            "has a blank header (spacing 1, origin 0) and is not on its image's grid, so its place is unknown. "
            "Save it again with the image's geometry."
        )
    part = grid.part(patch.box)
    to_image = np.linalg.solve(image.affine, part.affine)
    corners = to_image[:3] @ np.array([(*at, 1) for at in product(*((-0.5, n - 0.5) for n in part.shape))]).T
    start, stop = np.ceil(corners.min(axis=1) - 0.01).astype(int), np.floor(corners.max(axis=1) + 1.01).astype(int)
    low, high = np.clip(start, 0, image.shape), np.clip(stop, 0, image.shape)
    placed, outside = None, 1.0
    if (high > low).all():
        target = image.part(tuple(slice(int(a), int(b)) for a, b in zip(low, high, strict=True)))
        to_mask = np.linalg.solve(part.affine, target.affine)
        drift = np.abs(to_mask - np.rint(to_mask))[:3] @ [*np.subtract(target.shape, 1), 1]
        if drift.max() < 0.1 and np.abs(np.rint(to_mask[:3, 1:3])).sum() == 2:
            notes.add("Masks stored flipped, permuted or cropped, placed by their position")
        else:
            notes.add("Masks on another grid, resampled onto their image")
        # The nudge settles a centre that lies exactly between two voxels alike for every structure.
        to_mask[:3, 3] += 1e-3
        voxels = ndimage.affine_transform(
            patch.voxels, to_mask, output_shape=target.shape, order=0, mode="grid-constant"
        )
        placed, outside = cut_out(voxels, low), _share_outside(patch.voxels, to_image, image.shape)
    if outside > _TOLERATED_OUTSIDE and not (outside < 1 and _encloses(grid, image)):
        raise RampError(f"lies outside its image ({outside:.0%} of an outline). Check its header and the pairing.")
    if placed is None:
        raise RampError("has an outline that yields no voxel on its image's grid. Check its header.")
    if outside:
        notes.add("Masks that reach beyond their image, cut at its edge")
    return placed


def _share_outside(voxels: NDArray[np.bool_], to_image: NDArray[Any], shape: Sequence[int]) -> float:
    outside = 0
    for index, plane in enumerate(voxels):
        centres = np.argwhere(plane) @ to_image[:3, 1:3].T + to_image[:3, 0] * index + to_image[:3, 3]
        outside += int(((centres < -0.501) | (centres > np.array(shape) - 0.499)).any(axis=1).sum())
    return outside / np.count_nonzero(voxels)


def _encloses(outer: Grid, inner: Grid) -> bool:
    """Whether `inner` was cropped from `outer`."""
    to_outer = np.linalg.solve(outer.affine, inner.affine)
    corners = to_outer[:3] @ np.array([(*at, 1) for at in product(*((0, n - 1) for n in inner.shape))]).T
    return bool((corners > -0.5).all() and (corners < np.array(outer.shape)[:, None] - 0.5).all())
