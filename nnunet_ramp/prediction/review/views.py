"""Pictures of a predicted scan: three planes through one structure, in every channel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.display.overlays import Picture, outlines, slice_picture
from nnunet_ramp.display.planes import ArrayAxes, Plane, fullest_plane
from nnunet_ramp.imaging.grid import Header

_PLANES = ("sagittal", "coronal", "axial")
_CT_WINDOW = (-200.0, 300.0)
_LUNG_WINDOW = (-1100.0, 300.0)


def scan_views(
    channels: Sequence[NDArray[Any]],
    names: Sequence[str],
    labels: NDArray[Any],
    header: Header,
    scheme: LabelScheme,
    structure: str | None,
) -> list[Picture]:
    """Through the fullest slices of `structure`, or the middle ones. The arrays lie on the header's grid."""
    grid = header.grid
    axes = ArrayAxes(tuple(grid.spacing.tolist()), grid.direction.T if grid.has_a_place else None)
    mask = np.isin(labels, scheme.values[structure] if structure else (), kind="sort")
    planes = [fullest_plane(axes, mask, axis) for axis in range(1 if grid.is_2d else 3)]
    pictures = []
    for voxels, name in zip(channels, names, strict=True):
        window = None
        if name.casefold() == "ct" and planes[0].cut(voxels).min() < _CT_WINDOW[0]:
            window = _LUNG_WINDOW if mask.any() and np.median(voxels[mask]) < _CT_WINDOW[0] else _CT_WINDOW
        for plane in planes:
            cut = plane.cut(labels)
            shown = [own for own, values in scheme.values.items() if np.isin(cut, values, kind="sort").any()]
            caption = name if grid.is_2d else f"{name}, {_place(plane, header)}"
            masks = outlines(scheme, cut, shown)
            pictures.append(slice_picture(caption, plane, plane.cut(voxels), masks, window=window, focus=cut > 0))
    return pictures


def _place(plane: Plane, header: Header) -> str:
    """Such as 'axial slice 12 of 80', counted in the scan's own order, with the number that a DICOM viewer shows."""
    grid, slices = header.grid, header.slices
    kind = f"{_PLANES[int(np.abs(grid.direction[:, plane.axis]).argmax())]} " if grid.has_a_place else ""
    if slices is None or plane.axis:
        return f"{kind}slice {plane.index + 1} of {grid.shape[plane.axis]}"
    index = int(slices.nearest(plane.index * grid.affine[:3, 0] @ slices.normal))
    number = f" (image number {slices.numbers[index]})" if slices.numbers else ""
    return f"{kind}slice {index + 1} of {len(slices.origins)}{number}"
