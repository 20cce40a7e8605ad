"""An auxiliary network with an optimiser of its own."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.utils import parameters_to_vector

from nnunet_ramp.ingredients.context import Hardware, has_ranks


class Learner:
    """Trains with Adam, and stays equal across DDP ranks provided that each calls `learn` in every step."""

    def __init__(self, network: nn.Module, learning_rate: float, hardware: Hardware) -> None:
        self.network = hardware.placed(network)
        # The fused optimiser lets the scaler skip a step without the host waiting for the GPU.
        fused = hardware.device.type == "cuda"
        self.optimizer = torch.optim.Adam(self.network.parameters(), learning_rate, fused=fused)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == torch.float16)
        if has_ranks():
            for weights in self.network.state_dict().values():
                distributed.broadcast(weights, 0)

    def learn(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()
        if has_ranks():
            self._average_gradients()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=True)

    def state_dict(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"network": self.network, "optimizer": self.optimizer, "scaler": self.scaler}
        return {name: part.state_dict() for name, part in parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A run may be resumed on another device. It keeps that one's kind of optimiser, and a CPU saves no scaler.
        groups = [group | {"fused": self.optimizer.defaults["fused"]} for group in state["optimizer"]["param_groups"]]
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"] | {"param_groups": groups})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _average_gradients(self) -> None:
        gradients = [weights.grad for weights in self.network.parameters() if weights.grad is not None]
        flat = parameters_to_vector([gradient.contiguous() for gradient in gradients]) / distributed.get_world_size()
        distributed.all_reduce(flat)
        for gradient, average in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(average.view_as(gradient))
