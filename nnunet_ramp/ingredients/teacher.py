"""The mean teacher: a moving average of the student."""

from typing import Any

import torch
from torch import Tensor, nn

from nnunet_ramp.ingredients.context import Hardware


class MeanTeacher:
    def __init__(self, network: nn.Module, decay: float, hardware: Hardware) -> None:
        self.network = network.to(hardware.device).requires_grad_(False).eval()
        self._forward = hardware.compile(self.network)
        self._decay = decay
        self._hardware = hardware

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        with self._hardware.autocast():
            return self._forward(images)

    @torch.no_grad()
    def follow(self, student: nn.Module, step: int) -> None:
        """Average with decay min(1 - 1/(step + 1), decay). At step 0 that copies the student, pretrained or not."""
        weight = 1 - min(1 - 1 / (step + 1), self._decay)
        # Not the state dict: it lists a tensor once per alias, which would average it several times.
        torch._foreach_lerp_(list(self.network.parameters()), list(student.parameters()), weight)
        for own, theirs in zip(self.network.buffers(), student.buffers(), strict=True):
            own.copy_(theirs)

    def state_dict(self) -> dict[str, Any]:
        return self.network.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state)
