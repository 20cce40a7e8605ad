"""What a GPU compiles gives the values of the plain code. A CPU only traces it: generating C++ takes minutes."""

from functools import partial

import numpy as np
import pytest
import torch

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.functional.marginal import DeepMarginalLoss
from nnunet_ramp.functional.views import ChannelScales, student_view
from nnunet_ramp.ingredients.completion import Completer
from nnunet_ramp.ingredients.context import Hardware, Moment, over_ranks
from nnunet_ramp.ingredients.distortion import draw_distortion
from nnunet_ramp.ingredients.region_mixing import draw_boxes
from nnunet_ramp.recipe.settings import Completion, Distortion, RegionMixing
from tests.support.targets import ABC, LIVER, random_target

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def compiler(device):
    torch.compiler.reset()
    return partial(torch.compile, dynamic=False, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")


def taught(hardware, scheme, blended, space):
    """The completed labels, both losses of a step, and their gradients."""
    torch.manual_seed(0)
    given = random_target(scheme, space, blended, device=hardware.device.type)
    truth = given.book.per_output(given.probabilities.movedim(1, -1)).movedim(-1, 1)
    logits = (4 * truth - 2 + 2 * torch.randn(truth.shape).to(hardware.device)).half()
    moment = Moment(0, 0, None, None)
    filled = Completer(Completion(min_dice=0.1), len(scheme.structures), hardware).complete(logits, given, moment)
    outputs = [logits[(..., *[slice(None, None, step)] * len(space))].clone().requires_grad_() for step in (1, 2, 4)]
    loss = DeepMarginalLoss([2 / 3, 1 / 3, 0], bool(scheme.ignore), rescue_weight=0.5, over_ranks=over_ranks)
    record = torch.zeros((3, len(scheme.structures)), device=hardware.device)
    losses = hardware.compile(loss)(outputs, [given, filled], record, torch.tensor(True, device=hardware.device))
    gradients = torch.autograd.grad(1024 * losses.sum(), outputs[:2])
    assert 0 < moment.measurements["completion_gate"] < 1
    return [filled.probabilities, filled.known, moment.measurements, losses, record, *gradients]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("scheme", "blended", "space"),
    [
        (ABC, False, (8, 16, 16)),
        (LabelScheme(ABC.values, 4), True, (32, 32)),
        (LabelScheme(LIVER.values, 3), False, (32, 32)),
    ],
)
def test_compiled_completion_and_losses_equal_the_plain_ones(device, scheme, blended, space):
    compiled = taught(Hardware(torch.device(device), compile=compiler(device)), scheme, blended, space)
    plain = taught(Hardware(torch.device("cpu")), scheme, blended, space)
    torch.testing.assert_close(compiled[:4], plain[:4], check_device=False)
    torch.testing.assert_close(compiled[4:], plain[4:], rtol=2e-3, atol=2e-3, check_device=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("space", [(24, 32), (12, 16, 20)])
def test_the_compiled_view_equals_the_plain_one(device, space):
    moment = Moment(0, 0, np.random.default_rng(0), torch.Generator(device).manual_seed(0))
    torch.manual_seed(0)
    images, given = moment.gaussian((3, 2, *space)), random_target(ABC, space, blended=True, device=device)
    boxes = draw_boxes(RegionMixing(), range(1, 3), 3, images.shape, moment)
    distortion = draw_distortion(Distortion(), images[:, :1].shape, slice(2), moment)
    scales = ChannelScales(
        *(torch.tensor(value, device=device).view(1, *[1] * len(space)) for value in (1.0, 2.0, True))
    )

    def tensors(view):
        seen, (target,), (leading,) = view(images, [given], [images[:1]], boxes, distortion, scales)
        return torch.cat([seen, target.probabilities, target.codes, leading.expand_as(seen)], 1)

    # A voxel whose origin lies halfway between two may be rounded to either.
    same = torch.isclose(tensors(compiler(device)(student_view)), tensors(student_view), atol=1e-3).all(1)
    assert same.float().mean() > 0.999
