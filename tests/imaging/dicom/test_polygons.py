import numpy as np
import pytest
from skimage.draw import polygon2mask

from nnunet_ramp.imaging.dicom.polygons import fill, trace
from tests.support.dicoms import speckled
from tests.support.scan_files import box, same

SHAPE = (20, 24)


def around(rows, columns):
    (top, bottom), (left, right) = rows, columns
    return np.array([(top, left), (top, right), (bottom, right), (bottom, left)]) - 0.5


def pixels(*sides):
    return box(*sides, shape=SHAPE) > 0


OUTER, HOLE, ISLAND, CROSSING = ((2, 16), (3, 20)), ((5, 12), (6, 15)), ((7, 9), (8, 11)), ((10, 18), (12, 23))


@pytest.mark.parametrize("seed", range(20))
def test_any_polygon_is_filled_as_scikit_image_fills_it(seed):
    points = np.random.default_rng(seed).uniform(-6, 28, (3 + seed, 2))
    same(fill([points], SHAPE), polygon2mask(SHAPE, points))


@pytest.mark.parametrize("seed", range(30))
def test_traced_contours_enclose_the_masks_pixels_once_each(seed):
    mask = np.isin(speckled(seed, (1, *SHAPE))[0], [1, 2])
    contours = trace(mask)
    same(fill(contours, SHAPE), mask)
    same(sum(polygon2mask(SHAPE, points).astype(int) for points in contours), mask)


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ([OUTER, CROSSING], pixels(*OUTER) | pixels(*CROSSING)),
        ([OUTER, OUTER], pixels(*OUTER)),
        ([HOLE, OUTER, HOLE, OUTER], pixels(*OUTER) & ~pixels(*HOLE)),
        ([ISLAND, OUTER, HOLE], pixels(*OUTER) & ~pixels(*HOLE) | pixels(*ISLAND)),
        ([OUTER, HOLE, CROSSING], pixels(*OUTER) & ~pixels(*HOLE) | pixels(*CROSSING)),
        ([OUTER, ((2, 6), (3, 9))], pixels(*OUTER) & ~pixels((2, 6), (3, 9))),
        ([OUTER, ((2.1, 15.9), (3.1, 19.9))], pixels((0, 0))),
    ],
)
def test_contours_add_up_and_only_one_inside_another_is_a_hole(boxes, expected):
    same(fill([around(*sides) for sides in boxes], SHAPE), expected)


def test_a_contour_that_is_repeated_backwards_or_rounded_otherwise_is_no_hole():
    turns = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    circle = 10.2 + 7.3 * np.c_[np.cos(turns), np.sin(turns)]
    for again in (np.roll(circle, 7, axis=0)[::-1], circle.round(2)):
        same(fill([circle, again], SHAPE), fill([circle], SHAPE) | fill([again], SHAPE))


def test_exclusive_contours_cancel_where_they_overlap():
    same(fill([around(*OUTER), around(*CROSSING)], SHAPE, exclusive=True), pixels(*OUTER) ^ pixels(*CROSSING))


def test_one_or_two_points_mark_the_pixels_under_them():
    specks = [np.array([(1.3, 2.2)]), np.array([(18.2, 4.3), (17.8, 7.7)]), np.array([(8.2, 8.3)])]
    same(fill([around(*OUTER), *specks], SHAPE), pixels(*OUTER) | pixels((1, 2), (2, 3)) | pixels((18, 19), (4, 9)))
