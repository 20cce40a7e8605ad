"""Drawing how the student's view differs from the teacher's: moved voxels and changed intensities."""

import torch
from nnunetv2.configuration import ANISO_THRESHOLD
from torch import Tensor

from nnunet_ramp.functional.views import Movement, changed_intensities, smooth_field
from nnunet_ramp.ingredients.context import Moment
from nnunet_ramp.recipe.settings import Distortion

# Random values per axis. A field between them varies slowly over the whole patch.
_BEND_POINTS = 3
_SHADING_POINTS = 4


def draw_movement(settings: Distortion, shape: torch.Size, unmoved: int, moment: Moment) -> Movement:
    """A shift and a smooth bend for each sample in a batch of `shape`, but for the first `unmoved` ones."""
    samples, _, *space = shape
    axes, everywhere = len(space), [1] * len(space)
    bend = moment.gaussian((samples, axes, *[_BEND_POINTS] * axes))
    bend *= moment.uniform(0, settings.bend, (samples, 1, *everywhere))
    shares = bend + moment.uniform(-settings.shift, settings.shift, (samples, axes, *everywhere))
    shares[:unmoved] = 0
    # Like nnU-Net's own warps, this stays within thick slices.
    if axes == 3 and max(space) / space[0] > ANISO_THRESHOLD:
        shares[:, 0] = 0
    return Movement.along(smooth_field(shares, space))


def draw_intensities(settings: Distortion, scans: Tensor, moment: Moment) -> Tensor:
    samples, channels, *space = scans.shape
    each = (samples, channels, *[1] * len(space))
    shading = moment.gaussian((samples, channels, *[_SHADING_POINTS] * len(space)))
    return changed_intensities(
        scans + smooth_field(shading * moment.uniform(0, settings.shading, each), space),
        gamma=moment.uniform(settings.min_gamma, settings.max_gamma, each),
        gain=moment.uniform(1 - settings.gain, 1 + settings.gain, each),
        noise=moment.uniform(0, settings.noise, each) * moment.gaussian(scans.shape),
    )
