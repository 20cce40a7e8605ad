"""Distances between two masks' surfaces: 95HD, ASD and surface Dice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Distances:
    hd95: float = math.nan
    """The 95th percentile of the distances in both directions, pooled."""
    asd: float = math.nan
    """The mean distance from the predicted surface to the reference's."""
    surface_dice: float = math.nan
    """The share of both surfaces' voxels that lie within the tolerance of the other surface."""


def surface(mask: Mask, ignored: Mask | None = None) -> NDArray[np.intp]:
    """`[voxel, axis]`: the mask's voxels that share a face with a voxel outside it, or with the image's edge.

    An ignored voxel is neither surface nor outside, so the rim of an ignored area is no surface.
    """
    if ignored is not None:
        mask = mask & ~ignored
    return np.argwhere(mask & ~ndimage.binary_erosion(mask if ignored is None else mask | ignored))


def enclosing(boxes: Sequence[tuple[slice, ...] | None], axes: int) -> tuple[slice, ...]:
    """A box around `find_objects`' boxes, with the margin of one voxel that `surface` looks at."""
    sides = list(zip(*filter(None, boxes), strict=True)) or [(slice(0, 0),)] * axes
    return tuple(slice(max(min(s.start for s in side) - 1, 0), max(s.stop for s in side) + 1) for side in sides)


def distances(
    prediction: Mask,
    reference: Mask,
    spacing: Sequence[float],
    tolerance: float,
    ignored: Mask | None = None,
    image_shape: Sequence[int] | None = None,
) -> Distances:
    """Measured between voxel centres, in the unit of `spacing`. With `image_shape`, the masks are a crop of the image.

    Where only one mask is empty, both distances are the image's diagonal, which no prediction can exceed. Where both
    are, or the ignore label hides the reference's whole surface (scribbles), there is nothing to measure.
    """
    worst = float(np.linalg.norm(np.multiply(image_shape or reference.shape, spacing)))
    known = np.True_ if ignored is None else ~ignored
    if (prediction & known).any() != (reference & known).any():
        return Distances(worst, worst, 0.0)
    predicted, true = (surface(mask, ignored) * np.array(spacing, float) for mask in (prediction, reference))
    if not len(true):
        return Distances()
    if not len(predicted):
        return Distances(worst, worst, 0.0)
    outward, inward = KDTree(true).query(predicted)[0], KDTree(predicted).query(true)[0]
    pooled = np.concatenate([outward, inward])
    # Headers hold spacings in single precision, which must not decide a distance of exactly the tolerance.
    within = pooled <= tolerance * (1 + 1e-6)
    return Distances(float(np.percentile(pooled, 95)), float(outward.mean()), float(within.mean()))
