"""Small DICOM series, structure sets and segmentations."""

from pathlib import Path
from uuid import uuid4

import highdicom
import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.sr.codedict import codes
from pydicom.valuerep import format_number_as_ds
from scipy import ndimage

from nnunet_ramp.imaging.dicom.rtstruct import write_rtstruct
from nnunet_ramp.imaging.dicom.series import open_series
from tests.support.scan_files import ORIGIN, SHAPE, SPACING, volume

FRAME = "1.2.826.0.1.3680043.8.498.77001"
PATIENT_ID, PATIENT_NAME = "MRN-4711-SECRET", "Secret^Name"
WITH_MASK = 'images = "{case}/ct"\nmasks = { heart = "{case}/heart.nii.gz" }'
NAMED = 'images = "{case}/ct"\nlabels = "{case}/labels.dcm"\n'
UNEVEN = [0, 1.5, 3, 4.5, 7, 10.5, 14, 17.5]
KINDS = {
    "CT": {"SOPClassUID": uid.CTImageStorage},
    "MR": {"SOPClassUID": uid.MRImageStorage},
    "PT": {"SOPClassUID": uid.PositronEmissionTomographyImageStorage, "Units": "GML"},
}


def _decimals(values):
    return [format_number_as_ds(round(float(value), 7)) for value in values]


def _instance(sop_class, modality):
    content = Dataset()
    content.file_meta = FileMetaDataset()
    content.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    content.SOPClassUID, content.SOPInstanceUID, content.Modality = sop_class, uid.generate_uid(), modality
    content.update({"PatientID": PATIENT_ID, "PatientName": PATIENT_NAME, "PatientBirthDate": "", "PatientSex": ""})
    content.update({"StudyInstanceUID": FRAME + ".1", "StudyID": "1", "StudyDate": "20200101", "StudyTime": "120000"})
    content.update({"AccessionNumber": "", "ReferringPhysicianName": ""})
    return content


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    content.save_as(path, enforce_file_format=True)


def series(stored, direction=None, spacing=SPACING, origin=ORIGIN, **attributes):
    """The slices of `volume(stored, direction)`, numbered from 1."""
    geometry, number = volume(stored, direction, spacing, origin), uid.generate_uid()
    axes = np.reshape(geometry.GetDirection(), (3, 3)).T
    slices = []
    for index, plane in enumerate(stored):
        content = _instance(uid.CTImageStorage, "CT")
        content.update({"SeriesInstanceUID": number, "FrameOfReferenceUID": FRAME, "InstanceNumber": index + 1})
        content.ImagePositionPatient = _decimals(geometry.TransformIndexToPhysicalPoint((0, 0, index)))
        content.ImageOrientationPatient = _decimals(axes[:2].ravel())
        content.PixelSpacing, content.SliceThickness = _decimals(spacing[1::-1]), _decimals(spacing)[2]
        content.set_pixel_data(plane, "MONOCHROME2", 8 * plane.itemsize)
        content.update(attributes)
        slices.append(content)
    return slices


def write_series(folder, slices, ending=".dcm"):
    """The file names are in no order."""
    for number, content in zip(np.random.default_rng(1).permutation(len(slices)), slices, strict=True):
        write(Path(folder) / f"IM{number}{ending}", content)
    return slices


def write_patient(folder, voxels, labels=None, structures=None, *, patient="p1", modality="CT", **options):
    """One series, and a structure set if there are `labels`, under file names that tell nothing. Returns the slices.

    `structures` gives each ROI's name and its label value or values. `options` are those of `series`: `direction`,
    `spacing` and `origin` as SimpleITK has them, and DICOM attributes. A patient's series share a study and a frame.
    """
    study, frame = (uid.generate_uid(entropy_srcs=[patient, kind]) for kind in ("study", "frame"))
    identity = {"PatientID": patient, "StudyInstanceUID": study, "FrameOfReferenceUID": frame}
    slices = series(np.asarray(voxels, np.int16), Modality=modality, **{**identity, **KINDS[modality], **options})
    files = [Path(folder, uuid4().hex) for _ in range(len(slices) + 1)]
    for path, content in zip(files, slices, strict=False):
        write(path, content)
    if labels is not None:
        values = {name: np.atleast_1d(value).tolist() for name, value in structures.items()}
        write_rtstruct(files[-1], np.asarray(labels, np.uint8), values, open_series(Path(folder), files[:-1]))
        drawn = pydicom.dcmread(files[-1])
        drawn.update({"Manufacturer": "Clinic", "ManufacturerModelName": "Planner", "ApprovalStatus": "APPROVED"})
        drawn.SeriesDescription = drawn.StructureSetDescription = drawn.StructureSetLabel = "Plan"
        for region in drawn.StructureSetROISequence:
            region.ROIGenerationAlgorithm, region.ROIGenerationDescription = "MANUAL", None
        write(files[-1], drawn)
    return slices


def moved(slices, heights, shift=(0, 0)):
    """Put the slices `heights` millimetres above the first. Per millimetre, each is shifted by `shift` in its plane."""
    first = np.array(slices[0].ImagePositionPatient, float)
    axes = np.array(slices[0].ImageOrientationPatient, float).reshape(2, 3)
    for content, height in zip(slices, heights, strict=True):
        content.ImagePositionPatient = _decimals(first + height * (np.cross(*axes) + np.array(shift) @ axes))
    return slices


def speckled(seed, shape=SHAPE):
    """Labels with holes, islands in holes, single pixels and parts that touch at a corner or at the image's edge."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), (0, seed % 3 / 2, seed % 3 / 2))
    return np.digitize(field, np.quantile(field, [0.2, 0.7, 0.9])).astype(np.uint8)


def radiograph(plane, **attributes):
    content = _instance(uid.DigitalXRayImageStorageForPresentation, "DX")
    content.SeriesInstanceUID = uid.generate_uid()
    content.set_pixel_data(plane, "MONOCHROME2", 12)
    content.update(attributes)
    return content


def rectangle(index, rows, columns):
    """The contour, in voxel indices (x, y, z), around `[index, rows[0]:rows[1], columns[0]:columns[1]]`."""
    (top, bottom), (left, right) = np.subtract(rows, 0.5), np.subtract(columns, 0.5)
    return [(left, top, index), (right, top, index), (right, bottom, index), (left, bottom, index)]


def structure_set(regions, direction=None, frame=FRAME):
    """The contour sequence is in another order than the names, and refers to slices that do not exist."""
    axes = (np.eye(3) if direction is None else direction) * SPACING
    content = _instance(uid.RTStructureSetStorage, "RTSTRUCT")
    content.StructureSetROISequence, content.ROIContourSequence = [], []
    for number, (name, outlines) in enumerate(regions.items(), 7):
        region, item = Dataset(), Dataset()
        region.update({"ROINumber": number, "ROIName": name, "ReferencedFrameOfReferenceUID": frame})
        item.ReferencedROINumber = number
        contours = []
        for index, points in enumerate(outlines):
            contour = Dataset()
            contour.ContourGeometricType = "CLOSED_PLANAR" if len(points) > 1 else "POINT"
            contour.ContourData = _decimals((np.array(points) @ axes.T + ORIGIN).ravel())
            if index % 2:
                contour.ContourImageSequence = [Dataset()]
                contour.ContourImageSequence[0].ReferencedSOPInstanceUID = uid.generate_uid()
            contours.append(contour)
        if contours:
            item.ContourSequence = contours
        content.StructureSetROISequence.append(region)
        content.ROIContourSequence.insert(0, item)
    return content


def segmentation(slices, masks, kind="BINARY"):
    """Empty frames are left out."""
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Organ, codes.SCT.Heart, "MANUAL")
        for number, name in enumerate(masks, 1)
    ]
    pixels = np.stack(list(masks.values()), axis=-1)
    return highdicom.seg.Segmentation(
        slices, pixels, kind, descriptions, uid.generate_uid(), 2, uid.generate_uid(), 1, "test", "test", "1", "1"
    )


def encapsulate(content, encoded, syntax):
    content.PixelData = pydicom.encaps.encapsulate([encoded])
    content["PixelData"].VR, content["PixelData"].is_undefined_length = "OB", True
    content.file_meta.TransferSyntaxUID = syntax
