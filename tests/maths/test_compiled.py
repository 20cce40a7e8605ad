"""What a GPU compiles gives the values of the plain code. A CPU only traces it: generating C++ takes minutes."""

from functools import partial

import pytest
import torch

from nnunet_ramp.functional.marginal import DeepMarginalLoss
from nnunet_ramp.functional.target import Target
from nnunet_ramp.ingredients.completion import Completer
from nnunet_ramp.ingredients.context import Hardware, Moment
from nnunet_ramp.recipe.settings import Completion


def taught(hardware, regions, ignore, space):
    """The completed labels, both losses of a step, and their gradients."""
    random = torch.Generator().manual_seed(0)
    known = torch.tensor([[True, False, False], [False, True, True], [False] * 3]).view(3, 3, *[1] * len(space))
    truth = torch.nn.functional.one_hot(torch.randint(4, (3, *space), generator=random)).movedim(-1, 1).float()
    counted = torch.rand((3, 1, *space), generator=random).to(hardware.device) < 0.8 if ignore else None
    given = Target((truth[:, 1:] * known).to(hardware.device), known.to(hardware.device), counted, regions)
    logits = (4 * truth - 2 + torch.randn(truth.shape, generator=random))[:, regions:].to(hardware.device).half()
    moment = Moment(0, 0, None, None)
    filled = Completer(Completion(), 3, hardware).complete(logits, given, moment)
    outputs = [logits[(..., *[slice(None, None, step)] * len(space))].clone().requires_grad_() for step in (1, 2, 4)]
    loss = hardware.compile(DeepMarginalLoss([2 / 3, 1 / 3, 0], (lambda sums: sums.sum(1)) if ignore else None))
    losses = torch.stack([loss(outputs, given), loss(outputs, filled, recompute=True)])
    gradients = torch.autograd.grad(1024 * losses.sum(), outputs[:2])
    assert 0 < moment.measurements["completion_gate"] < 1
    return [filled.probabilities, filled.known, moment.measurements, losses, *gradients]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("regions", "ignore", "space"), [(False, False, (8, 16, 16)), (False, True, (32, 32)), (True, True, (32, 32))]
)
def test_compiled_completion_and_losses_equal_the_plain_ones(device, regions, ignore, space):
    torch.compiler.reset()
    whole = partial(
        torch.compile, dynamic=False, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    compiled = taught(Hardware(torch.device(device), compile=whole), regions, ignore, space)
    plain = taught(Hardware(torch.device("cpu")), regions, ignore, space)
    torch.testing.assert_close(compiled[:4], plain[:4], check_device=False)
    torch.testing.assert_close(compiled[4:], plain[4:], rtol=2e-3, atol=2e-3, check_device=False)
