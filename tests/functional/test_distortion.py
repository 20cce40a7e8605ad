import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.functional.views import ChannelScales, Movement, smooth_field, student_view
from nnunet_ramp.ingredients.context import Moment
from nnunet_ramp.ingredients.distortion import draw_distortion
from nnunet_ramp.recipe.settings import Distortion
from tests.support.targets import AB, target_of


def moment(seed=0):
    return Moment(0, 0, np.random.default_rng(seed), torch.Generator().manual_seed(seed))


def draw_movement(settings, shape, unmoved, moment):
    drawn = draw_distortion(settings, shape, slice(unmoved, None), moment)
    return Movement.along(smooth_field(drawn.movement * drawn.chosen, shape[2:]))


def distorted(images, settings, mean=0.0, deviation=1.0, masked=False):
    """With the first channel as the only scan."""
    scales = ChannelScales(*(torch.tensor(value).view(1, 1, 1) for value in (mean, deviation, masked)))
    drawn = draw_distortion(settings, images[:, :1].shape, slice(None), moment())
    return student_view(images, [], [], None, drawn, scales)[0]


def test_a_movement_worked_out_by_hand():
    image = torch.arange(1.0, 9).view(1, 1, 2, 4)
    one_row_down_one_column_left = torch.tensor([0.5, -0.25]).view(1, 2, 1, 1).expand(1, 2, 2, 4)
    assert Movement.along(one_row_down_one_column_left).of_values(image)[0, 0].tolist() == [[0, 5, 6, 7], [0, 0, 0, 0]]


def test_a_smooth_field_is_linear_between_its_corners():
    assert smooth_field(torch.tensor([[[[0.0, 4], [2, 6]]]]), (3, 3))[0, 0].tolist() == [
        [0, 2, 4],
        [1, 3, 5],
        [2, 4, 6],
    ]


@given(seed=st.integers(0, 1000), space=st.lists(st.integers(6, 12), min_size=2, max_size=3))
def test_labels_and_what_is_known_stay_on_their_voxels(seed, space):
    # The image shows the state of each voxel: background, structure a, out of b's range, ignored, or background.
    image = torch.randint(5, (2, 1, *space), generator=torch.Generator().manual_seed(seed))
    labels = torch.where(image == 4, 0, image * (image != 2))
    absent = [{"b": sample[0] == 2} for sample in image]
    target = target_of(labels, ["a", "a"], LabelScheme(AB.values, 3), absent=absent)
    movement = draw_movement(Distortion(shift=0.3, bend=0.2), image.shape, 0, moment(seed))
    seen, moved, inside = movement.of_values(image), target.changed(movement.of_values), movement.inside
    assert torch.equal(moved.probabilities[:, :1].bool(), seen == 1)
    assert torch.equal(moved.counted, (seen != 3) & inside)
    assert torch.equal(moved.known[:, 1:], seen == 2)


def test_the_leading_samples_stay_and_thick_slices_move_only_in_their_plane():
    def slices_after(*space):
        image = torch.arange(1, space[0] + 1).view(-1, 1, 1).expand(4, 1, *space)
        movement = draw_movement(Distortion(shift=0.3), image.shape, 1, moment())
        assert movement.origins[0, 0].tolist() == list(range(np.prod(space)))
        assert not movement.inside[1:].all()
        return torch.equal(movement.of_values(image), image * movement.inside)

    assert slices_after(8, 32, 32)
    assert not slices_after(16, 32, 32)


def test_shading_varies_slowly_and_spares_the_labels_of_a_previous_stage():
    only_shading, images = Distortion(min_gamma=1, max_gamma=1, gain=0, noise=0), torch.zeros(200, 2, 64, 64)
    seen = distorted(images, only_shading)
    shading, previous_stage = seen.split(1, 1)
    assert not previous_stage.any()
    # At a corner it is the drawn value itself: N(0, 1) times U(0, 0.7).
    assert shading[:, 0, ::63, ::63].std() == pytest.approx(0.7 / 3**0.5, rel=0.15)
    assert shading.diff().std() < 0.1 * shading.std()


def test_what_lies_outside_the_nonzero_mask_stays_zero():
    images = torch.randn(4, 1, 16, 16, generator=torch.Generator().manual_seed(0)) * (torch.arange(16) < 8)
    in_place = Distortion(shift=0, bend=0)
    assert torch.equal(distorted(images, in_place, masked=True) == 0, images == 0)
    assert distorted(images, in_place).all()


def test_strengths_are_relative_to_the_channels_scale():
    z_scores, in_place = (
        torch.randn(4, 1, 16, 16, generator=torch.Generator().manual_seed(0)),
        Distortion(shift=0, bend=0),
    )
    in_own_units = distorted(0.5 + 0.2 * z_scores, in_place, mean=0.5, deviation=0.2)
    torch.testing.assert_close(in_own_units, 0.5 + 0.2 * distorted(z_scores, in_place), atol=1e-4, rtol=0)
