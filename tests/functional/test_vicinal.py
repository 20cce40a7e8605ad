import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ramp.functional.vicinal import vicinal_example
from tests.support.targets import ABC, target_of


@pytest.mark.parametrize("space", [(1, 3), (3, 1, 1)])
def test_three_voxels_worked_out_from_the_formula(space):
    images = torch.tensor([[10.0] * 3, [20.0] * 3]).view(2, 1, *space)
    labels = torch.tensor([[1, 1, 0], [0, 2, 0]]).view(2, *space)
    image, shares = vicinal_example(images, labels, torch.tensor([0, 0.25, 0.75]), torch.tensor([1, 1]))
    assert image.flatten().tolist() == [10, 17.5, 15]
    assert shares.flatten(1).tolist() == [[1, 0.25, 0], [0, 0.75, 0]]


def test_the_papers_epsilon_fades_a_structure_with_a_small_weight():
    arguments = torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1), torch.tensor([0, 0.001]), torch.tensor([1])
    assert vicinal_example(*arguments, epsilon=0.001)[1].item() == pytest.approx(0.5)
    assert vicinal_example(*arguments)[1].item() == 1


@given(st.integers(0, 10_000), st.sampled_from([0.001, 0.1, 1, 100]))
def test_no_weight_makes_a_structure_fade(seed, alpha):
    random = np.random.default_rng(seed)
    labels = torch.from_numpy(random.integers(2, size=(3, 5, 5)) * np.arange(1, 4).reshape(3, 1, 1))
    weights = torch.from_numpy(np.r_[0, random.dirichlet([alpha] * 3)])
    _, shares = vicinal_example(torch.rand(3, 2, 5, 5), labels, weights, torch.ones(3))
    target = target_of(labels[None], ["abc"], ABC, shares[None])
    assert torch.allclose(target.remainder[0, 0], (labels == 0).all(0).float(), atol=1e-6)
    assert not target.probabilities[0][labels == 0].any()


@given(st.integers(0, 10_000))
def test_a_fully_annotated_case_mixed_with_itself_is_itself(seed):
    torch.manual_seed(seed)
    image, labels = torch.randn(2, 4, 4), torch.randint(4, (4, 4))
    parts = torch.stack([labels * (labels == value) for value in (1, 2, 3)])
    mixed, shares = vicinal_example(image.expand(3, -1, -1, -1), parts, torch.rand(4), torch.ones(3))
    assert torch.allclose(mixed, image, atol=1e-6)
    assert torch.equal(shares, (parts > 0).float())


def test_a_case_counts_in_the_mean_once_per_structure_that_it_supplies():
    images = torch.tensor([3.0, 9.0]).view(2, 1, 1, 1)
    assert vicinal_example(images, torch.zeros(2, 1, 1), torch.ones(4), torch.tensor([2, 1]))[0].item() == 5
