"""DICOM segmentations: binary, fractional or label map. Frames are placed by position, as empty ones are left out."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
from highdicom.sr import CodedConcept
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.tag import Tag
from pydicom.valuerep import format_number_as_ds

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.dicom import outline_files
from nnunet_ramp.imaging.dicom.compression import decode
from nnunet_ramp.imaging.dicom.headers import DicomFrame, frames_of, open_file, unvalidated
from nnunet_ramp.imaging.dicom.outline_files import Outlined, item, reference
from nnunet_ramp.imaging.dicom.series import OpenedSeries
from nnunet_ramp.imaging.grid import Grid, Header, Raster, affine_from
from nnunet_ramp.imaging.slices import Slices, normal_of

_OFF = 0.2
"""The share of a slice by which a frame may miss it."""
_TISSUE = CodedConcept("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = CodedConcept("123110", "DCM", "Artificial Intelligence")
_DERIVATION = CodedConcept("113076", "DCM", "Segmentation")
_SOURCE_IMAGE = CodedConcept("121322", "DCM", "Source image for image processing operation")
_DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
}
_BITMAP = {
    "SegmentationType": "BINARY",
    "ImageType": ["DERIVED", "PRIMARY"],
    "PhotometricInterpretation": "MONOCHROME2",
    **dict.fromkeys(["SamplesPerPixel", "BitsAllocated", "BitsStored"], 1),
    **dict.fromkeys(["HighBit", "PixelRepresentation"], 0),
}


class Segmentation:
    @unvalidated()
    def __init__(self, path: Path, content: Any) -> None:
        self._path, self._content = path, content
        segments = [segment for segment in content.SegmentSequence if segment.SegmentNumber != 0]
        self._numbers = [int(segment.SegmentNumber) for segment in segments]
        self.names = [str(segment.get("SegmentLabel") or "") for segment in segments]

    @unvalidated()
    def draw(self, index: int, image: Header) -> Raster | None:
        outline_files.check_frame(self._content.get("FrameOfReferenceUID"), image)
        number = self._numbers[index]
        frames = self._by_segment.get(None) or self._by_segment.get(number)
        if not frames:
            return None
        plane = (self._content.Rows, self._content.Columns)
        if frames[0].position is None:
            if len(frames) > 1:
                raise RampError("gives its frames no place in space. Export it again with its series.")
            return Raster(self._painted(frames, number, [0], 1), Grid((1, *plane)))
        slices, members = image.slices, [frame.index for frame in frames]
        if slices is not None and (indices := self._image_slices(slices, image)) is not None:
            voxels = self._painted(frames, number, indices[members], slices.shape[0])
            return Raster(slices.labels_on_grid(voxels), image.grid)
        step, depths = self._step(image), self._depths[members]
        slots = np.rint((depths - depths.min()) / step).astype(int)
        affine = affine_from([self._normal * step, *frames[0].steps], self._positions[members][depths.argmin()])
        grid = Grid((int(slots.max()) + 1, *plane), affine, located=True)
        return Raster(self._painted(frames, number, slots, grid.shape[0]), grid)

    @cached_property
    def _frames(self) -> list[DicomFrame]:
        return frames_of(self._path, self._content)

    @cached_property
    def _by_segment(self) -> dict[int | None, list[DicomFrame]]:
        """A label map's frames belong to all segments, and have no number."""
        if self._content.SegmentationType == "LABELMAP":
            return {None: self._frames}
        frames: dict[int | None, list[DicomFrame]] = {}
        for frame in self._frames:
            number = frame.value("SegmentIdentificationSequence", "ReferencedSegmentNumber")
            frames.setdefault(int(number), []).append(frame)
        return frames

    @cached_property
    def _positions(self) -> NDArray[np.float64]:
        return np.array([frame.position for frame in self._frames])

    @cached_property
    def _normal(self) -> NDArray[np.float64]:
        return normal_of(self._frames[0].steps)

    @cached_property
    def _depths(self) -> NDArray[np.float64]:
        return self._positions @ self._normal

    @cached_property
    def _with_pixels(self) -> Any:
        return open_file(self._path, pixels=True)

    def _painted(self, frames: list[DicomFrame], number: int, slots: Any, count: int) -> NDArray[np.bool_]:
        content = self._with_pixels
        voxels = np.zeros((count, content.Rows, content.Columns), bool)
        half = (content.get("MaximumFractionalValue") or 1) // 2
        for slot, plane in zip(slots, decode(content, [frame.index for frame in frames]), strict=True):
            voxels[slot] |= plane == number if content.SegmentationType == "LABELMAP" else plane > half
        return voxels

    def _image_slices(self, slices: Slices, image: Header) -> NDArray[np.intp] | None:
        """The image's slice for each frame, if the frames are those slices pixel for pixel."""
        first = self._frames[0]
        indices = slices.nearest((self._positions - slices.origins[0]) @ slices.normal)
        misses = np.linalg.norm(self._positions - slices.origins[indices], axis=1)
        if (
            (self._content.Rows, self._content.Columns) != slices.plane
            or not np.allclose(first.steps, slices.steps, atol=1e-4)
            or misses.max() > _OFF * np.linalg.norm(slices.steps, axis=1).min()
        ):
            return None
        if outline_files.is_ours_for(self._content, self._content.get("ReferencedSeriesSequence") or (), image):
            return indices
        if not slices.is_resampled:
            return indices if self._step(image) < (1 + _OFF) * slices.gap else None
        return indices if outline_files.stride_of(indices) == 1 else None

    def _step(self, image: Header) -> float:
        """The distance between the segmentation's slices, of which only those with an outline are there."""
        first, own = self._frames[0], float(np.abs(self._normal @ image.grid.affine[:3, :3]).max())
        if (stated := first.measure("SpacingBetweenSlices")) and self._fits(stated):
            return stated
        gaps = np.diff(np.sort(self._depths))
        gaps = gaps[gaps > 0.01]
        closest = float(gaps.min(initial=np.inf))
        thickness = first.measure("SliceThickness")
        image_thickness = max(own, (image.slices and image.slices.thickness) or 0)
        is_thicker = thickness is not None and thickness > (1 + _OFF) * image_thickness
        # Frames that are never neighbours in the image may be thick slices, or thin ones of a sparse outline.
        is_striped = len(gaps) > 1 and gaps.max() < (1 + _OFF) * closest
        in_image = (self._depths - image.grid.origin @ self._normal) / own
        if closest < (1 + _OFF) * own:
            candidates = [own, closest]
        elif thickness and is_thicker:
            candidates = [closest if is_striped and closest < (1 + _OFF) * thickness else thickness]
        elif len(gaps) > 1 and np.abs(in_image - np.rint(in_image)).max() > _OFF:
            candidates = [closest]
        elif is_striped or (thickness is None and len(gaps)):
            raise RampError(
                f"has frames {closest:.4g} mm apart or more, and does not say if they are that thick or skip some of "
                f"the image's slices of {own:.4g} mm. Export it with its SpacingBetweenSlices."
            )
        else:
            candidates = [own]
        for step in filter(self._fits, candidates):
            return step
        raise RampError("has frames that fit neither its own slice spacing nor the image's. Export it again.")

    def _fits(self, step: float) -> bool:
        """Whether all frames lie straight behind each other, a whole number of steps apart."""
        slots = np.rint((self._depths - self._depths[0]) / step)
        misses = self._positions[0] + slots[:, None] * step * self._normal - self._positions
        return bool(np.abs(misses).max() < _OFF * step)


@unvalidated()
def write_seg(
    output: Path,
    labels: NDArray[Any],
    structures: Mapping[str, Collection[int]],
    scan: OpenedSeries,
    *,
    model: str = "",
    label: str = outline_files.LABEL,
) -> None:
    """Write a label map on the grid of `scan` as a segmentation on its original slices.

    `structures` gives the label values of each name, such as `{"liver": [1, 2], "tumour": [2]}`. A structure with no
    voxel becomes a segment with no frames.
    """
    # highdicom's writer takes overlapping segments only as a volume each, which for a hundred on a CT is 5 GB.
    segments, model = outline_files.outlined(labels, structures, scan), outline_files.model_name(model)
    content = outline_files.new_instance(scan, uid.SegmentationStorage, "SEG", [*structures, model])
    content.update(item(**_BITMAP))
    content.Rows, content.Columns = scan.slices.plane
    content.ContentLabel, content.ContentDescription = label, outline_files.WARNING
    content.ContentDate, content.ContentTime, content.ContentCreatorName = content.SeriesDate, content.SeriesTime, None
    content.LossyImageCompression = scan.frames[0].content.get("LossyImageCompression") or "00"
    values = [value for segment in segments for value in segment.values]
    content.SegmentsOverlap = "NO" if len(set(values)) == len(values) else "UNDEFINED"
    content.SegmentSequence = [_description(segment, model, content.SoftwareVersions) for segment in segments]
    files = [reference(frame, whole_file=True) for frame in {frame.path: frame for frame in scan.frames}.values()]
    content.ReferencedSeriesSequence = [item(SeriesInstanceUID=scan.header.series, ReferencedInstanceSequence=files)]
    _add_geometry(content, scan)
    _add_frames(content, segments, scan)
    outline_files.save(content, output, uid.ExplicitVRLittleEndian)


def _description(segment: Outlined, model: str, version: str) -> Dataset:
    algorithm = highdicom.AlgorithmIdentificationSequence(model, _ARTIFICIAL_INTELLIGENCE, version)
    colour = highdicom.color.CIELabColor.from_rgb(*segment.colour)
    return highdicom.seg.SegmentDescription(
        segment.number, segment.name, _TISSUE, _TISSUE, "AUTOMATIC", algorithm, display_color=colour
    )


def _add_geometry(content: Dataset, scan: OpenedSeries) -> None:
    slices, first, shared = scan.slices, scan.frames[0], Dataset()
    organisation = uid.generate_uid(None)
    content.DimensionOrganizationSequence = [item(DimensionOrganizationUID=organisation)]
    content.DimensionIndexSequence = [
        item(DimensionOrganizationUID=organisation, DimensionIndexPointer=Tag(name), FunctionalGroupPointer=Tag(group))
        for name, group in list(_DIMENSIONS.items())[: 1 + slices.located]
    ]
    content.SharedFunctionalGroupsSequence = [shared]
    if not slices.located:
        content.PatientOrientation = first.content.get("PatientOrientation")
        return
    measures = item(
        PixelSpacing=first.value("PixelMeasuresSequence", "PixelSpacing") or [1, 1],
        SliceThickness=format_number_as_ds(slices.gap if len(scan.frames) > 1 else slices.thickness or 1.0),
    )
    if not slices.is_uneven:
        measures.SpacingBetweenSlices = measures.SliceThickness
    cosines = first.value("PlaneOrientationSequence", "ImageOrientationPatient")
    shared.PixelMeasuresSequence = [measures]
    shared.PlaneOrientationSequence = [item(ImageOrientationPatient=cosines)]


def _add_frames(content: Dataset, segments: Sequence[Outlined], scan: OpenedSeries) -> None:
    of_slices = [_slice_groups(frame) for frame in scan.frames]
    groups, pixels, frames = [], [], _frames(segments, scan.slices.plane)
    # Frames follow each other without padding, and eight of them fill whole bytes.
    while batch := list(islice(frames, 8)):
        pixels.append(np.packbits([plane for _, _, plane in batch], bitorder="little").tobytes())
        groups += [
            item(
                SegmentIdentificationSequence=[item(ReferencedSegmentNumber=number)],
                FrameContentSequence=[item(DimensionIndexValues=[number, index + 1][: 1 + scan.slices.located])],
                **of_slices[index],
            )
            for number, index, _ in batch
        ]
    content.PerFrameFunctionalGroupsSequence, content.NumberOfFrames = groups, len(groups)
    content.add_new("PixelData", "OB", b"".join(pixels))


def _slice_groups(frame: DicomFrame) -> dict[str, list[Dataset]]:
    source = reference(frame)
    source.PurposeOfReferenceCodeSequence, source.SpatialLocationsPreserved = [_SOURCE_IMAGE], "YES"
    groups = {"DerivationImageSequence": [item(DerivationCodeSequence=[_DERIVATION], SourceImageSequence=[source])]}
    if frame.position is not None:
        position = frame.value("PlanePositionSequence", "ImagePositionPatient")
        groups["PlanePositionSequence"] = [item(ImagePositionPatient=position)]
    return groups


def _frames(segments: Sequence[Outlined], shape: tuple[int, ...]) -> Iterator[tuple[int, int, NDArray[np.bool_]]]:
    """The segment number, slice and pixels of each frame that is not empty. A file needs one frame at least."""
    plane = None
    for segment in segments:
        for index, mask in segment.planes():
            plane = np.zeros(shape, bool)
            plane[segment.box[1:]] = mask
            yield segment.number, index, plane
    if plane is None:
        yield 1, 0, np.zeros(shape, bool)
