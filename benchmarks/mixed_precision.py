"""Training in bfloat16 on a CPU that has it, as nnU-Net trains in float16 on a GPU. It about halves a step."""

from functools import partial
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, nn


def use_bfloat16() -> None:
    """From now on, every network that a trainer of this process builds, for any method, computes in bfloat16."""
    build = nnUNetTrainer.build_network_architecture

    def build_mixed(plans_manager: Any, *arguments: Any, **options: Any) -> nn.Module:
        network = build(plans_manager, *arguments, **options)
        is_2d = network.encoder.conv_op is nn.Conv2d
        network.to(memory_format=torch.channels_last if is_2d else torch.channels_last_3d)
        for module in network.modules():
            if isinstance(module, nn.InstanceNorm2d | nn.InstanceNorm3d):
                module.forward = partial(_instance_norm, module)  # type: ignore[method-assign]
        network.forward = partial(_forward, network.forward)
        return network

    nnUNetTrainer.build_network_architecture = staticmethod(build_mixed)


def _instance_norm(module: Any, batch: Tensor) -> Tensor:
    """The same numbers as torch's own, which would leave the channels-last layout and come back."""
    normalised = partial(
        nn.functional.batch_norm, weight=module.weight, bias=module.bias, training=True, eps=module.eps
    )
    return torch.cat([normalised(sample, None, None) for sample in batch.split(1)])


def _forward(forward: Any, images: Tensor) -> Any:
    def plain(logits: Tensor) -> Tensor:
        return logits.to(torch.float32, memory_format=torch.contiguous_format)

    with torch.autocast("cpu", torch.bfloat16):
        outputs = forward(images)
    return [plain(logits) for logits in outputs] if isinstance(outputs, list) else plain(outputs)
