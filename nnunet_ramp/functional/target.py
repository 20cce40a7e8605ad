"""The one target type of real, vicinal, unlabelled, completed and mixed samples."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Target:
    """Probabilities of the K structures, and which of them are known, per sample and voxel.

    Background has no channel. For structures that exclude each other it is the `remainder`, and that stands for
    "background or any structure that is not known here".
    """

    probabilities: Tensor
    """`(B, K, *space)` float32, 0 wherever the structure is not known."""
    known: Tensor
    """`(B, K, *space)` bool. Spatial axes have length 1 when nothing varies along them."""
    counted: Tensor | None = None
    """`(B, 1, *space)` bool, False at nnU-Net's ignore label. None counts every voxel."""
    regions: bool = False
    """Whether the structures may overlap, each with its own sigmoid output."""

    @property
    def remainder(self) -> Tensor:
        return (1 - self.probabilities.sum(1, keepdim=True)).clamp_min(0)

    @property
    def supervised(self) -> Tensor:
        """Where a loss may look: known, and not ignored."""
        return self.known if self.counted is None else self.known & self.counted

    def __getitem__(self, samples: slice) -> Self:
        counted = None if self.counted is None else self.counted[samples]
        return replace(self, probabilities=self.probabilities[samples], known=self.known[samples], counted=counted)

    def downsampled(self, shape: torch.Size) -> Self:
        """The voxels that nnU-Net's deep supervision keeps at a whole fraction of the size. Soft values stay soft."""

        def pick(values: Tensor) -> Tensor:
            steps = [max(1, size // wanted) for size, wanted in zip(values.shape[2:], shape, strict=True)]
            return values[tuple(slice(step // 2, None, step) for step in (1, 1, *steps))]

        counted = None if self.counted is None else pick(self.counted)
        return replace(self, probabilities=pick(self.probabilities), known=pick(self.known), counted=counted)


def structure_probabilities(logits: Tensor, regions: bool) -> Tensor:
    """A network's output in the layout of `Target.probabilities`."""
    return logits.float().sigmoid() if regions else logits.float().softmax(1)[:, 1:]


def exclusive_target(labels: Tensor, shares: Tensor | None, known: Tensor, ignore: int | None) -> Target:
    """The target of M label maps `(B, M, *space)`, each voxel counting with its share, or fully without `shares`.

    `known` is `(B, K, ...)`, and the maps hold only structures that are known.
    """
    counted = None
    labels = labels.long()
    if ignore is not None:
        counted = (labels != ignore).all(1, keepdim=True)
        labels = labels * counted
    probabilities = labels.new_zeros((len(labels), known.shape[1] + 1, *labels.shape[2:]), dtype=torch.float32)
    if shares is None:
        probabilities.scatter_(1, labels, 1.0)
    else:
        probabilities.scatter_add_(1, labels, shares)
    return Target(probabilities[:, 1:], known, counted)


def region_target(labels: Tensor, inside: Tensor, outside: Tensor, ignore: int | None) -> Target:
    """The target of a label map `(B, 1, *space)` under region-based labels.

    `inside` and `outside` are `(B, K, values)`: whether a voxel with that value surely is, or is not, in the region.
    """
    counted = None if ignore is None else labels != ignore
    values = (labels if counted is None else labels * counted).long().flatten(2).expand(-1, inside.shape[1], -1)
    shape = (*inside.shape[:2], *labels.shape[2:])
    return Target(
        inside.gather(2, values).view(shape).float(), (inside | outside).gather(2, values).view(shape), counted, True
    )
