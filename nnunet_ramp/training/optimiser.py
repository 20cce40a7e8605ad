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

    def __init__(self, network: Any, learning_rate: float, weight_decay: float, precision: torch.dtype) -> None:
        # The first layer and the outputs are too narrow for an orthogonal update.
        first, *kernels = (weights for weights in network.parameters() if weights.ndim > 2)
        outputs = set(network.decoder.seg_layers.parameters())
        hidden = [weights for weights in kernels if weights not in outputs]
        others = [first, *(weights for weights in network.parameters() if weights.ndim <= 2 or weights in outputs)]
        groups = [{"params": hidden, "weight_decay": weight_decay}, {"params": others, "weight_decay": 0.0}]
        super().__init__(groups, learning_rate, _BETAS)
        self._precision = precision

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
        gradients = torch.stack([weights.grad for weights in kernels])
        for weights in kernels:
            weights.grad = None  # So that AdamW passes it by.
            if not self.state[weights]:
                # AdamW looks for a count of steps in every state that it loads.
                self.state[weights] = {"step": torch.zeros(()), "momentum": torch.zeros_like(weights)}
        momenta: list[Tensor] = [self.state[weights]["momentum"] for weights in kernels]
        torch._foreach_lerp_(momenta, gradients.unbind(), 1 - _MOMENTUM)
        nesterov = gradients.lerp_(torch.stack(momenta), _MOMENTUM).flatten(2)
        orthogonal = zeropower_via_newtonschulz(nesterov, *_NEWTON_SCHULZ, dtype=self._precision)
        updates = orthogonal.float().reshape(gradients.shape).unbind()
        torch._foreach_mul_(kernels, 1 - rate * decay)
        torch._foreach_add_(kernels, updates, alpha=-rate * get_lr_scale(nesterov.shape))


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
