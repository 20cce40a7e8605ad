"""The one target type of real, vicinal, unlabelled, completed and mixed samples.

A voxel holds a code, and a small table says which classes each code allows. A real label allows one class. The
background of a partly labelled case allows background and every structure that the case does not annotate. So a target
takes the same memory for any number of structures.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from nnunet_ramp.functional.voxel_runs import rows_of

IGNORED = 0
"""The code of voxels that neither a loss nor a teacher looks at: padding, and nnU-Net's ignore label."""

_BARRED = -1e9


@dataclass(frozen=True)
class Codebook:
    """What N codes say about C classes and K structures.

    A class is what a voxel can be. Class 0 is background. Where structures exclude each other, each is a class; under
    region-based labels, each combination of regions that occurs is one.
    """

    allowed: Tensor
    """`(N, C)` bool: the voxel is one of these classes."""
    known: Tensor
    """`(N, K)` bool: the structures that Dice scores at the voxel. The allowed classes agree on each of them."""
    membership: Tensor
    """`(C, K)` float: 1 where the class is part of the structure."""
    regions: bool = False
    """Whether the network has a sigmoid output per structure, and not a softmax over the classes."""

    @property
    def inside(self) -> Tensor:
        """`(N, K)` bool: the structures that the voxel is known to be part of."""
        return self.known & (self.allowed.float() @ self.membership > 0)

    @property
    def barrier(self) -> Tensor:
        """`(N, C)`: added to logits, it puts the classes that are not allowed out of a softmax's reach."""
        return ~self.allowed * _BARRED

    def per_output(self, per_structure: Tensor) -> Tensor:
        """`(..., K)` as floats in the order of the network's outputs, with 0 for background."""
        return pad(per_structure.float(), (int(not self.regions), 0))


@dataclass(frozen=True)
class Blend:
    """The soft labels of vicinal examples: M maps of classes, each of which has a share of a voxel."""

    classes: Tensor
    """`(B, M, *space)` integers."""
    shares: Tensor
    """`(B, M, *space)`. What they leave of 1 falls to the voxel's code."""


@dataclass(frozen=True)
class Target:
    codes: Tensor
    """`(B, 1, *space)` integers: rows of the codebook."""
    book: Codebook
    blend: Blend | None = None

    def changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        """With the same change to each `(B, ., *space)` map. A voxel that it sets to 0 is ignored."""
        blend = self.blend and Blend(change(self.blend.classes), change(self.blend.shares))
        return replace(self, codes=change(self.codes), blend=blend)

    def __getitem__(self, samples: slice) -> Self:
        return self.changed(lambda values: values[samples])

    def downsampled(self, shape: torch.Size) -> Self:
        """The voxels that nnU-Net's deep supervision keeps at a whole fraction of the size."""
        steps = [max(1, size // wanted) for size, wanted in zip(self.codes.shape[2:], shape, strict=True)]
        return self.changed(lambda values: values[tuple(slice(step // 2, None, step) for step in (1, 1, *steps))])

    def looked_up(self, table: Tensor) -> Tensor:
        """`(B, X, *space)`: each voxel's row of an `(N, X)` table."""
        return rows_of(table, self.codes.flatten(1)).unflatten(2, self.codes.shape[2:])

    @property
    def counted(self) -> Tensor:
        return self.codes != IGNORED

    @property
    def remainder(self) -> Tensor:
        """`(B, 1, *space)`: the share of each voxel that its code speaks for."""
        if self.blend is None:
            return torch.ones_like(self.codes, dtype=torch.float32)
        return (1 - self.blend.shares.sum(1, keepdim=True)).clamp_min(0)

    @property
    def known(self) -> Tensor:
        """`(B, K, *space)` bool. It grows with K, so the default's step does without it."""
        return self.looked_up(self.book.known)

    @property
    def probabilities(self) -> Tensor:
        """`(B, K, *space)`, 0 wherever the structure is not known. It grows with K, like `known`."""
        outputs = self.blended(self.looked_up(self.book.per_output(self.book.inside)))
        return outputs if self.book.regions else outputs[:, 1:]

    def blended(self, of_codes: Tensor) -> Tensor:
        """`(B, C, *space)` probabilities that hold for the codes, with the blend's shares in their place."""
        if self.blend is None:
            return of_codes
        return (of_codes * self.remainder).scatter_add(1, self.blend.classes.long(), self.blend.shares)


def structure_probabilities(logits: Tensor, regions: bool) -> Tensor:
    """A network's output in the layout of `Target.probabilities`."""
    return logits.float().sigmoid() if regions else logits.float().softmax(1)[:, 1:]
