"""The mean teacher: a moving average of the student."""

from typing import Any

import torch
from torch import Tensor, nn

from nnunet_ramp.ingredients.context import Hardware


class MeanTeacher:
    def __init__(self, network: nn.Module, student: nn.Module, decay: float, hardware: Hardware) -> None:
        self.network = hardware.placed(network).requires_grad_(False).eval()
        self._forward = hardware.compile(self.network)
        self._decay = decay
        self._hardware = hardware
        # Listed once: walking the modules takes a noticeable part of a step on a GPU.
        # Not the state dict: it lists a tensor once per alias, which would average it several times.
        self._own: list[Tensor] = list(self.network.parameters())
        self._followed: list[Tensor] = list(student.parameters())
        self._buffers = list(zip(self.network.buffers(), student.buffers(), strict=True))

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        with self._hardware.autocast():
            return self._forward(images)

    @torch.no_grad()
    def follow(self, step: int) -> None:
        """Average with decay min(1 - 1/(step + 1), decay). At step 0 that copies the student, pretrained or not."""
        weight = 1 - min(1 - 1 / (step + 1), self._decay)
        torch._foreach_lerp_(self._own, self._followed, weight)
        for own, theirs in self._buffers:
            own.copy_(theirs)

    def state_dict(self) -> dict[str, Any]:
        return self.network.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state)
