"""Logits as `(B, outputs, some voxels)`, a run at a time, so that no temporary has their size.

A CPU is several times faster along whichever axis fills its vectors: the voxels for a few outputs, and the outputs
for many. Only this module knows which of them lies innermost in memory.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding

# Values per run: what fits a CPU's cache, and what keeps a GPU busy.
_CPU_RUN, _GPU_RUN = 2**18, 2**25
_MANY_OUTPUTS = 24


def voxel_runs(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each run's place among the flattened voxels, and a float32 copy of its logits."""
    flat = logits.flatten(2)
    samples, outputs, voxels = flat.shape
    if torch.compiler.is_compiling():
        yield slice(None), flat.to(torch.float32, copy=True)  # Fused code has no temporaries.
        return
    length = max(64, (_CPU_RUN if logits.device.type == "cpu" else _GPU_RUN) // (samples * outputs))
    for start in range(0, voxels, length):
        run = flat[..., start : start + length]
        if _outputs_innermost(outputs):
            if run.is_cpu and run.stride(2) == 1:
                run = run.contiguous()  # Transposing straight from planes that lie far apart thrashes the cache.
            copy = run.new_empty(run.mT.shape, dtype=torch.float32).mT
        else:
            copy = run.new_empty(run.shape, dtype=torch.float32)
        yield slice(start, start + length), copy.copy_(run)


def rows_of(table: Tensor, codes: Tensor) -> Tensor:
    """`(B, X, voxels)`, laid out like a run: for `(B, voxels)` codes, their rows of an `(N, X)` table."""
    if _outputs_innermost(table.shape[1]):
        return embedding(codes, table).mT
    return table.T.contiguous().expand(len(codes), -1, -1).gather(2, codes[:, None].expand(-1, table.shape[1], -1))


def softmax_of(run: Tensor, logarithm: bool = False) -> Tensor:
    """Over the outputs. torch keeps the layout only if the tensor that it is given is contiguous."""
    softmax = torch.log_softmax if logarithm else torch.softmax
    return softmax(run.mT, 2).mT if _outputs_innermost(run.shape[1]) else softmax(run, 1)


def _outputs_innermost(outputs: int) -> bool:
    return outputs >= _MANY_OUTPUTS or torch.compiler.is_compiling()
