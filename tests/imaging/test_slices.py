import json

import numpy as np
import pytest

from nnunet_ramp.imaging.slices import Slices, normal_of
from tests.support.scan_files import same, tilted


def random_slices(seed):
    """Two runs of different gaps, tilted at random."""
    random = np.random.default_rng(seed)
    steps = tilted(random.uniform(-180, 180, 3), "xyz")[:2] * random.uniform(0.4, 2, (2, 1))
    gaps = np.repeat(random.choice([0.625, 1.25, 2, 2.5, 3, 5], 2), random.integers(2, 7, 2))
    along = normal_of(steps) + random.uniform(-0.4, 0.4, 2) @ steps
    return Slices(random.uniform(-200, 200, 3) + np.r_[0, gaps.cumsum()][:, None] * along, steps, (9, 11))


@pytest.mark.parametrize("seed", range(25))
def test_labels_come_back_from_the_grid_as_they_were(seed):
    slices = random_slices(seed)
    labels = np.random.default_rng(seed).integers(0, 5, slices.shape)
    stored = Slices.from_json(json.loads(json.dumps(slices.as_json())))
    same(stored.from_grid(slices.labels_on_grid(labels)), labels)


@pytest.mark.parametrize("seed", range(25))
def test_the_grid_is_rectangular_and_a_ramp_in_space_stays_that_ramp(seed):
    slices, slope = random_slices(seed), np.array([3.0, -2, 5])
    grid = slices.grid
    np.testing.assert_allclose(grid.direction.T @ grid.direction, np.eye(3), atol=1e-9)
    pixels = np.moveaxis(np.mgrid[:9, :11], 0, -1) @ slices.steps
    ramp = slices.image_on_grid((slices.origins[:, None, None] + pixels) @ slope)
    expected = (np.moveaxis(np.indices(grid.shape), 0, -1) @ grid.affine[:3, :3].T + grid.origin) @ slope
    # Only voxels that lie well within both slices beside them are determined.
    inner = slices.image_on_grid(np.pad(np.ones((slices.shape[0], 7, 9)), ((0, 0), (1, 1), (1, 1))))[:-1] > 0.999
    assert inner.mean() > 0.02
    np.testing.assert_allclose(ramp[:-1][inner], expected[:-1][inner], atol=0.05)


def test_positions_rounded_to_one_decimal_are_not_resampled():
    origins = (np.arange(40)[:, None] * [0.001, 0, 0.625]).round(1)
    assert not Slices(origins, np.array([[0, 1.0, 0], [1, 0, 0]]), (9, 11)).is_resampled


def test_a_sliver_between_two_blocks_does_not_set_the_spacing():
    origins = np.array([0, 4, 8, 12, 12.1, 20.1, 28.1])[:, None] * [0, 0, 1]
    assert Slices(origins, np.array([[0, 1.0, 0], [1, 0, 0]]), (9, 11)).grid.spacing[0] == 2
