"""Drawing how the student's view differs from the teacher's: moved voxels and changed intensities."""

import torch
from nnunetv2.configuration import ANISO_THRESHOLD

from nnunet_ramp.functional.views import DrawnDistortion
from nnunet_ramp.ingredients.context import Moment
from nnunet_ramp.recipe.settings import Distortion

# Random values per axis. A field between them varies slowly over the whole patch.
_BEND_POINTS = 3
_SHADING_POINTS = 4


def draw_distortion(settings: Distortion, shape: torch.Size, chosen: slice, moment: Moment) -> DrawnDistortion:
    """For a batch of scans of `shape`, of which only the `chosen` samples are distorted."""
    samples, channels, *space = shape
    axes, everywhere = len(space), [1] * len(space)
    bend = moment.gaussian((samples, axes, *[_BEND_POINTS] * axes))
    bend *= moment.uniform(0, settings.bend, (samples, 1, *everywhere))
    movement = bend + moment.uniform(-settings.shift, settings.shift, (samples, axes, *everywhere))
    # Like nnU-Net's own warps, this stays within thick slices.
    if axes == 3 and max(space) / space[0] > ANISO_THRESHOLD:
        movement[:, 0] = 0
    each = (samples, channels, *everywhere)
    shading = moment.gaussian((samples, channels, *[_SHADING_POINTS] * axes))
    is_chosen = torch.zeros((samples, 1, *everywhere), dtype=torch.bool, device=shading.device)
    is_chosen[chosen] = True
    return DrawnDistortion(
        movement,
        shading * moment.uniform(0, settings.shading, each),
        gamma=moment.uniform(settings.min_gamma, settings.max_gamma, each),
        gain=moment.uniform(1 - settings.gain, 1 + settings.gain, each),
        noise=moment.uniform(0, settings.noise, each) * moment.gaussian(shape),
        chosen=is_chosen,
    )
