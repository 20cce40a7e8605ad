"""From a sample's label values and what its case annotates, to codes and the classes that each allows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnunet_ramp.annotation.labels import LabelScheme

Flags = NDArray[np.bool_]


class CodeRows(NamedTuple):
    """Some rows of a `Codebook`."""

    allowed: Flags
    known: Flags


@dataclass(frozen=True)
class Classes:
    structures: tuple[str, ...]
    regions: bool
    membership: Flags
    """`[class, structure]`. Label values that belong to the same regions are one class."""
    by_value: Tensor
    """Each label value's class, and -1 for the ignore label."""

    @classmethod
    def of(cls, scheme: LabelScheme) -> Self:
        return cls._of(tuple(scheme.values.items()), scheme.ignore)

    @classmethod
    @cache
    def _of(cls, values: tuple[tuple[str, tuple[int, ...]], ...], ignore: int | None) -> Self:
        scheme = LabelScheme(dict(values), ignore)
        membership = scheme.membership()
        by_value = np.arange(len(membership))
        if scheme.has_regions:
            membership, by_value = np.unique(membership, axis=0, return_inverse=True)
        # nnU-Net's ignore label is the value after the highest.
        return cls(scheme.structures, scheme.has_regions, membership, torch.tensor([*by_value.ravel(), -1]).int())

    @property
    def ignored(self) -> CodeRows:
        return CodeRows(np.ones((1, len(self.membership)), bool), np.zeros((1, len(self.structures)), bool))

    def of_values(self, labels: Tensor) -> Tensor:
        return self.by_value.index_select(0, labels.flatten().int()).view(labels.shape)

    def coded(
        self, classes: Tensor, annotated: Collection[str], absent: Mapping[str, Tensor]
    ) -> tuple[Tensor, CodeRows]:
        """The codes of a map of stored classes, in which `absent` says where other structures are known not to be.

        Two classes cannot be told apart when the annotated structures agree on them. So an unannotated structure may
        lie anywhere in the background, and an unannotated inner region anywhere inside its parent.
        """
        is_annotated = np.array([name in annotated for name in self.structures])
        seen = np.packbits(self.membership & is_annotated, axis=1)
        codes, allowed = classes, (seen[:, None] == seen[None]).all(2)
        known = np.tile(is_annotated, (len(allowed), 1))
        for name, where in absent.items():
            structure = self.structures.index(name)
            without = allowed & ~self.membership[:, structure]
            # Where an outline contradicts the range, the outline wins.
            holds = without.any(1)
            told = known.copy()
            told[:, structure] = holds
            codes = codes + len(allowed) * where
            used = np.bincount(codes.flatten(), minlength=2 * len(allowed)) > 0
            codes = torch.from_numpy(np.cumsum(used) - 1)[codes]
            allowed = np.concatenate([allowed, np.where(holds[:, None], without, allowed)])[used]
            known = np.concatenate([known, told])[used]
        if self.regions:
            known = ~((allowed @ self.membership) & (allowed @ ~self.membership))
        return codes, CodeRows(allowed, known)
