from math import log

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.functional.marginal import DeepMarginalLoss, shortfall
from nnunet_ramp.functional.target import Target
from nnunet_ramp.functional.voxel_sums import overlap_counts
from tests.support.targets import AB, LIVER, target_of

seeds = st.integers(0, 10_000)
spaces = st.sampled_from([(4, 6), (2, 4, 3)])


def marginal_loss(logits, target, **options):
    return DeepMarginalLoss([1.0], **options)([logits], [target])[0]


@pytest.mark.parametrize("space", [(1, 2), (1, 2, 1)])
def test_two_voxels_worked_out_from_the_formula(space):
    probabilities = torch.tensor([[0.2, 0.1], [0.5, 0.3], [0.3, 0.6]]).view(1, 3, *space)
    target = target_of(torch.tensor([1, 0]).view(1, 1, *space), ["a"], AB)
    cross_entropy = -(log(0.5) + log(0.1 + 0.6)) / 2
    dice = 2 * 0.5 / (0.5 + 0.3 + 1)
    assert marginal_loss(probabilities.log(), target) == pytest.approx(cross_entropy - dice, abs=1e-4)
    ratio = dice / 0.8
    rescued = marginal_loss(probabilities.log(), target, rescue_weight=2, rescue_below=0.8)
    assert rescued == pytest.approx(cross_entropy - dice + 2 * (ratio - 1 - log(ratio)), abs=1e-4)


def test_soft_targets_stay_soft():
    target = target_of(torch.tensor([1, 2]).view(1, 2, 1, 1), ["ab"], AB, torch.tensor([0.75, 0.25]).view(1, 2, 1, 1))
    logits = torch.tensor([0.1, 0.6, 0.3]).log().view(1, 3, 1, 1)
    dice = (2 * 0.6 * 0.75 / 1.35 + 2 * 0.3 * 0.25 / 0.55) / 2
    assert marginal_loss(logits, target) == pytest.approx(-0.75 * log(0.6) - 0.25 * log(0.3) - dice, abs=1e-4)


def test_a_voxel_may_be_one_of_any_set_of_classes():
    target = target_of(torch.zeros((1, 1, 1, 1)), [""], AB)
    target.book.allowed[target.codes.item()] = torch.tensor([False, True, True])
    assert marginal_loss(torch.tensor([0.1, 0.6, 0.3]).log().view(1, 3, 1, 1), target) == pytest.approx(-log(0.9))


@pytest.mark.parametrize("collapsed", [-12.0, -30.0])
@pytest.mark.parametrize("side", [32, 256])
def test_the_pull_on_a_lost_structure_does_not_fade_with_its_size_or_probability(side, collapsed):
    labels = torch.zeros((1, 1, side, side))
    labels[..., 0, :2] = 1
    logits = torch.tensor([0, collapsed, collapsed]).view(1, 3, 1, 1).repeat(1, 1, side, side).requires_grad_()

    def pull(weight):
        loss = marginal_loss(logits, target_of(labels, ["a"], AB), rescue_weight=weight, rescue_below=0.6)
        return -torch.autograd.grad(loss, logits)[0][0, 1, 0, :2].sum()

    assert pull(0) < 0.003
    assert pull(0.5) == pytest.approx(0.5, abs=0.01)


def test_one_bad_batch_does_not_call_the_rescue_but_a_run_of_them_does():
    labels = torch.tensor([0, 1, 1, 0]).view(1, 1, 1, 4)
    good, target = 9.0 * torch.nn.functional.one_hot(labels[0], 3).movedim(-1, 1), target_of(labels, ["ab"], AB)
    bad, record = good[:, [1, 0, 2]], torch.zeros(3, 2)
    loss, plain = DeepMarginalLoss([1.0], rescue_weight=0.5, rescue_below=0.3), marginal_loss(bad, target)
    for _ in range(20):
        loss([good], [target], record)
    rescued = [bool(loss([bad], [target], record) > plain) for _ in range(40)]
    assert rescued[:10] == [False] * 10
    assert rescued[-5:] == [True] * 5


def test_the_rescue_leaves_alone_what_is_learnt_or_not_in_view():
    labels = torch.tensor([0, 1, 1, 0]).view(1, 1, 1, 4)
    logits, target = 3.0 * torch.nn.functional.one_hot(labels[0], 3).movedim(-1, 1), target_of(labels, ["ab"], AB)
    assert marginal_loss(logits, target, rescue_weight=9, rescue_below=0.6) == marginal_loss(logits, target)
    nearly = torch.tensor(0.5999, requires_grad=True)
    assert torch.autograd.grad(shortfall(nearly, 0.6), nearly)[0] == pytest.approx(0, abs=1e-3)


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
    target = target_of(labels, [scheme.structures] * 2, scheme)
    ours = marginal_loss(logits, target, batch_dice=batch_dice, sums_regions=ignore)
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
    target = target_of(labels, [("a",), ()], scheme)
    loss = marginal_loss(logits, target, batch_dice=batch_dice)
    loss.backward()
    assert loss.item() == pytest.approx(marginal_loss(logits[:1], target[:1], batch_dice=batch_dice).item(), abs=1e-6)
    assert logits.grad[0].any()
    assert not logits.grad[1].any()


def test_extreme_half_precision_logits_give_a_finite_loss_and_a_gradient():
    logits = torch.tensor([-3e4, 3e4, -3e4], dtype=torch.float16).view(1, 3, 1, 1).requires_grad_()
    target = target_of(torch.zeros((1, 1, 1, 1)), ["a"], AB)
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
    codes = torch.randint(99, (1, 1, *[8] * len(factors)), generator=torch.Generator().manual_seed(seed))
    shape = torch.Size(np.floor_divide(8, factors))
    small = Target(codes, None).downsampled(shape)
    assert torch.equal(small.codes, torch.nn.functional.interpolate(codes.float(), shape, mode="nearest-exact").long())
