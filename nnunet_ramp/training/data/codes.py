"""From a sample's label values and what its case annotates, to codes and the classes that each allows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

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
    scheme: LabelScheme
    membership: Flags
    """`[class, structure]`. Label values that belong to the same regions are one class."""
    by_value: Tensor
    """Each label value's class, and -1 for the ignore label."""
    some_value: NDArray[np.intp]
    """A label value of each class."""

    @classmethod
    def of(cls, scheme: LabelScheme) -> Self:
        return cls._of(tuple(scheme.values.items()), scheme.ignore, tuple(scheme.unions.items()))

    @classmethod
    @cache
    def _of(cls, values: tuple[Any, ...], ignore: int | None, unions: tuple[Any, ...]) -> Self:
        scheme = LabelScheme(dict(values), ignore, dict(unions))
        membership = scheme.membership()
        some_value = by_value = np.arange(len(membership))
        if scheme.has_regions:
            membership, some_value, by_value = np.unique(membership, True, True, axis=0)
        # nnU-Net's ignore label is the value after the highest.
        return cls(scheme, membership, torch.tensor([*by_value.ravel(), -1]).int(), some_value)

    @property
    def ignored(self) -> CodeRows:
        return CodeRows(np.ones((1, len(self.membership)), bool), np.zeros((1, len(self.scheme.values)), bool))

    def stand_ins(self, annotated: Collection[str]) -> Tensor:
        """`(classes,)`: whether a stored voxel of this class is one of a union, and so may be another."""
        return torch.tensor([False, *(name not in annotated for name in self.scheme.structures)])

    def of_values(self, labels: Tensor) -> Tensor:
        return self.by_value.index_select(0, labels.flatten().int()).view(labels.shape)

    def coded(
        self, classes: Tensor, annotated: Collection[str], absent: Mapping[str, Tensor]
    ) -> tuple[Tensor, CodeRows]:
        """The codes of a map of stored classes, in which `absent` says where other structures are known not to be."""
        codes, allowed = classes, self.scheme.possible_values(annotated)[np.ix_(self.some_value, self.some_value)]
        known = np.tile([name in annotated for name in self.scheme.structures], (len(allowed), 1))
        for name, where in absent.items():
            structure = self.scheme.structures.index(name)
            without = allowed & ~self.membership[:, structure]
            # Where an outline contradicts the range, the outline wins.
            holds = np.asarray(without.any(1))
            told = known.copy()
            told[:, structure] = holds
            codes = codes + len(allowed) * where
            used = np.bincount(codes.flatten(), minlength=2 * len(allowed)) > 0
            codes = torch.from_numpy(np.cumsum(used) - 1)[codes]
            allowed = np.concatenate([allowed, np.where(holds[:, None], without, allowed)])[used]
            known = np.concatenate([known, told])[used]
        if self.scheme.has_regions:
            known = ~((allowed @ self.membership) & (allowed @ ~self.membership))
        return codes, CodeRows(allowed, known)
