"""When an outline counts as changed."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from nnunet_ramp.conversion.drafts.records import is_unchanged
from nnunet_ramp.imaging.grid import Grid
from nnunet_ramp.imaging.mask_placement import cut_out


@given(st.integers(0, 999), st.sampled_from([1, 4]), st.integers(0, 3))
def test_unchanged_means_within_one_voxel_and_on_the_same_thick_slices(seed, thickness, flips):
    random = np.random.default_rng(seed)
    first = np.pad(random.random((3, 4, 4)) < 0.3, 2)
    second = first.copy()
    second[tuple(random.integers(1, 6, (3, flips)))] ^= True
    spacing = (thickness, 1, 1)
    gaps = [ndimage.distance_transform_edt(~a, spacing)[b].max() for a, b in ((first, second), (second, first))]
    grid = Grid(first.shape, np.diag([*spacing, 1.0]))
    assert is_unchanged(cut_out(first), cut_out(second), grid) == (max(gaps) < 1.5)
