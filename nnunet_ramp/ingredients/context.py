"""What every ingredient is handed: the machine that it runs on, and the step that it is in."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from nnunet_ramp.networks.cpu_layout import laid_out_for_cpu


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Only CUDA keeps the source alive for a copy that does not block. Other devices might read freed memory."""
    return tensor.to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: torch.dtype | None = None
    """The type for autocast, or None for float32 throughout."""
    compile: Callable[[Any], Any] = lambda function: function

    @property
    def matrix_precision(self) -> torch.dtype:
        """bfloat16 where the device computes in it, for products that need its range and little accuracy."""
        native = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native or self.precision == torch.bfloat16 else torch.float32

    def placed(self, network: Any) -> Any:
        return laid_out_for_cpu(network) if self.device.type == "cpu" else network.to(self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.precision) if self.precision else nullcontext()


def has_ranks() -> bool:
    """Whether this is one of DDP's processes. Some builds of torch have no `distributed` at all."""
    return distributed.is_available() and distributed.is_initialized()


def over_ranks(values: Tensor) -> Tensor:
    """The sum over DDP's ranks, all of which must call it. Once DDP has averaged it, the gradient is that sum's."""
    return _exchanged(values) if has_ranks() else values


@torch.compiler.disable
def _exchanged(values: Tensor) -> Tensor:
    total = values.detach().clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total)
    return total + distributed.get_world_size() * (values - values.detach()) if values.requires_grad else total


def batch_mean(values: Tensor, among: Tensor) -> Tensor:
    """The mean of the values where `among` holds, over the batches of all ranks; 0 if it holds nowhere."""
    total, count = over_ranks(torch.stack([(values * among).sum(), among.sum().float()]))
    return total / count.clamp_min(1)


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
