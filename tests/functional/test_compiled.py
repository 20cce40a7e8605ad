"""What a GPU compiles gives the values of the plain code. A CPU only traces it: generating C++ takes minutes."""

from functools import partial

import numpy as np
import pytest
import torch

from nnunet_ramp.functional.marginal import DeepMarginalLoss
from nnunet_ramp.functional.target import Target
from nnunet_ramp.functional.views import student_view
from nnunet_ramp.ingredients.completion import Completer
from nnunet_ramp.ingredients.context import Hardware, Moment
from nnunet_ramp.ingredients.distortion import draw_distortion
from nnunet_ramp.ingredients.region_mixing import draw_boxes
from nnunet_ramp.recipe.settings import Completion, Distortion, RegionMixing

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def compiler(device):
    torch.compiler.reset()
    return partial(torch.compile, dynamic=False, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")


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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("regions", "ignore", "space"), [(False, False, (8, 16, 16)), (False, True, (32, 32)), (True, True, (32, 32))]
)
def test_compiled_completion_and_losses_equal_the_plain_ones(device, regions, ignore, space):
    compiled = taught(Hardware(torch.device(device), compile=compiler(device)), regions, ignore, space)
    plain = taught(Hardware(torch.device("cpu")), regions, ignore, space)
    torch.testing.assert_close(compiled[:4], plain[:4], check_device=False)
    torch.testing.assert_close(compiled[4:], plain[4:], rtol=2e-3, atol=2e-3, check_device=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("space", [(24, 32), (12, 16, 20)])
def test_the_compiled_view_equals_the_plain_one(device, space):
    moment = Moment(0, 0, np.random.default_rng(0), torch.Generator(device).manual_seed(0))
    images, known = moment.gaussian((3, 2, *space)), moment.uniform(0, 1, (3, 2, *[1] * len(space))) < 0.5
    given = Target((images > 1).float() * known, known, images[:, :1] > -1)
    boxes = draw_boxes(RegionMixing(), range(3), 3, images.shape, moment)
    drawn = images, (given, None), boxes, draw_distortion(Distortion(), images[:, :1].shape, 0, moment)

    def tensors(view):
        seen, (target, _) = view(*drawn)
        return torch.cat([seen, target.probabilities, target.known, target.counted], 1)

    # A voxel whose origin lies halfway between two may be rounded to either.
    same = torch.isclose(tensors(compiler(device)(student_view)), tensors(student_view), atol=1e-3).all(1)
    assert same.float().mean() > 0.999
