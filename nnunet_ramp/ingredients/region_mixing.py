"""Drawing the boxes that completed samples take from each other."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nnunet_ramp.ingredients.context import Moment, rounded_at_random, sent
from nnunet_ramp.recipe.settings import RegionMixing


def draw_boxes(
    settings: RegionMixing, eligible: Sequence[int], trained: int, shape: torch.Size, moment: Moment
) -> Tensor:
    """Boxes for a share of the `trained` samples, among the `eligible` ones, from any other in a batch of `shape`.

    They come as the table of `Boxes.listed`, in one copy to the device: a 2D batch may hold hundreds of samples.
    """
    random, (samples, _, *space) = moment.random, shape
    count = rounded_at_random(settings.share * trained, random)
    table = np.zeros((samples, 2 * len(space) + 1), np.int64)
    for into in random.permutation(eligible)[:count].tolist():
        sides = [max(1, round(size * random.uniform(settings.min_side, settings.max_side))) for size in space]
        starts = [random.integers(size - side + 1) for size, side in zip(space, sides, strict=True)]
        stops = [start + side for start, side in zip(starts, sides, strict=True)]
        table[into] = [*starts, *stops, (into + random.integers(1, samples)) % samples]
    return sent(torch.from_numpy(table), moment.generator.device)
