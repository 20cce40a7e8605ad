"""Channel dropout for an nnU-Net network, which leaves its state dict as it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class ChannelDropout:
    """Drops channels after the bottleneck and before the finest output, but only inside `active`.

    It works through hooks, because nnU-Net's own dropout option would change the keys of the weights.
    """

    def __init__(self, network: Any, rate: float) -> None:
        self._rate = rate
        head = network.decoder.seg_layers[-1]
        self._widths = (network.encoder.output_channels[-1], head.in_channels)
        self._space = (1,) * len(head.kernel_size)
        self._factors: list[Tensor] = []
        network.encoder.stages[-1].register_forward_hook(self._after_bottleneck)
        head.register_forward_pre_hook(self._before_output)

    @contextmanager
    def active(self, samples: int, generator: torch.Generator) -> Iterator[None]:
        shapes = [(samples, width, *self._space) for width in self._widths]
        draws = [torch.rand(shape, generator=generator, device=generator.device) for shape in shapes]
        self._factors = [(draw >= self._rate) / (1 - self._rate) for draw in draws]
        try:
            yield
        finally:
            self._factors = []

    def _after_bottleneck(self, module: Any, inputs: Any, output: Tensor) -> Tensor:
        return output * self._factors[0].to(output.dtype) if self._factors else output

    def _before_output(self, module: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return (inputs[0] * self._factors[1].to(inputs[0].dtype),) if self._factors else inputs
