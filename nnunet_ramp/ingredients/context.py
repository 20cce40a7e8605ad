"""What every ingredient is handed: the machine that it runs on, and the step that it is in."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: torch.dtype | None = None
    """The type for autocast, or None for float32 throughout."""
    compile: Callable[[Any], Any] = lambda function: function

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.precision) if self.precision else nullcontext()


@dataclass(frozen=True)
class Moment:
    """One training step. All its randomness follows from the seed and its number, so a resumed run repeats it."""

    number: int
    progress: float
    random: np.random.Generator
    generator: torch.Generator
    measurements: dict[str, Tensor] = field(default_factory=dict)
    """Scalars for the log. They stay on the device until the epoch ends."""
    pictures: dict[str, Tensor] | None = None
    """`(C, *space)` views of one sample, collected only in steps that are drawn."""

    def gaussian(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.generator.device)

    def uniform(self, low: float, high: float, shape: tuple[int, ...]) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self.generator, device=self.generator.device)

    def show(self, name: str, sample: Tensor) -> None:
        if self.pictures is not None:
            self.pictures[name] = sample.detach()


def rounded_at_random(value: float, random: np.random.Generator) -> int:
    """A whole number that is `value` on average, so that shares hold across steps even in a batch of one."""
    return int(value + random.random())
