from math import exp, log

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ramp.functional import teaching
from nnunet_ramp.functional.adversarial import discriminator_loss, fooling_loss
from nnunet_ramp.functional.views import Boxes, changed_intensities, clamped_noise
from nnunet_ramp.ingredients.context import batch_mean
from tests.support.targets import AB, ABC, LIVER, random_target, target_of

both_dimensions = pytest.mark.parametrize("lead", [(1,), (1, 1)], ids=["2d", "3d"])


def first_of_three_annotated(labels, lead):
    return target_of(torch.tensor(labels).view(1, 1, *lead, -1), ["a"], ABC)


@both_dimensions
def test_the_teacher_chooses_only_among_background_and_unannotated_structures(lead):
    voxels = torch.tensor([[0.1, 0.1, 0.7, 0.1], [0.02, 0.9, 0.07, 0.01], [0.2, 0.2, 0.3, 0.3]])
    logits, target = voxels.T.log().reshape(1, 4, *lead, 3), first_of_three_annotated([1, 0, 0], lead)
    expected = torch.tensor([[0, 1, 0, 0], [0.2, 0, 0.7, 0.1], [0.25, 0, 0.375, 0.375]])
    assert torch.allclose(teaching.constrained(logits, target).reshape(4, 3).T, expected, atol=1e-6)
    filled = teaching.completed(logits, target, confidence=0.65)
    assert filled.probabilities.reshape(3, 3).T.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert filled.known.reshape(3, 3).T.tolist() == [[True] * 3, [True] * 3, [True, False, False]]
    assert teaching.share_of(filled.known.all(1, keepdim=True), teaching.open_voxels(target)) == 0.5


@given(st.integers(0, 10_000), st.floats(0, 1), st.sampled_from([(ABC, False), (ABC, True), (LIVER, False)]))
def test_a_real_label_always_wins(seed, confidence, kind):
    torch.manual_seed(seed)
    (scheme, blended), structures = kind, len(kind[0].structures)
    target = random_target(scheme, (4, 4), blended)
    logits = 9 * torch.randn(3, structures + (not scheme.has_regions), 4, 4)
    filled = teaching.completed(logits, target, confidence, torch.rand(structures) < 0.7)
    before, after = (each.looked_up(each.book.allowed) for each in (target, filled))
    assert after.any(1).all()
    assert not (after & ~before).any()
    assert torch.allclose(filled.probabilities[target.known], target.probabilities[target.known])
    assert blended or not filled.probabilities[~filled.known].any()
    assert scheme.has_regions or filled.probabilities.sum(1).max() <= 1 + 1e-6


def test_a_teacher_that_knows_only_the_liver_leaves_open_whether_it_is_tumour():
    logits = torch.tensor([[9.0, -9], [-9, -9]]).T.reshape(1, 2, 1, 2)
    filled = teaching.completed(
        logits, target_of(torch.zeros(1, 1, 1, 2), [[]], LIVER), 0.9, torch.tensor([True, False])
    )
    assert filled.known[0, :, 0].tolist() == [[True, True], [False, True]]
    assert filled.probabilities[0, :, 0].tolist() == [[1, 0], [0, 0]]


@both_dimensions
def test_uncertainty_and_the_gated_error_worked_out_from_the_formula(lead):
    teacher = torch.tensor([[0.9, 0.5], [0.1, 0.5], [0, 0]]).view(1, 3, *lead, 2)
    student = torch.tensor([[0.6, 1.0], [0.1, 0.0], [0.3, 0]]).view(1, 3, *lead, 2)
    uncertainty = teaching.uncertainty(teacher, regions=False)
    assert uncertainty.flatten().tolist() == pytest.approx([-0.9 * log(0.9) - 0.1 * log(0.1), log(2)])
    # With three classes too, a tie between two never passes.
    gate = uncertainty < teaching.uncertainty_limit(0.999)
    assert batch_mean(teaching.squared_error(student, teacher), gate) == pytest.approx((0.09 + 0.09) / 3)
    assert batch_mean(teaching.squared_error(student, teacher), gate & False) == 0


def test_the_least_certain_region_decides():
    probabilities = torch.tensor([1.0, 0.5]).view(1, 2, 1, 1)
    assert teaching.uncertainty(probabilities, regions=True).item() == pytest.approx(log(2))


def test_schedules():
    assert [teaching.ramp_up(p) for p in (0, 0.5, 1)] == pytest.approx([exp(-5), exp(-1.25), 1])
    assert teaching.uncertainty_limit(0) == pytest.approx((0.75 + 0.25 * exp(-5)) * log(2))


@both_dimensions
def test_adversarial_losses_worked_out_from_the_formula(lead):
    real, fake = (torch.tensor(values).logit().view(2, 1, *lead, 1) for values in ([0.8, 0.1], [0.3, 0.9]))
    first = torch.tensor([True, False])
    assert batch_mean(fooling_loss(fake), first) == pytest.approx(-log(0.3))
    assert batch_mean(discriminator_loss(real, fake), first) == pytest.approx(-log(0.8) - log(0.7))
    assert batch_mean(fooling_loss(fake), first & False) == 0


def test_a_box_brings_its_labels_and_what_is_known_about_them():
    target = target_of(torch.tensor([[1, 1], [2, 2]]).view(2, 1, 1, 2), ["a", "b"], AB)
    right_halves_swapped = torch.tensor([[0, 1, 1, 2, 1], [0, 1, 1, 2, 0]])
    mixed = target.changed(Boxes.listed(right_halves_swapped, space=(1, 2)).of_values)
    assert mixed.probabilities.squeeze(2).tolist() == [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    assert torch.equal(mixed.known, mixed.probabilities.bool())


@given(st.integers(0, 10_000), st.sampled_from([(5, 7), (3, 4, 6)]))
def test_boxes_paste_what_slices_would(seed, space):
    torch.manual_seed(seed)
    values, sources = torch.rand(4, 2, *space), torch.randint(4, (4,))
    starts, stops = torch.stack([torch.randint(side + 1, (2, 4)) for side in space], -1).sort(0).values
    expected = values.clone()
    for sample in range(4):
        region = (slice(None), *map(slice, starts[sample], stops[sample]))
        expected[sample][region] = values[sources[sample]][region]
    assert torch.equal(Boxes.listed(torch.column_stack([starts, stops, sources]), space).of_values(values), expected)


def test_intensity_changes_worked_out_from_the_formula():
    image = torch.tensor([-1.0, 0, 1]).view(1, 1, 1, 3)
    changed = changed_intensities(image, gamma=torch.tensor(2), gain=torch.tensor(2), noise=torch.tensor(0.5))
    assert changed.flatten().tolist() == [-1.5, -0.5, 2.5]
    assert clamped_noise(torch.tensor([-5.0, 1]), 0.1).tolist() == pytest.approx([-0.2, 0.1])
