import gzip
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from scipy import ndimage

from nnunet_ramp.annotation.table import SliceRange
from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.dicom.outline_files import item
from nnunet_ramp.imaging.dicom.series import read, read_header
from tests.support import dicoms
from tests.support.dicoms import (
    NAMED,
    WITH_MASK,
    moved,
    segmentation,
    series,
    structure_set,
    write,
    write_series,
)
from tests.support.scan_files import (
    HEART,
    LUNG,
    SHAPE,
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
RADIUS = 7.2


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


def ball_in(slices):
    """The pixels of the slices that lie within RADIUS of a point, and the point."""
    origins = np.array([content.ImagePositionPatient for content in slices], float)
    axes = np.reshape(np.array(slices[0].ImageOrientationPatient, float), (2, 3))[::-1]
    steps = axes * np.array(slices[0].PixelSpacing, float)[:, None]
    points = origins[:, None, None] + np.moveaxis(np.mgrid[: slices[0].Rows, : slices[0].Columns], 0, -1) @ steps
    centre = points.mean(axis=(0, 1, 2))
    return np.linalg.norm(points - centre, axis=-1) < RADIUS, centre


GEOMETRIES = {
    "tilted gantry": (2 * np.arange(12), (0, 0.35)),
    "uneven gaps": ([0, 1.5, 3, 4.5, 6, 7.5, 9, 10.5, 13.5, 16.5, 19.5, 22.5], (0, 0)),
    "tilted gantry, resampled": ([0, 3, 6, 9, 10.5, 12, 13.5, 15, 16.5, 18, 21, 24], (0.1, -0.3)),
}


@pytest.mark.parametrize("outline", ["contours", "segmentation", "mask as ITK reads the series", "flipped mask"])
@pytest.mark.parametrize("note", GEOMETRIES)
def test_a_tilted_or_uneven_series_is_resampled_with_its_outlines(note, outline):
    slices = moved(series(noise(shape=(12, 30, 34)), tilted(15)), *GEOMETRIES[note])
    ball, centre = ball_in(slices)
    for content, plane in zip(slices, ball, strict=True):
        content.set_pixel_data(200 * plane.astype(np.int16), "MONOCHROME2", 16, generate_instance_uid=False)
    write_series("1/ct", slices)
    if outline == "contours":
        content = structure_set({"heart": []})
        content.ROIContourSequence[0].ContourSequence = [*circles_around(centre, slices)]
        write("1/labels.dcm", content)
    elif outline == "segmentation":
        write("1/labels.dcm", segmentation(slices, {"heart": ball}))
    else:
        mask = sitk.GetImageFromArray(ball.astype(np.uint8))
        mask.CopyInformation(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames("1/ct")))
        save("1/heart.nii.gz", sitk.DICOMOrient(mask, "RAI") if outline == "flipped mask" else mask)
    result = converted(WITH_MASK if "mask" in outline else NAMED)
    image, marked, bright = stored(result), labels(result) > 0, pixels(result) > 100
    # Labels come from the nearest slice, which moves them by up to half a slice of the grid.
    for found, limit in ((marked, 0.75), (pixels(result), 0.25)):
        middle = image.TransformContinuousIndexToPhysicalPoint(ndimage.center_of_mass(found)[::-1])
        assert np.linalg.norm(middle - centre) < limit
    assert marked.sum() * np.prod(image.GetSpacing()) == pytest.approx(4 / 3 * np.pi * RADIUS**3, rel=0.06)
    assert 2 * (marked & bright).sum() / (marked.sum() + bright.sum()) > 0.92
    same(read_header(Path("1/ct")).slices.from_grid(marked), ball)
    assert note in result.summary


def circles_around(centre, slices):
    axes = np.reshape(np.array(slices[0].ImageOrientationPatient, float), (2, 3))
    normal, turns = np.cross(*axes), np.linspace(0, 2 * np.pi, 720, endpoint=False)
    for content in slices:
        depth = (np.array(content.ImagePositionPatient, float) - centre) @ normal
        if abs(depth) < RADIUS:
            points = (
                centre + depth * normal + np.sqrt(RADIUS**2 - depth**2) * np.c_[np.cos(turns), np.sin(turns)] @ axes
            )
            yield item(ContourGeometricType="CLOSED_PLANAR", ContourData=points.round(5).ravel().tolist())


def test_a_mask_on_a_grid_of_its_own_is_placed_on_a_tilted_series_by_position():
    write_series("1/ct", moved(series(noise()), 3 * np.arange(8), (0, 1.1 / 3)))
    save("1/heart.nii.gz", np.pad(LUNG, ((0, 0), (0, 2), (0, 0))))
    same(labels(converted(WITH_MASK)), np.pad(LUNG, ((0, 0), (0, 7), (0, 0))))


@pytest.mark.parametrize(
    ("lost", "numbers", "cause"),
    [
        ([1], "kept", "has missing slices: 4 mm"),
        ([4], "renewed", "has missing slices: 4 mm"),
        ([2, 4], "kept", "has missing slices: 4 mm"),
        ([6], "kept", "has missing slices: 4 mm"),
        ([], "removed", "no InstanceNumbers"),
    ],
)
def test_a_lost_slice_is_not_taken_for_uneven_gaps(lost, numbers, cause):
    slices = moved(series(noise(shape=(11, 20, 24))), [0, 2, 4, 6, 8, 10, 12, 14, 18, 22, 26])
    slices = [content for index, content in enumerate(slices) if index not in lost]
    for number, content in enumerate(slices if numbers != "kept" else [], 1):
        content.InstanceNumber = number if numbers == "renewed" else None
    write_series("ct", slices)
    with pytest.raises(RampError, match=cause):
        read_header(Path("ct"))


@pytest.mark.parametrize(
    "picture",
    [
        series(noise(shape=(1, 30, 30)), tilted(90), ImageType=["DERIVED", "SECONDARY", "LOCALIZER"])[0],
        series(noise(shape=(1, 20, 24)), origin=(0, 0, 0), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[0],
        series(noise(shape=(1, 20, 24)), tilted(90))[0],
        dicoms.radiograph(noise(shape=(30, 30), dtype=np.uint16)),
    ],
)
def test_a_localiser_within_a_series_is_left_out(ct, picture):
    picture.SeriesInstanceUID = ct[0].SeriesInstanceUID
    write("1/ct/0.dcm", picture)
    result = converted(WITH_MASK)
    same(pixels(result), noise())
    same(labels(result), HEART)
    assert "localiser" in result.summary


def test_two_stacks_that_cross_are_an_error(ct):
    write_series("1/ct", series(noise()[:5], tilted(90), SeriesInstanceUID=ct[0].SeriesInstanceUID), "b")
    assert "differ in size, direction" in refusal(WITH_MASK)


def ranged(slices, cell):
    write_series("2/ct", slices)
    Path("presence.csv").write_text(f"case,heart\n2,{cell}\n")
    return {"body": WITH_MASK, "top": 'presence = "presence.csv"'}


def test_a_slice_range_on_a_series_without_its_first_slices_is_an_error(ct):
    assert "InstanceNumbers 3 to 8" in refusal(**ranged(series(noise(1))[2:], "3..5"))


def test_a_slice_range_follows_an_uneven_series_onto_its_grid(ct):
    result = converted(**ranged(moved(series(noise(1)), [0, 1, 2, 3, 6, 9, 12, 15]), "5..6"))
    assert result.table.cases["a_2"].presence == {"heart": SliceRange(axis=0, start=5, stop=11)}


def test_importing_the_reader_leaves_pydicom_as_it_was():
    script = """
import pydicom
state = lambda: (
    pydicom.config.settings.reading_validation_mode,
    pydicom.pixels.get_decoder(pydicom.uid.JPEGLossless).available_plugins,
)
before = state()
import nnunet_ramp.imaging.formats.readers
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_invalid_identifier_is_quoted_in_no_warning_and_the_callers_validation_stays():
    with pydicom.config.disable_value_validation():
        write_series("ct", series(noise(), FrameOfReferenceUID="1.02.SECRET"))
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        assert {raster.grid.shape for raster in pool.map(read, [Path("ct")] * 8)} == {SHAPE}
    with pytest.warns(UserWarning, match="SECRET"):
        pydicom.dcmread("ct/IM0.dcm").get("FrameOfReferenceUID")
