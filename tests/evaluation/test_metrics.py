import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from medpy.metric import binary
from nnunetv2.evaluation.evaluate_predictions import compute_tp_fp_fn_tn, region_or_label_to_mask
from scipy import ndimage, stats

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.evaluation.metrics.bootstrap import Observation, estimate
from nnunet_ramp.evaluation.metrics.overlap import overlaps
from nnunet_ramp.evaluation.metrics.surface import Distances, distances

seeds = st.integers(0, 2**32 - 1)
shapes = st.sampled_from([(17, 23), (7, 11, 9)])


def blobs(rng, shape):
    field = ndimage.gaussian_filter(rng.normal(size=shape), 1.5)
    return field > np.quantile(field, rng.uniform(0.3, 0.97))


@given(seeds, shapes)
def test_distances_equal_medpys(seed, shape):
    rng = np.random.default_rng(seed)
    prediction, reference, spacing = blobs(rng, shape), blobs(rng, shape), rng.uniform(0.3, 5, len(shape))
    found = distances(prediction, reference, spacing, 2)
    assert found.hd95 == pytest.approx(binary.hd95(prediction, reference, spacing))
    assert found.asd == pytest.approx(binary.asd(prediction, reference, spacing))


def test_surface_dice_of_a_shifted_square():
    reference = np.zeros((12, 12), bool)
    reference[2:6, 2:6] = True
    prediction = np.roll(reference, 1, axis=1)
    # Each outline has 12 pixels. They share 6, and the others are one column or one row from the other outline.
    assert distances(prediction, reference, (1, 1), 0).surface_dice == 0.5
    assert distances(prediction, reference, (1, 1), 1).surface_dice == 1
    assert distances(prediction, reference, (np.float32(0.1),) * 2, 0.1).surface_dice == 1
    # With columns 3 apart and rows 1, only the two inner pixels of one side are near, through their row neighbours.
    assert distances(prediction, reference, (1, 3), 1).surface_dice == pytest.approx(8 / 12)


@given(seeds, shapes)
def test_an_empty_prediction_is_worse_than_any_other(seed, shape):
    rng = np.random.default_rng(seed)
    reference, spacing = blobs(rng, shape), rng.uniform(0.3, 5, len(shape))
    corner = np.zeros(shape, bool)
    corner.flat[0] = True
    empty = distances(np.zeros(shape, bool), reference, spacing, 2)
    for other in (distances(corner, reference, spacing, 2), distances(blobs(rng, shape), reference, spacing, 2)):
        assert empty.hd95 > other.hd95
        assert empty.asd > other.asd
    assert empty.surface_dice == 0


def test_a_spurious_prediction_costs_the_diagonal_and_a_rightly_empty_one_has_no_distance():
    nothing, something = np.zeros((3, 4), bool), np.ones((3, 4), bool)
    assert distances(something, nothing, (1, 1), 2) == Distances(5, 5, 0)
    assert math.isnan(distances(nothing, nothing, (1, 1), 2).hd95)


@given(seeds, shapes)
def test_what_is_predicted_on_ignored_voxels_changes_no_distance(seed, shape):
    rng = np.random.default_rng(seed)
    prediction, reference, ignored, noise = (blobs(rng, shape) for _ in range(4))
    spacing = (1,) * len(shape)
    one = distances(prediction, reference, spacing, 2, ignored)
    other = distances(np.where(ignored, noise, prediction), reference, spacing, 2, ignored)
    assert (one.hd95, one.asd) == pytest.approx((other.hd95, other.asd), nan_ok=True)


def test_the_rim_of_an_ignored_area_is_no_surface():
    reference, prediction, ignored = np.zeros((3, 9, 20), bool)
    ignored[:4] = ignored[5:] = True
    reference[:, 2:10], prediction[:, 4:12] = True, True
    assert distances(prediction, reference, (1, 1), 1, ignored) == Distances(2, 2, 0)


@given(seeds)
def test_counts_equal_nnunets_with_regions_and_the_ignore_label(seed):
    rng = np.random.default_rng(seed)
    scheme = LabelScheme({"whole": (1, 2, 3), "core": (2, 3), "centre": (3,)}, ignore=4)
    prediction, reference = (rng.integers(0, top, (3, 5, 4), np.uint8) for top in (4, 5))
    for name, found in overlaps(prediction, reference, scheme).items():
        masks = (region_or_label_to_mask(labels, scheme.values[name]) for labels in (reference, prediction))
        assert (found.tp, found.fp, found.fn, found.tn) == compute_tp_fp_fn_tn(*masks, reference == 4)


def observations(values, patients=None, structure="liver"):
    patients = range(len(values)) if patients is None else patients
    return [
        Observation(v, f"{structure}{i}", p, structure) for i, (v, p) in enumerate(zip(values, patients, strict=True))
    ]


def test_the_interval_is_scipys_percentile_bootstrap():
    values = np.random.default_rng(1).beta(5, 2, 40)
    found = estimate(observations(values))
    expected = stats.bootstrap((values,), np.mean, method="percentile", random_state=0).confidence_interval
    assert (found.mean, found.cases) == (pytest.approx(values.mean()), 40)
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=0.004)


@given(st.lists(st.floats(0, 1), min_size=3, max_size=12))
def test_more_scans_of_the_same_patients_do_not_narrow_the_interval(values):
    once = estimate(observations(values))
    fourfold = estimate(observations(values * 4, [*range(len(values))] * 4))
    assert (fourfold.low, fourfold.high, fourfold.patients) == pytest.approx((once.low, once.high, len(values)))
    assert min(values) - 1e-9 <= once.low <= once.high <= max(values) + 1e-9


def test_structures_weigh_alike_and_two_patients_give_no_interval():
    found = estimate([*observations([1, 1, 1, math.nan]), *observations([0, 0], [7, 8], "tumour")])
    assert (found.mean, found.cases) == (0.5, 5)
    assert math.isnan(found.low)
