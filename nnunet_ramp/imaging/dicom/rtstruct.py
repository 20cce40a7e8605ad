"""DICOM RT structure sets. Contours are placed by their coordinates alone: references to slices go stale."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.dicom import outline_files, polygons
from nnunet_ramp.imaging.dicom.headers import unvalidated
from nnunet_ramp.imaging.dicom.outline_files import Outlined, item, reference
from nnunet_ramp.imaging.dicom.polygons import Points
from nnunet_ramp.imaging.dicom.series import OpenedSeries
from nnunet_ramp.imaging.grid import Grid, Header, Raster
from nnunet_ramp.imaging.orientation import Axes
from nnunet_ramp.imaging.slices import Slices

_CONTOUR_DATA = Tag("ContourData")
_SLICE_TOLERANCE = 0.26
_XOR = "CLOSEDPLANAR_XOR"
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


@dataclass(frozen=True, eq=False)
class _Contour:
    kind: str
    points: Points

    @property
    def is_closed(self) -> bool:
        # Some systems label the contours between those that were drawn by hand; some close an open one.
        comes_round = len(self.points) > 3 and np.allclose(self.points[0], self.points[-1], rtol=0, atol=1e-3)
        return self.kind.startswith(("CLOSED", "INTERPOLATED")) or comes_round


class StructureSet:
    @unvalidated()
    def __init__(self, content: Any) -> None:
        if "ROIContourSequence" not in content or _is_cut_short(content):
            raise RampError("is a truncated structure set. Export it again.")
        self._content = content
        self._regions = list(content.StructureSetROISequence)
        self.names = [str(region.get("ROIName") or "") for region in self._regions]

    @unvalidated()
    def draw(self, index: int, image: Header) -> Raster | None:
        region, name = self._regions[index], self.names[index]
        outline_files.check_frame(region.get("ReferencedFrameOfReferenceUID"), image)
        if not (contours := self._contours(region)):
            return None
        if not any(contour.is_closed for contour in contours):
            raise _no_voxel(name)
        if kinds := [contour.kind for contour in contours if not contour.is_closed and len(contour.points) > 2]:
            raise RampError(f"has contours of '{name}' of the type {kinds[0]}, which enclose nothing. Close them.")
        if image.slices is not None and image.slices.is_resampled:
            return Raster(image.slices.labels_on_grid(self._filled(name, contours, image.slices, image)), image.grid)
        axes = _slicing(contours, image.grid)
        voxels = self._filled(name, contours, Slices.of(axes.of_grid(image.grid)), image)
        return Raster(axes.inverse().of_array(voxels), image.grid)

    def _contours(self, region: Any) -> list[_Contour]:
        contours = [
            _Contour(str(contour.get("ContourGeometricType") or "CLOSED_PLANAR"), _points(contour))
            for outlines in self._content.ROIContourSequence
            if int(outlines.ReferencedROINumber) == int(region.ROINumber)
            for contour in outlines.get("ContourSequence") or ()
        ]
        return [contour for contour in contours if len(contour.points)]

    def _filled(self, name: str, contours: list[_Contour], slices: Slices, image: Header) -> NDArray[np.bool_]:
        slices = self._as_the_writer_saw(slices, contours)
        by_slice: dict[tuple[int, bool], list[Points]] = {}
        for contour in contours:
            index, flat = _on_slice(name, contour.points, slices)
            by_slice.setdefault((index, contour.kind == _XOR), []).append(flat)
        voxels, used = np.zeros(slices.shape, bool), set()
        for (index, exclusive), flats in by_slice.items():
            if (plane := polygons.fill(flats, slices.plane, exclusive)).any():
                voxels[index] |= plane
                used.add(index)
        if not used:
            raise _no_voxel(name)
        stride = outline_files.stride_of(used)
        if stride > 1 and not outline_files.is_ours_for(self._content, self._series(), image):
            raise RampError(
                f"has contours of '{name}' on only one slice in {stride}. Use the series that it was drawn on, or "
                "interpolate the contours before exporting them."
            )
        return voxels

    def _as_the_writer_saw(self, slices: Slices, contours: list[_Contour]) -> Slices:
        """rt-utils stacks all slices straight and evenly, and swaps the two sides of a pixel.

        Its contours are taken that way if they then pass through the pixel centres, as it traces them.
        """
        if self._content.get("ManufacturerModelName") != "rt-utils":
            return slices
        origins = slices.origins[0] + slices.gap * np.arange(len(slices.origins))[:, None] * slices.normal
        sides = np.linalg.norm(slices.steps, axis=1, keepdims=True)
        seen = replace(slices, origins=origins, steps=slices.steps / sides * sides[::-1])
        points = np.concatenate([contour.points for contour in contours])
        indices = np.column_stack([(points - origins[0]) @ slices.normal / slices.gap, seen.pixels_of(points, 0)])
        return seen if polygons.lies_on_centres(indices, tolerance=0.01) else slices

    def _series(self) -> Iterator[Any]:
        for frame in self._content.get("ReferencedFrameOfReferenceSequence") or ():
            for study in frame.get("RTReferencedStudySequence") or ():
                yield from study.get("RTReferencedSeriesSequence") or ()


@unvalidated()
def write_rtstruct(
    output: Path,
    labels: NDArray[Any],
    structures: Mapping[str, Collection[int]],
    scan: OpenedSeries,
    *,
    model: str = "",
    label: str = outline_files.LABEL,
) -> None:
    """Write a label map on the grid of `scan` as a structure set on its original slices.

    `structures` gives the label values of each name, such as `{"liver": [1, 2], "tumour": [2]}`. A structure with no
    voxel becomes an ROI with no contours.
    """
    frame_of_reference = scan.header.frame
    if not (scan.slices.located and frame_of_reference):
        raise RampError(f"{scan.frames[0].path} has no place in space, which RTSTRUCT needs. Choose another format.")
    regions, model = outline_files.outlined(labels, structures, scan), outline_files.model_name(model)
    content = outline_files.new_instance(scan, uid.RTStructureSetStorage, "RTSTRUCT", [*structures, model])
    images = [reference(frame) for frame in scan.frames]
    series = item(SeriesInstanceUID=scan.header.series, ContourImageSequence=images)
    study = item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=content.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    content.OperatorsName = None
    content.ApprovalStatus = "UNAPPROVED"
    content.StructureSetLabel, content.StructureSetName = label, model
    content.StructureSetDescription = outline_files.WARNING
    content.StructureSetDate, content.StructureSetTime = content.SeriesDate, content.SeriesTime
    content.ReferencedFrameOfReferenceSequence = [
        item(FrameOfReferenceUID=frame_of_reference, RTReferencedStudySequence=[study])
    ]
    content.StructureSetROISequence = [
        item(
            ROINumber=region.number,
            ROIName=region.name,
            ReferencedFrameOfReferenceUID=frame_of_reference,
            ROIGenerationAlgorithm="AUTOMATIC",
            ROIGenerationDescription=model,
        )
        for region in regions
    ]
    content.ROIContourSequence = [_roi_contours(region, scan.slices, images) for region in regions]
    content.RTROIObservationsSequence = [
        item(ObservationNumber=n, ReferencedROINumber=n, RTROIInterpretedType=None, ROIInterpreter=None)
        for n in (region.number for region in regions)
    ]
    # With explicit value representations, a contour could hold no more than 64 kB.
    outline_files.save(content, output, uid.ImplicitVRLittleEndian)


def _roi_contours(region: Outlined, slices: Slices, images: list[Dataset]) -> Dataset:
    corner = [side.start for side in region.box[1:]]
    contours = [
        _contour(slices.origins[index] + (flat + corner) @ slices.steps, images[index])
        for index, mask in region.planes()
        for flat in polygons.trace(mask)
    ]
    outlines = item(ReferencedROINumber=region.number, ROIDisplayColor=list(region.colour))
    if contours:
        outlines.ContourSequence = contours
    return outlines


def _contour(points: Points, image: Dataset) -> Dataset:
    contour = item(
        ContourImageSequence=[image], ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points)
    )
    # Ready-made text spares pydicom an object per coordinate.
    text = "\\".join(map(str, points.round(5).ravel().tolist())).encode()
    text += b" " * (len(text) % 2)
    contour[_CONTOUR_DATA] = RawDataElement(_CONTOUR_DATA, "DS", len(text), text, 0, True, True)
    return contour


def _slicing(contours: list[_Contour], grid: Grid) -> Axes:
    """The axes that put the contours' slices first. A volume that was converted from DICOM may hold them anywhere."""
    to_index = np.linalg.inv(grid.affine[:3, :3]).T
    extents = np.max([np.ptp(contour.points @ to_index, axis=0) for contour in contours], axis=0)
    axis = 0 if extents[0] < _SLICE_TOLERANCE else int(extents.argmin())
    order = (axis, *(other for other in range(3) if other != axis))
    return Axes(order, (bool(np.linalg.det(grid.affine[:3, order]) > 0), False, False))


def _on_slice(name: str, points: Points, slices: Slices) -> tuple[int, Points]:
    """The contour's slice, and its rows and columns there."""
    depths = (points - slices.origins[0]) @ slices.normal
    index = int(slices.nearest(depths.mean()))
    flat, off = slices.pixels_of(points, index).round(6), np.abs(depths - slices.depths[index]) / slices.reach(index)
    beyond = not 0 <= depths.mean() <= slices.depths[-1] and off.mean() > 0.5
    if beyond or (flat.max(axis=0) < -0.5).any() or (flat.min(axis=0) > np.subtract(slices.plane, 0.5)).any():
        raise RampError(
            f"has contours of '{name}' outside the image. Check that it belongs to this series, and that no "
            "slices are missing at either end."
        )
    if off.max() > _SLICE_TOLERANCE:
        raise RampError(f"has contours of '{name}' off the image's slices. Use the series it was drawn on.")
    return index, flat


def _no_voxel(name: str) -> RampError:
    return RampError(f"has contours of '{name}' that yield no voxel. Outline it as an area, or delete the ROI.")


def _is_cut_short(content: Any) -> bool:
    """pydicom reads a sequence of stated length as far as the file goes, without complaint."""
    raw = content.get_item("ROIContourSequence")
    return bool(raw.is_raw and raw.length != 0xFFFFFFFF and len(raw.value or b"") < raw.length)


def _points(contour: Any) -> Points:
    # Parsing the text at once spares pydicom an object per coordinate.
    stored = contour.get_item(_CONTOUR_DATA)
    if stored is None or not stored.value:
        return np.zeros((0, 3))
    values = stored.value.rstrip(b"\0").split(b"\\") if isinstance(stored.value, bytes) else stored.value
    return np.array(values, float).reshape(-1, 3)
