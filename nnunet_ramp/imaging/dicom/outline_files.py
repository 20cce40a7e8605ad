"""What structure sets and segmentations share: how they belong to a series, and how we mark those that we write."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.charset import default_encoding
from pydicom.dataset import FileMetaDataset
from scipy import ndimage

from nnunet_ramp.annotation.colours import structure_colours
from nnunet_ramp.atomic import replacing
from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.dicom.headers import DicomFrame
from nnunet_ramp.imaging.dicom.series import OpenedSeries
from nnunet_ramp.imaging.grid import Header

MAKER = "nnunet-ramp"
LABEL = "AUTO_RESEARCH"
DRAFT_LABEL = "AUTO_DRAFT"
WARNING = "Automatic, unapproved, for research only"
LONGEST_TEXT = 64

_SERIES_NUMBER = 9000
_REQUIRED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
_OPTIONAL = (
    *("SpecificCharacterSet", "IssuerOfPatientID", "PatientIdentityRemoved", "DeidentificationMethod"),
    *("DeidentificationMethodCodeSequence", "StudyDescription", "FrameOfReferenceUID"),
)


@dataclass(frozen=True, eq=False)
class Outlined:
    """One structure of a label map on the original slices."""

    number: int
    name: str
    colour: tuple[int, ...]
    values: list[int]
    box: tuple[slice, ...]
    labels: NDArray[Any]

    def planes(self) -> Iterator[tuple[int, NDArray[np.bool_]]]:
        """Each slice that holds the structure: its index, and its mask within the rows and columns of `box`."""
        # Much faster than `np.isin` for a region of many values. Larger labels fall on the last entry.
        belongs = np.isin(np.arange(max(self.values, default=0) + 2), self.values)
        for index, plane in enumerate(self.labels[self.box], self.box[0].start):
            mask = belongs.take(plane, mode="clip")
            if mask.any():
                yield index, mask


def check_frame(frame: str | None, image: Header) -> None:
    if frame and image.frame and frame != image.frame:
        raise RampError("is in another frame of reference than its image. Use the series that it was drawn on.")


def is_ours_for(content: Any, series: Iterable[Any], image: Header) -> bool:
    """Whether we wrote the file for this very image. `series` are the items by which it refers to its images."""
    return content.get("Manufacturer") == MAKER and any(one.get("SeriesInstanceUID") == image.series for one in series)


def stride_of(indices: Iterable[int]) -> int:
    """2 where outlines lie on every second slice only, 3 on every third; otherwise 1."""
    gaps = np.diff(sorted(set(indices)))
    return int(gaps[0]) if len(gaps) > 2 and gaps.min() == gaps.max() else 1


def outlined(labels: NDArray[Any], structures: Mapping[str, Collection[int]], scan: OpenedSeries) -> list[Outlined]:
    if labels.shape != scan.header.grid.shape:
        raise RampError(f"The labels have the shape {labels.shape}, and their scan has {scan.header.grid.shape}.")
    labels = scan.slices.from_grid(labels)
    boxes = dict(enumerate(ndimage.find_objects(labels.view(np.uint8) if labels.dtype == bool else labels), 1))
    found = []
    for number, (name, colour) in enumerate(structure_colours(list(structures)).items(), 1):
        if len(name) > LONGEST_TEXT or "\\" in name:
            raise RampError(f"DICOM cannot hold the name '{name}': it allows {LONGEST_TEXT} letters and no backslash.")
        values = list(structures[name])
        parts = [box for value in values if (box := boxes.get(value))] or [(slice(0, 0),) * 3]
        box = tuple(slice(min(p[axis].start for p in parts), max(p[axis].stop for p in parts)) for axis in range(3))
        found.append(Outlined(number, name, tuple(bytes.fromhex(colour[1:])), values, box, labels))
    return found


def item(**attributes: Any) -> Dataset:
    content = Dataset()
    for keyword, value in attributes.items():
        setattr(content, keyword, value)
    return content


def reference(frame: DicomFrame, whole_file: bool = False) -> Dataset:
    source = frame.content
    found = item(ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=source.SOPInstanceUID)
    if "PerFrameFunctionalGroupsSequence" in source and not whole_file:
        found.ReferencedFrameNumber = frame.index + 1
    return found


def new_instance(scan: OpenedSeries, sop_class: str, modality: str, texts: Iterable[str]) -> Dataset:
    """The only instance of a new series in the study of `scan`. `texts` are those that it must be able to hold."""
    source, now = scan.frames[0].content, datetime.now()
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID"):
        if not all(frame.content.get(keyword) for frame in scan.frames):
            raise RampError(f"{scan.frames[0].path} has no {keyword} for a {modality} to refer to. Choose NIfTI.")
    content = item(**dict.fromkeys(_REQUIRED))
    for keyword in filter(source.get, (*_REQUIRED, *_OPTIONAL)):
        content.add_new(keyword, source[keyword].VR, source[keyword].value)
    # Planning systems are surest of the scan's own character set.
    if not all(text.isascii() for text in texts):
        content.SpecificCharacterSet = "ISO_IR 192"
    if "FrameOfReferenceUID" in content:
        content.PositionReferenceIndicator = source.get("PositionReferenceIndicator")
    content.update(
        item(
            SOPClassUID=sop_class,
            SOPInstanceUID=uid.generate_uid(None),
            InstanceNumber=1,
            InstanceCreationDate=f"{now:%Y%m%d}",
            InstanceCreationTime=f"{now:%H%M%S}",
            ContentQualification="RESEARCH",
            Modality=modality,
            SeriesInstanceUID=uid.generate_uid(None),
            SeriesNumber=_SERIES_NUMBER,
            SeriesDate=f"{now:%Y%m%d}",
            SeriesTime=f"{now:%H%M%S}",
            SeriesDescription=f"{MAKER}: {WARNING}",
            Manufacturer=MAKER,
            ManufacturerModelName=MAKER,
            DeviceSerialNumber="0",
            SoftwareVersions=version(MAKER),
        )
    )
    return content


def model_name(model: str) -> str:
    return (model or MAKER).replace("\\", "/")[:LONGEST_TEXT]


def save(content: Dataset, output: Path, syntax: uid.UID) -> None:
    content.file_meta = FileMetaDataset()
    content.file_meta.TransferSyntaxUID = syntax
    _declare_encoding(content, syntax)
    with replacing(Path(output)) as scratch:
        content.save_as(scratch, enforce_file_format=True)


def _declare_encoding(content: Dataset, syntax: uid.UID) -> None:
    """pydicom then writes ready-made bytes as they are, and does not inspect each item again at every level."""
    content.set_original_encoding(syntax.is_implicit_VR, True, default_encoding)
    for element in content.elements():
        if element.VR == "SQ":
            for nested in cast(Sequence[Dataset], element.value):
                _declare_encoding(nested, syntax)
