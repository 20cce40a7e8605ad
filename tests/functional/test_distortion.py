import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ramp.functional.target import exclusive_target
from nnunet_ramp.functional.views import Movement, smooth_field, student_view
from nnunet_ramp.ingredients.context import Moment
from nnunet_ramp.ingredients.distortion import draw_distortion
from nnunet_ramp.recipe.settings import Distortion


def moment(seed=0):
    return Moment(0, 0, np.random.default_rng(seed), torch.Generator().manual_seed(seed))


def draw_movement(settings, shape, unmoved, moment):
    return Movement.along(smooth_field(draw_distortion(settings, shape, unmoved, moment).movement, shape[2:]))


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
    # The image shows the state of each voxel: background, structure 1 or 2, ignored, or 2 not known.
    image = torch.randint(5, (2, 1, *space), generator=torch.Generator().manual_seed(seed))
    known = torch.cat([torch.ones_like(image, dtype=torch.bool), image != 4], 1)
    target = exclusive_target(image % 4, None, known, ignore=3)
    movement = draw_movement(Distortion(shift=0.3, bend=0.2), image.shape, 0, moment(seed))
    seen, moved, inside = movement.of_values(image), movement.of_target(target), movement.inside
    assert torch.equal(moved.probabilities.bool(), torch.cat([seen == 1, seen == 2], 1))
    assert torch.equal(moved.counted & inside, (seen != 3) & inside)
    assert torch.equal(moved.known[:, 1:] & inside, (seen != 4) & inside)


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
    seen, _ = student_view(images, [], None, draw_distortion(only_shading, images[:, :1].shape, 0, moment()))
    shading, previous_stage = seen.split(1, 1)
    assert not previous_stage.any()
    # At a corner it is the drawn value itself: N(0, 1) times U(0, 0.7).
    assert shading[:, 0, ::63, ::63].std() == pytest.approx(0.7 / 3**0.5, rel=0.15)
    assert shading.diff().std() < 0.1 * shading.std()
