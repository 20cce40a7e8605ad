"""What we write is read back voxel for voxel, by us and by others."""

import shutil
import subprocess
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.dicom.rtstruct import write_rtstruct
from nnunet_ramp.imaging.dicom.seg import write_seg
from nnunet_ramp.imaging.dicom.series import open_series
from nnunet_ramp.imaging.formats.readers import open_segments
from tests.support import dicoms
from tests.support.dicoms import UNEVEN, moved, series, speckled, write, write_series
from tests.support.scan_files import FLAT_HEART, HEART, SHAPE, laid_on, noise, same, tilted, volume

pytestmark = pytest.mark.usefixtures("user_folder")
both_writers = pytest.mark.parametrize("writer", [write_rtstruct, write_seg])

OUTPUT = Path("outlines.dcm")
STRUCTURES = {"liver": [1, 2], "tumour": [2], "nothing": [7], "vessel": [3]}


def opened(slices):
    write_series("ct", slices)
    return open_series(Path("ct"))


def read_back(scan):
    segments = open_segments(OUTPUT)
    masks = {name: segments.draw(index, scan.header) for index, name in enumerate(segments.names)}
    return {name: mask and mask.voxels for name, mask in masks.items()}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@both_writers
@pytest.mark.parametrize("seed", range(8))
def test_our_reader_gets_back_the_written_voxels(writer, seed):
    random = np.random.default_rng(seed)
    shape = (8, *random.integers(9, 30, 2))
    direction, spacing = tilted(random.uniform(-180, 180, 3), "xyz"), random.uniform(0.3, 3, 3)
    heights = UNEVEN if seed & 1 else spacing[2] * np.arange(8)
    shift = random.uniform(-0.5, 0.5, 2) if seed & 2 else (0, 0)
    scan = opened(moved(series(noise(shape=shape), direction, spacing), heights, shift))
    assert (scan.slices.is_uneven, scan.slices.is_tilted) == (bool(seed & 1), bool(seed & 2))
    on_slices = speckled(seed, shape)
    labels = scan.slices.labels_on_grid(on_slices)
    writer(OUTPUT, labels, STRUCTURES, scan)
    masks = read_back(scan)
    assert list(masks) == list(STRUCTURES)
    assert masks.pop("nothing") is None
    for name, mask in masks.items():
        same(mask, np.isin(labels, STRUCTURES[name]))
        same(scan.slices.from_grid(mask), np.isin(on_slices, STRUCTURES[name]))


@both_writers
@pytest.mark.parametrize("heights", [3 * np.arange(8), UNEVEN])
def test_a_prediction_on_every_other_slice_comes_back_as_it_is(writer, heights):
    scan, labels = opened(moved(series(noise()), heights)), speckled(2)
    labels[::2] = 0
    writer(OUTPUT, scan.slices.labels_on_grid(labels), STRUCTURES, scan)
    same(scan.slices.from_grid(read_back(scan)["liver"]), np.isin(labels, [1, 2]))


@both_writers
def test_a_prediction_of_nothing_names_its_structures(writer):
    scan = opened(series(noise()))
    writer(OUTPUT, np.zeros(SHAPE, np.uint8), STRUCTURES, scan)
    assert {name: mask is not None and mask.any() for name, mask in read_back(scan).items()} == dict.fromkeys(
        STRUCTURES, False
    )


@both_writers
@pytest.mark.parametrize("name", ["heart", "сердце"])
def test_the_file_belongs_to_its_patient_and_is_marked_for_research(writer, name):
    slices = series(noise(), SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Jörg")
    writer(OUTPUT, HEART, {name: [1]}, opened(slices), model="Dataset501_Heart")
    content = pydicom.dcmread(OUTPUT)
    for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "StudyDate", "FrameOfReferenceUID"):
        assert content[keyword].value == slices[0][keyword].value
    assert content.SeriesInstanceUID != slices[0].SeriesInstanceUID
    assert content.ContentQualification == "RESEARCH"
    assert "Automatic, unapproved, for research only" in content.SeriesDescription
    assert open_segments(OUTPUT).names == [name]


def test_each_contour_is_a_closed_polygon_on_the_slice_that_it_names():
    slices = series(noise())
    write_rtstruct(OUTPUT, speckled(1), STRUCTURES, opened(slices))
    content = pydicom.dcmread(OUTPUT)
    listed = content.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0].RTReferencedSeriesSequence[0]
    heights = {one.SOPInstanceUID: one.ImagePositionPatient[2] for one in slices}
    assert listed.SeriesInstanceUID == slices[0].SeriesInstanceUID
    assert [image.ReferencedSOPInstanceUID for image in listed.ContourImageSequence] == list(heights)
    assert content.ApprovalStatus == "UNAPPROVED"
    assert {region.ROIGenerationAlgorithm for region in content.StructureSetROISequence} == {"AUTOMATIC"}
    assert len({tuple(region.ROIDisplayColor) for region in content.ROIContourSequence}) == len(STRUCTURES)
    for contour in content.ROIContourSequence[0].ContourSequence:
        assert contour.ContourGeometricType == "CLOSED_PLANAR"
        assert contour.NumberOfContourPoints == len(contour.ContourData) / 3 >= 4
        assert set(contour.ContourData[2::3]) == {heights[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]}


def test_highdicom_finds_each_segment_on_its_source_images():
    slices, labels = series(noise()[:, :19, :23], tilted([20, 10], "xz")), speckled(1, (8, 19, 23))
    write_seg(OUTPUT, labels, STRUCTURES, opened(slices))
    content = highdicom.seg.segread(OUTPUT)
    found = content.get_pixels_by_source_instance([one.SOPInstanceUID for one in slices])
    same(found, np.stack([np.isin(labels, values) for values in STRUCTURES.values()], axis=-1))
    stacked = content.get_volume()
    assert stacked.position == pytest.approx(slices[-1].ImagePositionPatient)
    same(stacked.array[::-1], found)
    assert content.get_segment_numbers(segment_label="vessel", algorithm_type="AUTOMATIC") == [4]
    colour = highdicom.color.CIELabColor.from_dicom_value(content.SegmentSequence[0].RecommendedDisplayCIELabValue)
    assert colour.to_rgb() == (0xE6, 0x9F, 0x00)


@both_writers
def test_the_frames_of_an_enhanced_file_are_referred_to_by_number(writer):
    slices = series(noise(), ImageType=["ORIGINAL", "PRIMARY", "AXIAL"])
    enhanced = highdicom.legacy.LegacyConvertedEnhancedCTImage(slices, uid.generate_uid(), 1, uid.generate_uid(), 1)
    scan = opened([enhanced])
    writer(OUTPUT, HEART, {"heart": [1]}, scan)
    same(read_back(scan)["heart"], HEART)
    groups = enhanced.PerFrameFunctionalGroupsSequence
    heights = [group.PlanePositionSequence[0].ImagePositionPatient[2] for group in groups]
    content = pydicom.dcmread(OUTPUT)
    outlines = content.get("ROIContourSequence") or content.PerFrameFunctionalGroupsSequence
    numbers = {e.value for outline in outlines for e in outline.iterall() if e.keyword == "ReferencedFrameNumber"}
    assert {heights[number - 1] for number in numbers} == {one.ImagePositionPatient[2] for one in slices[1:4]}


def test_a_radiograph_gets_a_segmentation_and_no_structure_set():
    scan = opened([dicoms.radiograph(noise(shape=(20, 24), dtype=np.uint16))])
    write_seg(OUTPUT, FLAT_HEART[None], {"heart": [1]}, scan)
    same(read_back(scan)["heart"][0], FLAT_HEART)
    with pytest.raises(RampError, match="no place in space"):
        write_rtstruct(OUTPUT, FLAT_HEART[None], {"heart": [1]}, scan)


@both_writers
@pytest.mark.parametrize(
    ("labels", "name", "cause"), [(HEART[1:], "heart", "have the shape"), (HEART, "h" * 65, "cannot hold the name")]
)
def test_what_does_not_fit_is_refused_and_leaves_no_file(writer, labels, name, cause):
    with pytest.raises(RampError, match=cause):
        writer(OUTPUT, labels, {name: [1]}, opened(series(noise())))
    assert not OUTPUT.exists()


@needs("dciodvfy")
@pytest.mark.parametrize(("writer", "kind"), [(write_rtstruct, "CT"), (write_seg, "CT"), (write_seg, "DX")])
def test_dciodvfy_finds_no_error(writer, kind):
    scan = opened(series(noise()) if kind == "CT" else [dicoms.radiograph(noise(shape=(20, 24), dtype=np.uint16))])
    writer(OUTPUT, speckled(1, scan.header.grid.shape), STRUCTURES, scan)
    report = subprocess.run(["dciodvfy", OUTPUT], capture_output=True, text=True).stderr.splitlines()
    assert {"RTStructureSet", "Segmentation"} & set(report)
    assert [line for line in report if "Error" in line] == []


@needs("plastimatch")
@pytest.mark.parametrize("rule", [[], ["--xor-contours"]])
def test_plastimatch_fills_the_same_voxels_under_either_rule_for_holes(rule):
    labels = speckled(1)
    write_rtstruct(OUTPUT, labels, STRUCTURES, opened(series(noise())))
    write(Path("ct", OUTPUT), pydicom.dcmread(OUTPUT))
    subprocess.run(["plastimatch", "convert", "--input", "ct", "--output-prefix", "masks", *rule], check=True)
    for name in ("liver", "tumour", "vessel"):
        same(laid_on(sitk.ReadImage(f"masks/{name}.mha"), volume(labels)), np.isin(labels, STRUCTURES[name]))
