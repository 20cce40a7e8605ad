"""DICOM RT structure sets. Contours are placed by their coordinates alone: references to slices go stale."""

from typing import Any

import numpy as np
from skimage.draw import polygon2mask

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import Header, Raster

_CONTOUR_DATA = 0x30060050
_SLICE_TOLERANCE = 0.26


class StructureSet:
    def __init__(self, content: Any) -> None:
        if "ROIContourSequence" not in content or _is_cut_short(content):
            raise RampError("is a truncated structure set. Export it again.")
        self._content = content
        self._regions = list(content.StructureSetROISequence)
        self.names = [str(region.get("ROIName") or "") for region in self._regions]

    def draw(self, index: int, image: Header) -> Raster | None:
        region, name, grid = self._regions[index], self.names[index], image.grid
        check_frame(region.get("ReferencedFrameOfReferenceUID"), image)
        contours = [
            contour
            for item in self._content.ROIContourSequence
            if int(item.ReferencedROINumber) == int(region.ROINumber)
            for contour in item.get("ContourSequence") or ()
        ]
        if not contours:
            return None
        to_index = np.linalg.inv(grid.affine)
        outlines = [
            np.round(_points(contour) @ to_index[:3, :3].T + to_index[:3, 3], 6)
            for contour in contours
            if contour.get("ContourGeometricType", "CLOSED").startswith("CLOSED")
        ]
        outlines = [points for points in outlines if len(points) > 2]
        voxels = np.zeros(grid.shape, bool)
        # A volume that was converted from DICOM may hold the slices along any axis.
        axis = int(np.argmin(sum((np.ptp(points, axis=0) for points in outlines), np.zeros(3))))
        planes = np.moveaxis(voxels, axis, 0)
        for points in outlines:
            slot, flat = round(points[:, axis].mean()), np.delete(points, axis, axis=1)
            beside = (flat.max(axis=0) < -0.5).any() or (flat.min(axis=0) > np.array(planes.shape[1:]) - 0.5).any()
            if not 0 <= slot < len(planes) or beside:
                raise RampError(
                    f"has contours of '{name}' outside the image. Check that it belongs to this series, and that no "
                    "slices are missing at either end."
                )
            if np.abs(points[:, axis] - slot).max() > _SLICE_TOLERANCE:
                raise RampError(f"has contours of '{name}' off the image's slices. Use the series it was drawn on.")
            # A contour inside another is a hole.
            planes[slot] ^= polygon2mask(planes.shape[1:], flat)
        if not voxels.any():
            raise RampError(f"has contours of '{name}' that yield no voxel. Outline it as an area, or delete the ROI.")
        gaps = np.diff(np.flatnonzero(planes.any(axis=(1, 2))))
        if len(gaps) > 2 and gaps.min() == gaps.max() > 1:
            raise RampError(
                f"has contours of '{name}' on only one slice in {gaps[0]}. Use the series that it was drawn on, or "
                "interpolate the contours before exporting them."
            )
        return Raster(voxels, grid)


def check_frame(frame: str | None, image: Header) -> None:
    if frame and image.frame and frame != image.frame:
        raise RampError("is in another frame of reference than its image. Use the series that it was drawn on.")


def _is_cut_short(content: Any) -> bool:
    """pydicom reads a sequence of stated length as far as the file goes, without complaint."""
    raw = content.get_item("ROIContourSequence")
    return bool(raw.is_raw and raw.length != 0xFFFFFFFF and len(raw.value or b"") < raw.length)


def _points(contour: Any) -> Any:
    # Parsing the text at once spares pydicom an object per coordinate.
    stored = contour.get_item(_CONTOUR_DATA)
    if stored is None or not stored.value:
        return np.zeros((0, 3))
    values = stored.value.rstrip(b"\0").split(b"\\") if isinstance(stored.value, bytes) else stored.value
    return np.array(values, float).reshape(-1, 3)
