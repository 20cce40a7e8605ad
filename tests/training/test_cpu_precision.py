import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from nnunet_ramp.networks.cpu_layout import cpu_has_bfloat16, laid_out_for_cpu, trains_in_bfloat16


@pytest.mark.skipif(not cpu_has_bfloat16(), reason="this CPU has no bfloat16")
@given(st.lists(st.integers(2, 7), min_size=2, max_size=3), st.sampled_from([1, 2]))
@example([2, 3, 5], 1)
@example([3, 3, 5], 1)
def test_the_precision_that_is_chosen_gives_a_kernel_its_right_gradient(smallest, stride):
    torch.manual_seed(0)
    patch = [side * stride for side in smallest]
    layer = laid_out_for_cpu((torch.nn.Conv2d if len(patch) == 2 else torch.nn.Conv3d)(48, 48, 3, stride, 1))
    images, pull, gradients = torch.randn(2, 48, *patch), torch.randn(2, 48, *smallest), []
    for mixed in (False, trains_in_bfloat16(patch, [[stride] * len(patch)])):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            gradients += torch.autograd.grad((layer(images) * pull).sum(), layer.weight)
    assert (gradients[1] - gradients[0]).abs().max() < 0.03 * gradients[0].abs().max()
