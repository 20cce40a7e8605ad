"""Drawing the boxes that completed samples take from each other."""

from collections.abc import Sequence

import torch

from nnunet_ramp.functional.views import Box
from nnunet_ramp.ingredients.context import Moment, rounded_at_random
from nnunet_ramp.recipe.settings import RegionMixing


def draw_boxes(
    settings: RegionMixing, eligible: Sequence[int], trained: int, shape: torch.Size, moment: Moment
) -> list[Box]:
    """Boxes for a share of the `trained` samples, among the `eligible` ones, from any other in a batch of `shape`."""
    random = moment.random
    count = rounded_at_random(settings.share * trained, random)
    boxes = []
    for into in random.permutation(eligible)[:count].tolist():
        sides = [max(1, round(size * random.uniform(settings.min_side, settings.max_side))) for size in shape[2:]]
        starts = [int(random.integers(size - side + 1)) for size, side in zip(shape[2:], sides, strict=True)]
        region = tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))
        boxes.append(Box(into, (into + int(random.integers(1, shape[0]))) % shape[0], region))
    return boxes
