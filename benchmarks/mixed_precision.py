"""Training in bfloat16 on a CPU that has it, as nnU-Net trains in float16 on a GPU. It about halves a step."""

from functools import partial, wraps
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, nn


def use_bfloat16() -> None:
    """From now on, every network that a trainer of this process builds, for any method, computes in bfloat16."""
    build = nnUNetTrainer.build_network_architecture

    @wraps(build)  # nnU-Net reads the signature.
    def build_mixed(*arguments: Any, **options: Any) -> nn.Module:
        return mixed(build(*arguments, **options))

    nnUNetTrainer.build_network_architecture = staticmethod(build_mixed)


def mixed(network: Any) -> nn.Module:
    """The network, with its channels last in memory, which is where a CPU's bfloat16 convolutions are fast."""
    layout = torch.channels_last if network.encoder.conv_op is nn.Conv2d else torch.channels_last_3d
    network.to(memory_format=layout)
    for module in network.modules():
        if isinstance(module, nn.InstanceNorm2d | nn.InstanceNorm3d):
            module.forward = partial(_instance_norm, module, layout)  # type: ignore[method-assign]
    network.forward = partial(_forward, network.forward)
    return network


def _instance_norm(module: Any, layout: torch.memory_format, batch: Tensor) -> Tensor:
    """The same numbers as torch's own, by its fastest kernel."""
    normalised = nn.functional.group_norm(batch.contiguous(), batch.shape[1], module.weight, module.bias, module.eps)
    return normalised.contiguous(memory_format=layout)


def _forward(forward: Any, images: Tensor) -> Any:
    def plain(logits: Tensor) -> Tensor:
        return logits.to(torch.float32, memory_format=torch.contiguous_format)

    with torch.autocast("cpu", torch.bfloat16):
        outputs = forward(images)
    return [plain(logits) for logits in outputs] if isinstance(outputs, list) else plain(outputs)
