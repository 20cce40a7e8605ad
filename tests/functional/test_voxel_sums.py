import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.functional import teaching, voxel_runs
from nnunet_ramp.functional.marginal import DeepMarginalLoss
from nnunet_ramp.functional.voxel_sums import overlap_counts, voxel_sums
from tests.support.targets import ABC, LIVER, random_target, target_of


def by_the_formula(logits, target):
    """Densely, and left to autograd."""
    known, truth = target.known, target.probabilities
    if target.book.regions:
        predicted = logits.sigmoid()
        error = (binary_cross_entropy_with_logits(logits, truth, reduction="none") * known).sum()
    else:
        classes = logits.softmax(1)
        predicted = classes[:, 1:]
        error = -(target.remainder * (classes * target.looked_up(target.book.allowed)).sum(1, keepdim=True).log()).sum()
        if target.blend:
            error = error - (target.blend.shares * classes.gather(1, target.blend.classes.long()).log()).sum()
    return error, torch.stack([predicted * truth, predicted * known, truth, known]).flatten(3).sum(3)


@given(
    st.integers(0, 10_000),
    st.sampled_from([(11, 7), (5, 4, 7)]),
    st.sampled_from([(ABC, False), (ABC, True), (LabelScheme(ABC.values, 4), True), (LIVER, False)]),
    st.sampled_from([40, 2**19]),
    st.booleans(),
    st.sampled_from([2, 24]),
)
def test_sums_and_gradient_equal_the_formula_in_runs_of_any_length(seed, space, kind, run, channels_last, many):
    torch.manual_seed(seed)
    scheme, blended = kind
    real = random_target(scheme, space, blended)
    logits = 3 * torch.randn(3, len(scheme.structures) + (not scheme.has_regions), *space)
    logits = logits.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else logits
    both = [real, teaching.completed(3 * torch.randn_like(logits), real, 0.7, torch.rand(len(scheme.structures)) < 0.6)]
    logits.requires_grad_()
    expected = [torch.stack(parts) for parts in zip(*(by_the_formula(logits, one) for one in both), strict=True)]
    weights = [torch.randn_like(part) for part in expected]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(voxel_runs, "_CPU_RUN", run)
        patch.setattr(voxel_runs, "_MANY_OUTPUTS", many)
        found = voxel_sums(logits, both)
        gradients = [torch.autograd.grad(each, logits, weights) for each in (found, expected)]
    torch.testing.assert_close(list(found), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_with_many_structures_only_the_gradient_is_as_large_as_the_logits(monkeypatch):
    monkeypatch.setattr(voxel_runs, "_CPU_RUN", 2**14)
    scheme = LabelScheme({f"s{value}": (value,) for value in range(1, 118)})
    real = target_of(torch.randint(2, (2, 1, 64, 64)), [["s1"]] * 2, scheme)
    logits = torch.randn(2, 118, 64, 64, requires_grad=True)
    large = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and result.numel() > logits.numel() / 4 and not operation.is_view:
                large.append(operation.__name__)
            return result

    with Watch():
        overlap_counts(logits.detach(), real)
        DeepMarginalLoss([1.0])([logits], [real, teaching.completed(logits.detach(), real, 0.01)]).sum().backward()
    assert large == ["empty_like.default"]
