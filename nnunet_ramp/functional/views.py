"""What the student sees: boxes from other samples, and changed intensities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nnunet_ramp.functional.target import Target


@dataclass(frozen=True)
class Box:
    """The region that sample `into` takes from sample `source`, at the same place."""

    into: int
    source: int
    region: tuple[slice, ...]


def pasted(values: Tensor, boxes: Sequence[Box]) -> Tensor:
    """`(B, C, *space)` with the boxes filled from the samples as they were before any pasting."""
    result = values.clone(memory_format=torch.contiguous_format)
    for box in boxes:
        region = (slice(None), *box.region)
        result[box.into][region] = values[box.source][region]
    return result


def pasted_target(target: Target, boxes: Sequence[Box]) -> Target:
    """A box brings its labels with it, and also what is known about them."""
    if not boxes:
        return target
    return replace(
        target,
        probabilities=pasted(target.probabilities, boxes),
        known=pasted(target.known.expand_as(target.probabilities), boxes),
        counted=None if target.counted is None else pasted(target.counted, boxes),
    )


def changed_intensities(images: Tensor, gamma: Tensor, gain: Tensor, noise: Tensor) -> Tensor:
    """gain * (x with its own range bent by gamma) + noise, per sample and channel. The parameters broadcast."""
    space = tuple(range(2, images.ndim))
    low = images.amin(space, keepdim=True)
    span = (images.amax(space, keepdim=True) - low).clamp_min(1e-7)
    return (((images - low) / span) ** gamma * span + low) * gain + noise


def clamped_noise(field: Tensor, scale: float) -> Tensor:
    """A standard Gaussian field, scaled, and cut off at two standard deviations as in UA-MT."""
    return field.clamp(-2, 2) * scale
