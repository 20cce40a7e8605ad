"""Small DICOM series, structure sets and segmentations."""

from pathlib import Path

import highdicom
import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.sr.codedict import codes
from pydicom.valuerep import format_number_as_ds

from tests.support.scan_files import ORIGIN, SPACING, volume

FRAME = "1.2.826.0.1.3680043.8.498.77001"
PATIENT_ID, PATIENT_NAME = "MRN-4711-SECRET", "Secret^Name"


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


def series(stored, direction=None, **attributes):
    """The slices of `volume(stored, direction)`, numbered from 1."""
    geometry, number = volume(stored, direction), uid.generate_uid()
    axes = np.reshape(geometry.GetDirection(), (3, 3)).T
    slices = []
    for index, plane in enumerate(stored):
        content = _instance(uid.CTImageStorage, "CT")
        content.update({"SeriesInstanceUID": number, "FrameOfReferenceUID": FRAME, "InstanceNumber": index + 1})
        content.ImagePositionPatient = _decimals(geometry.TransformIndexToPhysicalPoint((0, 0, index)))
        content.ImageOrientationPatient = _decimals(axes[:2].ravel())
        content.PixelSpacing, content.SliceThickness = [SPACING[1], SPACING[0]], SPACING[2]
        content.set_pixel_data(plane, "MONOCHROME2", 8 * plane.itemsize)
        content.update(attributes)
        slices.append(content)
    return slices


def write_series(folder, slices, ending=".dcm"):
    """The file names are in no order."""
    for number, content in zip(np.random.default_rng(1).permutation(len(slices)), slices, strict=True):
        write(Path(folder) / f"IM{number}{ending}", content)
    return slices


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
