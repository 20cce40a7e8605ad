"""Muon (Jordan et al. 2024) for the hidden convolutions, AdamW for the rest, and their schedule."""

from collections import defaultdict
from typing import Any

import torch
from timm.optim.muon import get_lr_scale, zeropower_via_newtonschulz
from torch import Tensor

from nnunet_ramp.recipe.settings import Muon

_MOMENTUM = 0.95
_BETAS = (0.9, 0.99)
_NEWTON_SCHULZ = 5, [(3.4445, -4.7750, 2.0315)]


class MuonWithAdamW(torch.optim.AdamW):
    """timm's orthogonalisation under torch's AdamW.

    timm's own optimiser always computes in bfloat16, which is ten times slower than float32 on a device without it,
    takes one kernel at a time, and leaves its AdamW part out of any schedule.
    """

    def __init__(self, network: Any, settings: Muon, learning_rate: float, precision: torch.dtype) -> None:
        # The first layer and the outputs are too narrow for an orthogonal update.
        first, *kernels = (weights for weights in network.parameters() if weights.ndim > 2)
        outputs = set(network.decoder.seg_layers.parameters())
        hidden = [weights for weights in kernels if weights not in outputs]
        others = [first, *(weights for weights in network.parameters() if weights.ndim <= 2 or weights in outputs)]
        groups = [{"params": hidden, "weight_decay": settings.weight_decay}, {"params": others, "weight_decay": 0.0}]
        super().__init__(groups, learning_rate, _BETAS)
        self._cpu_block, self._precision = settings.cpu_block, precision

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        by_shape = defaultdict(list)
        for weights in group["params"]:
            if weights.grad is not None:
                by_shape[weights.shape].append(weights)
        # Kernels of one shape go together: on a GPU, launching a small product costs more than computing it.
        for kernels in by_shape.values():
            self._orthogonal_step(kernels, group["lr"], group["weight_decay"])
        super().step()

    def _orthogonal_step(self, kernels: list[Any], rate: float, decay: float) -> None:
        gradients: list[Tensor] = [weights.grad for weights in kernels]
        for weights in kernels:
            weights.grad = None  # So that AdamW passes it by.
            if not self.state[weights]:
                # AdamW looks for a count of steps in every state that it loads.
                self.state[weights] = {"step": torch.zeros(()), "momentum": torch.zeros_like(weights)}
        momenta: list[Tensor] = [self.state[weights]["momentum"] for weights in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)
        # The order of a matrix's columns does not matter, so they stay as they lie in memory.
        order = 0, *sorted(range(1, kernels[0].ndim), key=kernels[0].stride, reverse=True)
        nesterov = torch.stack([gradient.permute(order) for gradient in gradients])
        blocks = nesterov.reshape(-1, self._rows_per_block(kernels[0]), kernels[0][0].numel())
        orthogonal = zeropower_via_newtonschulz(blocks, *_NEWTON_SCHULZ, dtype=self._precision)
        updates = orthogonal.float().reshape(nesterov.shape).unbind()
        torch._foreach_mul_(kernels, 1 - rate * decay)
        laid_out = [weights.permute(order) for weights in kernels]
        torch._foreach_add_(laid_out, updates, alpha=-rate * get_lr_scale(blocks.shape))

    def _rows_per_block(self, kernel: Tensor) -> int:
        """A matrix's cost grows with the square of its rows. On a CPU, it can match that of the network."""
        if kernel.device.type != "cpu":
            return len(kernel)
        return max(rows for rows in range(1, min(len(kernel), self._cpu_block) + 1) if len(kernel) % rows == 0)


class LinearSchedule:
    """A short warm-up, and then a straight fall to zero. It follows from the step's number, so it has no state.

    Longer runs peak lower. That keeps their weights, and so their activations, well within the range of float16.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, settings: Muon, rate: float, epochs: int, per_epoch: int
    ) -> None:
        self._optimizer = optimizer
        self._steps, self._per_epoch = epochs * per_epoch, per_epoch
        self._warm_up = max(1.0, settings.warm_up * self._steps)
        self._peak = rate * min(1, settings.full_rate_steps / self._steps) ** 0.5

    def set_step(self, number: int) -> None:
        rise, fall = (number + 1) / self._warm_up, (self._steps - number) / max(1, self._steps - self._warm_up + 1)
        for group in self._optimizer.param_groups:
            group["lr"] = self._peak * min(rise, fall, 1)

    def step(self, epoch: int) -> None:
        """nnU-Net's call at the start of an epoch, after which it logs the rate."""
        self.set_step(epoch * self._per_epoch)
