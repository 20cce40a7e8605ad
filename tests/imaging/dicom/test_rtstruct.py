from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ramp.imaging.dicom.rtstruct import StructureSet
from nnunet_ramp.imaging.dicom.series import read_header
from nnunet_ramp.imaging.formats.readers import open_segments
from nnunet_ramp.imaging.grid import Grid, Header, affine_from
from tests.support.dicoms import NAMED, UNEVEN, moved, rectangle, series, speckled, structure_set, write, write_series
from tests.support.scan_files import (
    ORIGIN,
    SHAPE,
    SPACING,
    box,
    converted,
    labels,
    laid_on,
    noise,
    refusal,
    same,
    save,
    stored,
    tilted,
    volume,
)

pytestmark = pytest.mark.usefixtures("user_folder")

SQUARE = [rectangle(2, (3, 9), (4, 10))]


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


def test_contours_on_every_other_slice_are_not_taken_for_the_whole(ct):
    write("1/labels.dcm", structure_set({"Heart": [rectangle(index, (3, 9), (4, 10)) for index in (0, 2, 4, 6)]}))
    assert "one slice in 2" in refusal(NAMED)


def drawn(path="1/labels.dcm", index=0):
    header = read_header(Path("1/ct"))
    return header.slices.from_grid(open_segments(Path(path)).draw(index, header).voxels)


def of_types(outlines, kinds):
    content = structure_set({"Heart": outlines})
    with pydicom.config.disable_value_validation():
        for contour, kind in zip(content.ROIContourSequence[0].ContourSequence, kinds, strict=True):
            contour.add_new("ContourGeometricType", "CS", kind)
    write("1/labels.dcm", content)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("seed", [0, 1, 3, 5, 6])
def test_what_rt_utils_writes_is_the_mask_that_it_was_given(seed):
    rt_utils = pytest.importorskip("rt_utils")
    random = np.random.default_rng(seed)
    spacing = (0.810547, 0.810547 if seed & 1 else 1.3, 2.5)
    direction, origin = tilted(random.uniform(-180, 180, 3), "xyz"), random.uniform(-400, 400, 3)
    slices = series(noise(), direction, spacing, origin, SeriesDate="20200101", SeriesTime="120000")
    write_series("1/ct", moved(slices, UNEVEN if seed & 2 else 2.5 * np.arange(8), (0, 0.3 if seed & 4 else 0)))
    masks = [np.isin(speckled(seed), values) for values in ([1, 2], [2], [1, 2, 3])]
    builder = rt_utils.RTStructBuilder.create_new("1/ct")
    # It checks a mask's columns against the first axis, and traces its rows along that.
    builder.validate_mask = np.any
    for mask in masks:
        builder.add_roi(np.moveaxis(mask, 0, -1), approximate_contours=seed % 3 > 0)
    builder.save("1/labels.dcm")
    for index, mask in enumerate(masks):
        same(drawn(index=index), mask)


@pytest.mark.parametrize("decimals", [1, 4])
def test_contours_through_pixel_centres_keep_their_border_whoever_rounded_them(decimals):
    write_series("1/ct", series(noise(), tilted(10, "z")))
    content = structure_set({"Heart": [[(3, 2, 4), (11, 2, 4), (11, 8, 4), (3, 8, 4)]]}, tilted(10, "z"))
    contour = content.ROIContourSequence[0].ContourSequence[0]
    contour.ContourData = np.round(np.array(contour.ContourData, float), decimals).tolist()
    write("1/labels.dcm", content)
    same(drawn(), box((4, 5), (2, 9), (3, 12)))


def test_interpolated_contours_and_stray_points_belong_to_the_structure(ct):
    squares = [rectangle(index, (3, 9), (4, 10)) for index in (1, 2, 3, 4)]
    outlines = [*squares[:3], [*squares[3], squares[3][0]], [(15, 12, 5)], [(15, 12, 6), (16, 12, 6)]]
    of_types(
        outlines, ["CLOSED_PLANAR", "INTERPOLATED_PLANAR", "CLOSED_PLANAR", "OPEN_PLANAR", "POINT", "CLOSED_PLANAR"]
    )
    same(drawn(), box((1, 5), (3, 9), (4, 10)) | box((5, 7), (12, 13), (15, 16)) | box((6, 7), (12, 13), (16, 17)))


@pytest.mark.parametrize(("kind", "rule"), [("CLOSED_PLANAR", np.logical_or), ("CLOSEDPLANAR_XOR", np.logical_xor)])
def test_overlapping_contours_cancel_only_if_they_say_so(ct, kind, rule):
    of_types([*SQUARE, rectangle(2, (6, 12), (7, 15))], [kind, kind])
    same(drawn(), rule(box((2, 3), (3, 9), (4, 10)), box((2, 3), (6, 12), (7, 15))))


@pytest.mark.parametrize(
    ("outlines", "kinds", "cause"),
    [
        ([*SQUARE, rectangle(3, (3, 9), (4, 10))], ["CLOSED_PLANAR", "OPEN_PLANAR"], "of the type OPEN_PLANAR"),
        ([[(4, 4, 4)]], ["POINT"], "yield no voxel"),
    ],
)
def test_contours_that_outline_no_area_are_an_error(ct, outlines, kinds, cause):
    of_types(outlines, kinds)
    assert cause in refusal(NAMED)
