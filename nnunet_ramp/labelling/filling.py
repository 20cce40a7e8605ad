"""A case's missing structures, from a model's probabilities and within what its labels allow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import CaseRecord, SliceRange
from nnunet_ramp.storage.dataset.reader import Labels

Probabilities = NDArray[np.float32]
"""`[output, z, y, x]`: a softmax over background and the structures, or one sigmoid per region."""


@dataclass(frozen=True)
class OpenLabels:
    """A case's given labels, and the values that each voxel may still take."""

    given: Labels
    record: CaseRecord
    scheme: LabelScheme

    @property
    def missing(self) -> list[str]:
        return [name for name in self.scheme.structures if name not in self.record.annotated]

    def allows(self, value: int) -> NDArray[np.bool_]:
        """Where `value` changes no annotated structure, takes no given voxel away and heeds the slice ranges.

        Voxels with the ignore label stay as they are: filling them would mix a model's labels into given structures.
        """
        membership = self.scheme.membership()
        by_given = np.zeros(max(len(membership), (self.scheme.ignore or 0) + 1), bool)
        keeps_given = (membership <= membership[value]).all(axis=1)
        by_given[: len(membership)] = self.scheme.possible_values(self.record.annotated)[:, value] & keeps_given
        allowed = by_given[self.given]
        for name, label in self.record.presence.items():
            if isinstance(label, SliceRange) and name in self.missing and value in self.scheme.values[name]:
                slices = np.moveaxis(allowed, label.axis, 0)
                slices[: label.start] = slices[label.stop :] = False
        return np.asarray(allowed | (self.given == value))

    def fill(self, probabilities: Probabilities, regions_class_order: Sequence[int] = ()) -> Labels:
        """The likeliest allowed value of each voxel. Regions are painted in order from 0.5, as nnU-Net does."""
        filled = self.given.copy()
        if self.scheme.has_regions:
            for name, value, probability in zip(
                self.scheme.structures, regions_class_order, probabilities, strict=True
            ):
                if name in self.missing:
                    filled[(probability > 0.5) & self.allows(value)] = value
            return filled
        highest = probabilities[0].copy()
        for name in self.missing:
            (value,) = self.scheme.values[name]
            wins = (probabilities[value] > highest) & self.allows(value)
            filled[wins], highest[wins] = value, probabilities[value][wins]
        return filled

    def accept(self, filled: Labels, changed: Labels) -> Labels:
        """`filled`, with those of the changes that the given labels allow."""
        accepted = filled.copy()
        for value in np.unique(changed[changed != filled]).tolist():
            accepted[(changed == value) & self.allows(value)] = value
        return accepted

    def beliefs(self, probabilities: Probabilities) -> "Beliefs":
        total = None
        if not self.scheme.has_regions:
            total = probabilities[0] + np.finfo(np.float32).tiny
            for (value,) in (self.scheme.values[name] for name in self.missing):
                total += probabilities[value] * self.allows(value)
        return Beliefs(self, probabilities, total)


@dataclass(frozen=True)
class Beliefs:
    """The model's probabilities, given the labels. One structure at a time, since each is a whole volume."""

    labels: OpenLabels
    probabilities: Probabilities
    total: NDArray[np.float32] | None
    """What the softmax leaves to the allowed values. None for regions."""

    def of(self, name: str) -> NDArray[np.float32]:
        scheme = self.labels.scheme
        members = scheme.values[name]
        allowed = np.logical_or.reduce([self.labels.allows(value) for value in members])
        if self.total is None:
            belief = self.probabilities[scheme.structures.index(name)] * allowed
        else:
            belief = self.probabilities[members[0]] * allowed / self.total
        belief[np.isin(self.labels.given, members, kind="sort")] = 1
        return np.asarray(belief)


def uncertainty(mask: NDArray[np.bool_], belief: NDArray[np.float32]) -> float:
    """From 0 to 1: one minus the soft Dice between a filled mask and the probabilities that it came from.

    That is the share of the structure that the model itself expects to be wrong, whatever its size. For an empty mask
    it is how near the likeliest voxel came to a half.
    """
    if not mask.any():
        return min(2 * float(belief.max()), 1.0)
    return 1 - 2 * float(belief[mask].sum(dtype=float)) / (int(mask.sum()) + float(belief.sum(dtype=float)))
