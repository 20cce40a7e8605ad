import gzip
import shutil
from pathlib import Path

import highdicom
import imagecodecs
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from nnunet_ramp.annotation.table import SliceRange
from nnunet_ramp.imaging.dicom.rtstruct import StructureSet
from nnunet_ramp.imaging.grid import Grid, Header, affine_from
from tests.support import dicoms
from tests.support.dicoms import rectangle, segmentation, series, structure_set, write, write_series
from tests.support.scan_files import (
    FLAT_HEART,
    HEART,
    LUNG,
    ORIGIN,
    SHAPE,
    SPACING,
    box,
    contents,
    converted,
    labels,
    laid_on,
    noise,
    pixels,
    refusal,
    same,
    save,
    stored,
    tilted,
    volume,
)

pytestmark = pytest.mark.usefixtures("user_folder")

WITH_MASK = 'images = "{case}/ct"\nmasks = { heart = "{case}/heart.nii.gz" }'
NAMED = 'images = "{case}/ct"\nlabels = "{case}/labels.dcm"\n'
SQUARE = [rectangle(2, (3, 9), (4, 10))]


@pytest.fixture
def ct():
    save("1/heart.nii.gz", HEART)
    return write_series("1/ct", series(noise()))


def test_a_series_is_sorted_rescaled_and_placed():
    write_series("1/ct", series(noise(dtype=np.uint16), tilted(20), RescaleSlope=2.5, RescaleIntercept=-1024), "")
    write("1/ct/RS", structure_set({}))
    shutil.copy("1/ct/IM3", "1/ct/IM3 (copy)")
    for clutter in ("Thumbs.db", ".DS_Store", "._IM1", "notes.txt"):
        Path("1/ct", clutter).write_text("not an image")
    save("1/heart.nii.gz", volume(HEART, tilted(20)))
    result = converted(WITH_MASK)
    same(pixels(result), noise() * 2.5 - 1024)
    same(labels(result), HEART)
    same(laid_on(stored(result, channel=0), volume(HEART, tilted(20))), noise() * 2.5 - 1024)


def test_a_rescale_past_sixteen_bits_does_not_wrap():
    write_series("1/ct", series(noise(dtype=np.uint16) * 600, RescaleSlope=1, RescaleIntercept=-1024))
    save("1/heart.nii.gz", HEART)
    same(pixels(converted(WITH_MASK)), noise(dtype=int) * 600 - 1024)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_compressed_series_are_read(syntax):
    values = (noise() - 50) * 20
    slices = series(values)
    for content, plane in zip(slices, values, strict=True):
        if syntax == uid.RLELossless:
            content.compress(syntax)
        elif syntax == uid.JPEG2000Lossless:
            dicoms.encapsulate(content, imagecodecs.jpeg2k_encode(plane, codecformat="j2k", reversible=True), syntax)
        elif syntax == uid.JPEGLSLossless:
            dicoms.encapsulate(content, imagecodecs.jpegls_encode(plane.view(np.uint16)), syntax)
        else:
            dicoms.encapsulate(content, imagecodecs.ljpeg_encode(plane.view(np.uint16), bitspersample=16), syntax)
    write_series("1/ct", slices)
    save("1/heart.nii.gz", HEART)
    same(pixels(converted(WITH_MASK)), values)


def test_an_enhanced_multi_frame_file_is_a_volume():
    slices = series(noise(), RescaleSlope=1, RescaleIntercept=-1000, ImageType=["ORIGINAL", "PRIMARY", "AXIAL"])
    write(
        "1/ct/all.dcm",
        highdicom.legacy.LegacyConvertedEnhancedCTImage(slices, uid.generate_uid(), 1, uid.generate_uid(), 1),
    )
    save("1/heart.nii.gz", HEART)
    result = converted(WITH_MASK)
    same(pixels(result), noise() - 1000)
    same(labels(result), HEART)


def test_a_monochrome1_radiograph_is_inverted_and_keeps_its_spacing():
    plane = noise(shape=(20, 24), dtype=np.uint16) * 40
    write("1.dcm", dicoms.radiograph(plane, PhotometricInterpretation="MONOCHROME1", PixelSpacing=[0.2, 0.1]))
    save("1.png", FLAT_HEART)
    result = converted('images = "{case}.dcm"\nmasks = { heart = "{case}.png" }')
    same(pixels(result), 4095 - plane)
    same(labels(result), FLAT_HEART)
    assert result.table.cases["a_1"].spacing == (0.2, 0.1)


def test_two_series_in_a_folder_are_an_error(ct):
    write_series("1/ct", series(noise()[:3]), "b")
    assert "2 DICOM series" in refusal(WITH_MASK)


def test_a_pattern_for_the_slices_of_a_series_is_one_fault(ct):
    assert refusal(WITH_MASK.replace("/ct", "/ct/*.dcm")).count("end it at the folder") == 1


def test_a_missing_slice_is_an_error(ct):
    shutil.rmtree("1/ct")
    write_series("1/ct", ct[:3] + ct[4:])
    assert "missing slices" in refusal(WITH_MASK)


def test_two_phases_in_a_series_are_an_error(ct):
    write_series("1/ct", series(noise(), SeriesInstanceUID=ct[0].SeriesInstanceUID), "b")
    assert "is 4D" in refusal(WITH_MASK)


@pytest.mark.parametrize("length", [0, 100, 200, 500, -1100, -100])
def test_a_truncated_last_slice_is_never_dropped(ct, length):
    shutil.rmtree("1/ct")
    write_series("1/ct", ct[:-1])
    write("1/ct/last.dcm", ct[-1])
    Path("1/ct/last.dcm").write_bytes(Path("1/ct/last.dcm").read_bytes()[:length])
    assert "last.dcm" in refusal(WITH_MASK)


@pytest.mark.parametrize("direction", [None, tilted([25, 15], "xz")])
def test_contours_with_holes_and_islands_are_filled_exactly(direction):
    write_series("1/ct", series(noise(), direction))
    rings = [rectangle(2, (2, 16), (3, 20)), rectangle(2, (5, 12), (6, 15)), rectangle(2, (7, 9), (8, 11))]
    regions = {"BODY": [], "Heart": [*rings, rectangle(5, (1, 4), (0, 24))], "Iso": [[(1, 1, 1)]]}
    write("1/labels.dcm", structure_set(regions, direction))
    expected = box((2, 3), (2, 16), (3, 20)) - box((2, 3), (5, 12), (6, 15)) + box((2, 3), (7, 9), (8, 11))
    result = converted(NAMED + 'map = { heart = "Heart" }')
    same(labels(result), expected + box((5, 6), (1, 4), (0, 24)))
    assert "left out: BODY, Iso" in result.summary


@given(st.lists(st.floats(-180, 180), min_size=3, max_size=3), st.floats(6, 14), st.floats(6, 12), st.floats(1.5, 5.5))
def test_a_contour_holds_the_pixels_whose_centres_it_encloses(angles, x, y, radius):
    direction, turns = tilted(angles, "xyz"), np.linspace(0, 2 * np.pi, 100, endpoint=False)
    circle = [(x + radius * np.cos(turn), y + radius * np.sin(turn), 4) for turn in turns]
    grid = Grid(SHAPE, affine_from((direction * SPACING).T[::-1], ORIGIN), located=True)
    drawn = StructureSet(structure_set({"ball": [circle]}, direction)).draw(0, Header(grid, np.dtype(int))).voxels
    distance = np.hypot(*(np.mgrid[:20, :24] - np.reshape([y, x], (2, 1, 1))))
    clear = abs(distance - radius) > 0.01
    same(drawn[4][clear], (distance < radius)[clear])
    assert drawn.sum() == drawn[4].sum()


def test_contours_find_their_slices_in_a_permuted_nifti():
    save("1/ct.nii.gz", sitk.DICOMOrient(volume(noise()), "SAR"))
    write("1/labels.dcm", structure_set({"Heart": SQUARE}))
    result = converted(NAMED.replace("/ct", "/ct.nii.gz"))
    same(laid_on(stored(result), volume(noise())), box((2, 3), (3, 9), (4, 10)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (structure_set({"Heart": SQUARE}, frame="1.2.3"), "another frame of reference"),
        (structure_set({"Heart": [*SQUARE, rectangle(9, (3, 9), (4, 10))]}), "outside the image"),
        (structure_set({"Heart": [rectangle(2.5, (3, 9), (4, 10))]}), "off the image's slices"),
        (structure_set({"Heart": [rectangle(2, (3.6, 4.2), (4, 10))]}), "yield no voxel"),
        (structure_set({"Heart": []}), "heart: a_1"),
        (structure_set({"Hearts": SQUARE, "Lung_L": SQUARE}), "They have: 'Hearts', 'Lung_L'"),
        (structure_set({"HEART": SQUARE, "heart": SQUARE}), "Map the exact one"),
    ],
)
def test_a_structure_set_that_does_not_fit_is_an_error(ct, content, cause):
    write("1/labels.dcm", content)
    message = refusal(NAMED + 'map = { heart = "Heart" }')
    assert cause in message
    assert "SECRET" not in message


def test_a_truncated_structure_set_is_an_error(ct):
    write("1/labels.dcm", structure_set({"Heart": [rectangle(index, (3, 9), (4, 10)) for index in range(7)]}))
    whole = Path("1/labels.dcm").read_bytes()
    for cut in range(8, 600, 37):
        Path("1/labels.dcm").write_bytes(whole[:-cut])
        assert "truncated" in refusal(NAMED)


def test_names_match_across_spellings_but_never_loosely():
    for case, name in enumerate(["lung r", "RIGHT-LUNG", "Lung_L"]):
        write_series(f"{case}/ct", series(noise(case)))
        write(f"{case}/labels.dcm", structure_set({name: SQUARE}))
    result = converted(NAMED + 'map = { right_lung = ["Lung_R", "Right Lung"] }', ["right_lung"])
    assert [record.annotated for record in result.table.cases.values()] == [("right_lung",), ("right_lung",), ()]
    assert not labels(result, "a_2").any()
    assert "left out: Lung_L" in result.summary


def test_half_of_a_structure_of_two_names_is_not_taken_for_the_whole():
    for case, regions in (
        ("1", {"Lung_L": SQUARE, "Lung_R": [rectangle(5, (3, 9), (4, 10))]}),
        ("2", {"Lung_L": SQUARE}),
    ):
        write_series(f"{case}/ct", series(noise(int(case))))
        write(f"{case}/labels.dcm", structure_set(regions))
    body = NAMED + 'map = { lungs = ["Lung_L", "Lung_R"] }'
    assert "lungs: a_2" in refusal(body, ["lungs"])
    assert "lungs: a_2" in refusal(body + '\nempty = "absent"', ["lungs"])
    result = converted(body + '\nempty = "unknown"', ["lungs"])
    assert (labels(result).sum(), labels(result, "a_2").sum()) == (72, 0)
    assert result.table.cases["a_2"].annotated == ()


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_segmentation_without_its_empty_frames_is_placed(kind):
    # 19 x 23 bits do not fill their last byte.
    heart, lung = (HEART | box((6, 7), (0, 2), (0, 2)))[:, :19, :23], LUNG[:, :19, :23]
    slices = write_series("1/ct", series(noise()[:, :19, :23], tilted(15)))
    content = segmentation(slices, {"Left lung": lung, "heart": heart}, kind)
    assert content.NumberOfFrames <= 8
    write("1/labels.dcm", content)
    same(labels(converted(NAMED, ["heart", "left_lung"])), heart + 2 * lung)


def test_a_segmentation_of_one_segment_serves_as_a_mask(ct):
    write("1/heart.dcm", segmentation(ct, {"Segment 1": HEART}))
    same(labels(converted(WITH_MASK.replace(".nii.gz", ".dcm"))), HEART)


def test_a_slice_range_counts_in_instance_number_order():
    slices = series(noise())
    for content in slices:
        content.InstanceNumber = 9 - content.InstanceNumber
    write_series("2/ct", slices)
    write_series("1/ct", series(noise(1)))
    save("1/heart.nii.gz", HEART)
    Path("presence.csv").write_text("case,heart\n2,1..3\n")
    result = converted(WITH_MASK, top='presence = "presence.csv"')
    assert result.table.cases["a_2"].presence == {"heart": SliceRange(axis=0, start=5, stop=8, from_end=True)}


def test_patients_are_grouped_by_id_and_no_identifier_is_written(workspace):
    for case, patient in enumerate([dicoms.PATIENT_ID, "SECRET-2", dicoms.PATIENT_ID, "", ""]):
        write_series(f"{case}/ct", series(noise(case), PatientID=patient))
        save(f"{case}/heart.nii.gz", HEART)
    result = converted(WITH_MASK, channels=["CT"])
    assert [record.patient for record in result.table.cases.values()] == [1, None, 1, None, None]
    assert ["a_0", "a_2"] in [split["val"] for split in result.splits]
    for path, content in contents(workspace).items():
        text = (gzip.decompress(content) if path.suffix == ".gz" else content).lower()
        assert b"secret" not in text
        assert dicoms.FRAME.encode() not in text


def test_patients_in_the_pattern_overrule_an_anonymisers_placeholder():
    for case, patient in enumerate("ppq"):
        write_series(f"{patient}/{case}/ct", series(noise(case), PatientID="anonymous"))
        save(f"{patient}/{case}/heart.nii.gz", HEART)
    result = converted(WITH_MASK.replace("{case}", "{patient}/{case}"))
    assert [record.patient for record in result.table.cases.values()] == [1, 1, None]


def test_one_patient_under_another_name_in_each_source_stays_in_one_fold():
    for seed, (folder, patient) in enumerate({"a/p/1": "X", "a/q/2": "Y", "b/r/3": "X"}.items()):
        write_series(f"{folder}/ct", series(noise(seed), PatientID=patient))
        save(f"{folder}/heart.nii.gz", HEART)
    first, second = (WITH_MASK.replace("{case}", source + "/{patient}/{case}") for source in "ab")
    result = converted(f"{first}\n[sources.b]\n{second}")
    assert sorted(split["val"] for split in result.splits) == [["a_1", "b_3"], ["a_2"]]


def test_contours_on_every_other_slice_are_not_taken_for_the_whole(ct):
    write("1/labels.dcm", structure_set({"Heart": [rectangle(index, (3, 9), (4, 10)) for index in (0, 2, 4, 6)]}))
    assert "one slice in 2" in refusal(NAMED)


def test_the_spacing_setting_is_for_files_that_give_none():
    for case, spacing in enumerate(([0.2, 0.1], None, [0, 0])):
        write(f"{case}.dcm", dicoms.radiograph(noise(case, (20, 24), np.uint16), PixelSpacing=spacing))
        save(f"{case}.png", FLAT_HEART)
    result = converted('images = "{case}.dcm"\nmasks = { heart = "{case}.png" }\nspacing = [0.5, 0.5]')
    assert [record.spacing for record in result.table.cases.values()] == [(0.2, 0.1), (0.5, 0.5), (0.5, 0.5)]
    assert "in place of `spacing`: a_0" in result.summary
