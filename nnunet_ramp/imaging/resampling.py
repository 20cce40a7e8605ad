"""Voxels moved from one grid onto another in the same space."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from PIL import Image

from nnunet_ramp.imaging.grid import Grid, affine_from

_SAMPLES = 16


def resample(voxels: NDArray[Any], grid: Grid, onto: Grid, *, labels: bool = False) -> NDArray[Any]:
    """The voxels of `grid` on `onto`, in their own data type.

    Intensities are interpolated linearly, and what lies outside `grid` gets the lowest of them. `labels` are taken
    from the nearest voxel, and are 0 outside.
    """
    # In array indices any affine will do, a sheared one too. ITK counts the axes the other way round.
    to_source = np.linalg.solve(grid.affine, onto.affine)
    transform = sitk.AffineTransform(to_source[2::-1, 2::-1].ravel().tolist(), to_source[2::-1, 3].tolist())
    source = sitk.GetImageFromArray(voxels.astype(np.uint8) if voxels.dtype == bool else voxels)
    resampler = sitk.ResampleImageFilter()
    resampler.SetSize([int(length) for length in onto.shape[::-1]])
    resampler.SetTransform(transform)
    resampler.SetInterpolator(sitk.sitkNearestNeighbor if labels else sitk.sitkLinear)
    resampler.SetDefaultPixelValue(0.0 if labels else float(voxels.min()))
    resampler.SetOutputPixelType(source.GetPixelID() if labels else sitk.sitkFloat32)
    values = sitk.GetArrayFromImage(resampler.Execute(source))
    if not labels and voxels.dtype.kind != "f":
        np.rint(values, out=values)
    return values.astype(voxels.dtype, copy=False)


def scaled_image(voxels: NDArray[Any], size: Sequence[int] | None) -> NDArray[Any]:
    """A 2D image with these rows and columns, in its own data type."""
    if size is None or tuple(size) == voxels.shape[1:]:
        return voxels
    picture = Image.fromarray(voxels[0].astype(np.float32))
    scaled = np.asarray(picture.resize((size[1], size[0]), Image.Resampling.BILINEAR))[None]
    return (scaled if voxels.dtype.kind == "f" else np.rint(scaled)).astype(voxels.dtype)


def scaled_labels(labels: NDArray[Any], size: Sequence[int]) -> NDArray[Any]:
    """A 2D label map in which each pixel takes the label that covers most of it, which leaves no staircase."""
    if tuple(size) == labels.shape[1:]:
        return labels
    best, scaled = np.zeros((1, *size), np.float32), np.zeros((1, *size), labels.dtype)
    for value in np.unique(labels):
        cover = scaled_image((labels == value).astype(np.float32), size)
        scaled[cover > best] = value
        best = np.maximum(best, cover)
    return scaled


def rectangular(grid: Grid) -> Grid:
    """A grid with perpendicular axes that covers a sheared one. It keeps the plane of the two finest axes."""
    order = 2 - np.argsort(grid.spacing[::-1].round(4), kind="stable")
    directions, lengths = np.linalg.qr(grid.affine[:3, order])
    steps = (directions * lengths.diagonal())[:, np.argsort(order)]
    corners = np.array(list(product(*((0, length - 1) for length in grid.shape))))
    indices = np.linalg.solve(steps, grid.affine[:3, :3] @ corners.T)
    low, high = np.floor(indices.min(axis=1) + 0.01), np.ceil(indices.max(axis=1) - 0.01)
    shape = tuple(int(length) for length in high - low + 1)
    return Grid(shape, affine_from(steps.T, grid.origin + steps @ low), located=True)


def share_covered(grid: Grid, by: Grid) -> float:
    """About how much of `grid` lies within `by`."""
    axes = [(np.arange(_SAMPLES) + 0.5) * length / _SAMPLES - 0.5 if length > 1 else [0] for length in grid.shape]
    points = np.stack(np.meshgrid(*axes, [1]), axis=-1).reshape(-1, 4)
    indices = points @ np.linalg.solve(by.affine, grid.affine)[:3].T
    return float(((indices >= -0.5) & (indices <= np.array(by.shape) - 0.5)).all(axis=1).mean())
