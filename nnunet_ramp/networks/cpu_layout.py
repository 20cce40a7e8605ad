"""The memory layout in which a CPU runs nnU-Net's networks fastest. Weights and results stay what they are."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

_Network = TypeVar("_Network", bound=nn.Module)
_THINNEST = 3


def cpu_has_bfloat16() -> bool:
    """Whether it computes in bfloat16 natively. Other CPUs emulate that, many times slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def trains_in_bfloat16(patch: Sequence[int], strides: Sequence[Sequence[int]]) -> bool:
    """Whether this CPU can train a network so. oneDNN gets the gradient of a kernel wrong on a thinner feature map."""
    return cpu_has_bfloat16() and bool((np.divide(patch, np.prod(strides, axis=0)) >= _THINNEST).all())


def laid_out_for_cpu(network: _Network) -> _Network:
    """Put the channels last, where the convolutions need no reordering, and use the faster normalisation kernel."""
    solid = any(isinstance(module, nn.Conv3d) for module in network.modules())
    layout = torch.channels_last_3d if solid else torch.channels_last
    for module in network.modules():
        if isinstance(module, nn.InstanceNorm2d | nn.InstanceNorm3d) and not module.track_running_stats:
            module.forward = partial(_instance_norm, module, layout)  # type: ignore[method-assign]
    return network.to(memory_format=layout)


def _instance_norm(module: Any, layout: torch.memory_format, batch: Tensor) -> Tensor:
    normalised = nn.functional.group_norm(batch.contiguous(), batch.shape[1], module.weight, module.bias, module.eps)
    return normalised.contiguous(memory_format=layout)
