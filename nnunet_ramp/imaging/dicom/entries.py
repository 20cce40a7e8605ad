"""The few things that an index keeps of each DICOM file."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nnunet_ramp.errors import RampError, blaming
from nnunet_ramp.imaging.dicom.headers import frame_value, is_dicom, is_scan, open_file, unvalidated
from nnunet_ramp.imaging.dicom.outline_files import DRAFT_LABEL, LABEL, MAKER
from nnunet_ramp.imaging.dicom.rtstruct import StructureSet

NOT_DICOM = "not DICOM"
_END_OF_FRAMES = b"\xfe\xff\xdd\xe0"
_PIXEL_DATA = (b"\xe0\x7f\x10\x00", b"\x7f\xe0\x00\x10", b"\xe0\x7f\x08\x00", b"\xe0\x7f\x09\x00")


class SeriesTags(NamedTuple):
    patient: str
    """The PatientID, or else the PatientName."""
    study: str
    uid: str
    frame: str
    """The frame of reference."""
    modality: str
    description: str
    number: int | None
    date: str
    in_colour: bool
    uncorrected: bool
    """Whether it is a PET that says that it lacks attenuation correction."""


class SliceTags(NamedTuple):
    """A slice, or a picture."""

    position: tuple[float, ...] | None
    direction: tuple[float, ...]
    echo: tuple[float, ...]
    """The echo's time and number."""
    image_type: tuple[str, ...]
    acquisition: int | None


class OutlineSet(NamedTuple):
    """An RTSTRUCT or a DICOM-SEG."""

    id: str
    """A hash of the file, which names it to the user."""
    path: Path
    patient: str
    modality: str
    label: str
    date: str
    """With the time, as DICOM writes both."""
    approved: bool
    is_prediction: bool
    """Whether one of our models drew it, and nobody has approved it."""
    is_draft: bool
    """Whether `suggest` wrote it, for a person to correct."""
    names: tuple[str, ...]
    empty: frozenset[str]
    """The names under which no area is outlined."""
    refers_to: frozenset[str]
    """The UIDs of series and of images."""
    frames: frozenset[str]
    """The frames of reference."""


class Entry(NamedTuple):
    path: Path
    kind: str = NOT_DICOM
    fault: str = ""
    instance: str = ""
    tags: SeriesTags | None = None
    planes: tuple[SliceTags, ...] = ()
    outlines: OutlineSet | None = None


@unvalidated()
def read_entries(paths: Sequence[Path]) -> list[Entry]:
    entries = []
    # The slices of a series share most of what is kept, which then takes its memory once.
    shared: dict[Any, Any] = {}
    for path in paths:
        try:
            with blaming(path):
                entries.append(_read(path, shared))
        except RampError as error:
            entries.append(Entry(path, fault=str(error).removeprefix(f"{path} ")))
    return entries


def _read(path: Path, shared: dict[Any, Any]) -> Entry:
    size = path.stat().st_size
    if not path.is_file() or not (is_dicom(path) or path.suffix.lower() == ".dcm" or (size == 0 and not path.suffix)):
        return Entry(path)
    content = open_file(path)
    modality = _text(content, "Modality").upper()
    patient = _text(content, "PatientID") or _text(content, "PatientName")
    if modality in ("RTSTRUCT", "SEG"):
        if modality == "SEG" and _is_cut_short(path, content):
            raise RampError("is a truncated segmentation. Export it again.")
        return Entry(path, modality, outlines=_outline_set(path, content, patient, modality))
    if not is_scan(content):
        return Entry(path, modality or "other DICOM")
    instance = _text(content, "SOPInstanceUID") or _digest(path)
    tags = SeriesTags(
        patient,
        _text(content, "StudyInstanceUID"),
        _text(content, "SeriesInstanceUID") or str(path.parent),
        _text(content, "FrameOfReferenceUID"),
        modality,
        _text(content, "SeriesDescription"),
        _number(content.get("SeriesNumber")),
        _text(content, "StudyDate"),
        content.get("SamplesPerPixel", 1) > 1,
        modality == "PT" and "ATTN" not in (_values(content.get("CorrectedImage")) or ["ATTN"]),
    )
    count = len(content.get("PerFrameFunctionalGroupsSequence") or [None])
    planes = tuple(_plane(content, index, shared) for index in range(count))
    fault = "is a truncated DICOM image. Copy it again." if _is_cut_short(path, content) else ""
    return Entry(path, modality, fault, instance, shared.setdefault(tags, tags), planes)


def _plane(content: Any, index: int, shared: dict[Any, Any]) -> SliceTags:
    position = _values(frame_value(content, index, "PlanePositionSequence", "ImagePositionPatient"))
    cosines = _values(frame_value(content, index, "PlaneOrientationSequence", "ImageOrientationPatient"))
    time = frame_value(content, index, "MREchoSequence", "EffectiveEchoTime") or content.get("EchoTime")
    words = _values(frame_value(content, index, "MRImageFrameTypeSequence", "FrameType") or content.get("ImageType"))
    words += _values(frame_value(content, index, "MRImageFrameTypeSequence", "ComplexImageComponent"))
    direction = tuple(round(float(cosine), 1) for cosine in cosines)
    echo = tuple(float(value) for value in (time or 0, *_values(content.get("EchoNumbers"))))
    image_type = tuple(str(word).strip().upper() for word in words)
    return SliceTags(
        tuple(round(float(value), 2) for value in position) if position and cosines else None,
        shared.setdefault(direction, direction),
        shared.setdefault(echo, echo),
        shared.setdefault(image_type, image_type),
        _number(content.get("AcquisitionNumber")),
    )


def _outline_set(path: Path, content: Any, patient: str, modality: str) -> OutlineSet:
    if modality == "RTSTRUCT":
        names = StructureSet(content).names
        regions = content.StructureSetROISequence
        contours = {int(item.ReferencedROINumber): item.get("ContourSequence") for item in content.ROIContourSequence}
        drawn = [_outlines_an_area(contours.get(int(region.ROINumber))) for region in regions]
        frames = {_text(region, "ReferencedFrameOfReferenceUID") for region in regions}
        referred = [
            series
            for frame in content.get("ReferencedFrameOfReferenceSequence") or ()
            for study in frame.get("RTReferencedStudySequence") or ()
            for series in study.get("RTReferencedSeriesSequence") or ()
        ]
        images = [
            image
            for owner in (*referred, *(own[0] for own in contours.values() if own))
            for image in (owner.get("ContourImageSequence") or ())[:1]
        ]
    else:
        names = [_text(segment, "SegmentLabel") for segment in content.SegmentSequence if segment.SegmentNumber != 0]
        drawn = [True] * len(names)
        frames = {_text(content, "FrameOfReferenceUID")}
        referred = list(content.get("ReferencedSeriesSequence") or ())
        images = [image for series in referred for image in (series.get("ReferencedInstanceSequence") or ())[:1]]
    uids = {_text(own, "SeriesInstanceUID") for own in referred} | {
        _text(own, "ReferencedSOPInstanceUID") for own in images
    }
    when = "StructureSet" if modality == "RTSTRUCT" else "Content"
    label = _text(content, "StructureSetLabel") or _text(content, "SeriesDescription")
    approved = _text(content, "ApprovalStatus") == "APPROVED"
    is_draft = DRAFT_LABEL in (label, _text(content, "ContentLabel"))
    return OutlineSet(
        id=_digest(path),
        path=path,
        patient=patient,
        modality=modality,
        label=label,
        date=_text(content, f"{when}Date") and _text(content, f"{when}Date") + _text(content, f"{when}Time"),
        approved=approved,
        # A planning system that passes the file on puts in its own name, and keeps the label.
        is_prediction=(_text(content, "Manufacturer") == MAKER or label == LABEL or is_draft) and not approved,
        is_draft=is_draft,
        names=tuple(names),
        empty=frozenset(names) - {name for name, has_area in zip(names, drawn, strict=True) if has_area},
        refers_to=frozenset(uids - {""}),
        frames=frozenset(frames - {""}),
    )


def _outlines_an_area(contours: Any) -> bool:
    return any(_text(own, "ContourGeometricType") != "POINT" for own in contours or ())


def _is_cut_short(path: Path, content: Any) -> bool:
    """Whether the file ends before its pixels do, told without reading them."""
    syntax = content.file_meta.TransferSyntaxUID
    if syntax.is_transfer_syntax and syntax.is_deflated:
        return False
    with path.open("rb") as file:
        size = file.seek(0, 2)
        if not syntax.is_transfer_syntax or syntax.is_encapsulated:
            # Only padding may follow the frames.
            file.seek(max(0, size - 65536))
            return _END_OF_FRAMES not in file.read()
        subsampled = _text(content, "PhotometricInterpretation").endswith("422")
        samples = 2 if subsampled else content.get("SamplesPerPixel", 1)
        bits = content.Rows * content.Columns * samples * content.get("BitsAllocated", 8)
        file.seek(0)
        # The pixels must begin early enough to fit.
        head = file.read(max(0, size - bits * int(content.get("NumberOfFrames") or 1) // 8 - 4))
        return not any(tag in head for tag in _PIXEL_DATA)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _text(content: Any, keyword: str) -> str:
    return str(content.get(keyword) or "").strip()


def _number(value: Any) -> int | None:
    return None if value in (None, "") else int(value)


def _values(value: Any) -> list[Any]:
    """pydicom gives one value bare, and several as a list."""
    return [] if value in (None, "") else [value] if isinstance(value, str | int | float) else list(value)
