from math import log

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.functional.marginal import DeepMarginalLoss, overlap_counts
from nnunet_ramp.functional.target import Target, exclusive_target
from nnunet_ramp.training.data.batch import Sample, packed, unpacked

seeds = st.integers(0, 10_000)
spaces = st.sampled_from([(4, 6), (2, 4, 3)])
LIVER = LabelScheme({"liver": (1, 2), "tumour": (2,)})


def marginal_loss(logits, target, pool=None, recompute=False):
    return DeepMarginalLoss([1.0], pool)([logits], target, recompute)


def over_batch(sums):
    return sums.sum(1)


def target_of(labels, known, scheme):
    samples = [Sample("", row.float(), row, frozenset(names)) for row, names in zip(labels, known, strict=True)]
    return unpacked(packed(samples, scheme, len(samples)), scheme, torch.device("cpu")).target


@pytest.mark.parametrize("space", [(1, 2), (1, 2, 1)])
def test_two_voxels_worked_out_from_the_formula(space):
    probabilities = torch.tensor([[0.2, 0.1], [0.5, 0.3], [0.3, 0.6]]).view(1, 3, *space)
    known = torch.tensor([True, False]).view(1, 2, *[1] * len(space))
    target = exclusive_target(torch.tensor([1, 0]).view(1, 1, *space), None, known, None)
    cross_entropy = -(log(0.5) + log(0.1 + 0.6)) / 2
    dice = 2 * 0.5 / (0.5 + 0.3 + 1)
    assert marginal_loss(probabilities.log(), target) == pytest.approx(cross_entropy - dice, abs=1e-4)


def test_soft_targets_stay_soft():
    target = Target(torch.tensor([0.75, 0.25]).view(1, 2, 1, 1), torch.ones((1, 2, 1, 1), dtype=torch.bool))
    logits = torch.tensor([0.1, 0.6, 0.3]).log().view(1, 3, 1, 1)
    dice = (2 * 0.6 * 0.75 / 1.35 + 2 * 0.3 * 0.25 / 0.55) / 2
    assert marginal_loss(logits, target) == pytest.approx(-0.75 * log(0.6) - 0.25 * log(0.3) - dice, abs=1e-4)


@given(seeds, spaces, st.booleans(), st.booleans(), st.booleans())
def test_with_everything_annotated_it_is_the_stock_loss(seed, space, batch_dice, ignore, regions):
    torch.manual_seed(seed)
    scheme = LabelScheme(LIVER.values if regions else {"a": (1,), "b": (2,)}, 3 if ignore else None)
    labels = torch.randint(3 + ignore, (2, 1, *space))
    logits = torch.randn(2, 3 - regions, *space) * 3
    dice = {"batch_dice": batch_dice, "smooth": 1e-5, "do_bg": regions, "ddp": False}
    if regions:
        channels = [(labels == 1) | (labels == 2), labels == 2] + [labels == 3] * ignore
        stock = DC_and_BCE_loss({}, dice, use_ignore_label=ignore)(logits, torch.cat(channels, 1))
    else:
        stock = DC_and_CE_loss(dice, {}, ignore_label=scheme.ignore, dice_class=MemoryEfficientSoftDiceLoss)(
            logits, labels
        )
    ours = marginal_loss(logits, target_of(labels, [scheme.structures] * 2, scheme), over_batch if batch_dice else None)
    assert ours == pytest.approx(stock.item(), abs=1e-5)


@given(seeds, spaces)
def test_moving_probability_between_background_and_unannotated_structures_costs_nothing(seed, space):
    torch.manual_seed(seed)
    scheme = LabelScheme({"a": (1,), "b": (2,), "c": (3,)})
    target = target_of(torch.randint(2, (1, 1, *space)), [("a",)], scheme)
    logits = torch.randn(1, 4, *space)
    assert marginal_loss(logits, target) == pytest.approx(
        marginal_loss(logits[:, [3, 1, 0, 2]], target).item(), abs=1e-5
    )
    assert marginal_loss(logits, target) != pytest.approx(
        marginal_loss(logits[:, [1, 0, 2, 3]], target).item(), abs=1e-6
    )


@given(seeds, spaces, st.booleans())
def test_an_unlabelled_sample_changes_neither_loss_nor_gradient(seed, space, batch_dice):
    torch.manual_seed(seed)
    scheme = LabelScheme({"a": (1,), "b": (2,)})
    labels = torch.randint(2, (2, 1, *space)) * torch.tensor([1, 0]).view(2, *[1] * (len(space) + 1))
    logits = torch.randn(2, 3, *space, requires_grad=True)
    target, pool = target_of(labels, [("a",), ()], scheme), over_batch if batch_dice else None
    loss = marginal_loss(logits, target, pool)
    loss.backward()
    assert loss.item() == pytest.approx(marginal_loss(logits[:1], target[:1], pool).item(), abs=1e-6)
    assert logits.grad[0].any()
    assert not logits.grad[1].any()


@given(seeds, spaces)
def test_recomputing_gives_the_same_gradient(seed, space):
    torch.manual_seed(seed)
    target = target_of(torch.randint(2, (1, 1, *space)), [("a",)], LabelScheme({"a": (1,), "b": (2,)}))
    logits = torch.randn(1, 3, *space, requires_grad=True)
    kept, recomputed = (
        torch.autograd.grad(marginal_loss(logits, target, None, each), logits) for each in (False, True)
    )
    assert torch.equal(*kept, *recomputed)


def test_extreme_half_precision_logits_give_a_finite_loss_and_a_gradient():
    logits = torch.tensor([-3e4, 3e4, -3e4], dtype=torch.float16).view(1, 3, 1, 1).requires_grad_()
    target = exclusive_target(torch.zeros((1, 1, 1, 1)), None, torch.tensor([True, False]).view(1, 2, 1, 1), None)
    loss = marginal_loss(logits, target)
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.flatten().tolist() == pytest.approx([-0.5, 1, -0.5], abs=0.01)


def test_an_unannotated_inner_region_may_lie_anywhere_inside_its_parent():
    labels = torch.tensor([[0, 1], [0, 2]]).view(2, 1, 1, 2)
    target = target_of(labels, [("liver",), ("tumour",)], LIVER)
    # Per sample and region: outside the marked structure, then inside it.
    assert target.known.squeeze(2).tolist() == [[[True, True], [True, False]], [[False, True], [True, True]]]
    assert target.probabilities.squeeze(2).tolist() == [[[0, 1], [0, 0]], [[0, 1], [0, 1]]]


def test_a_perfect_prediction_has_no_false_positive_on_partial_labels():
    scheme = LabelScheme({"a": (1,), "b": (2,)})
    truth = torch.tensor([0, 1, 2, 2]).view(1, 1, 4).repeat(2, 1, 1)
    logits = torch.nn.functional.one_hot(truth).movedim(-1, 1).float()
    labels = torch.stack([truth[0] * (truth[0] == 1), truth[1] * (truth[1] == 2)])[:, None]
    counts = overlap_counts(logits, target_of(labels, [("a",), ("b",)], scheme))
    assert counts.tolist() == [[1, 2], [0, 0], [0, 0]]


@given(seeds, st.sampled_from([(2, 2), (4, 1), (1, 2, 4)]))
def test_deep_supervision_keeps_the_voxels_that_stock_keeps(seed, factors):
    values = torch.rand((1, 2, *[8] * len(factors)), generator=torch.Generator().manual_seed(seed))
    shape = torch.Size(np.floor_divide(8, factors))
    small = Target(values, values > 0.5).downsampled(shape)
    assert torch.equal(small.probabilities, torch.nn.functional.interpolate(values, shape, mode="nearest-exact"))
    assert torch.equal(small.known, small.probabilities > 0.5)
