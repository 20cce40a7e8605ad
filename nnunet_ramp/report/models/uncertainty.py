"""How unsure a model is of each voxel, from 0 to 1."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.storage.dataset.reader import Labels

_NEGLIGIBLE = 1e-6


class UncertaintyMap:
    """Entropy in bits, capped at the 1 of a tie between two labels. It is gathered one output at a time.

    Regions are independent, so the highest entropy counts. They can also be sure and contradict each other, as when two
    siblings claim a voxel. Only one of them gets it, so the voxel is wholly uncertain.
    """

    def __init__(self, scheme: LabelScheme, labels: Labels) -> None:
        """`labels` is the prediction that the probabilities gave."""
        self._regions, self._labels = scheme.has_regions, labels
        self._membership = scheme.membership()
        self._entropy = np.zeros(labels.shape, np.float32)
        # Of the regions that each voxel's label belongs to, those that have yet to claim it.
        self._unclaimed = self._membership.sum(axis=1, dtype=np.int16)[labels] if self._regions else None

    def add(self, output: int, probability: NDArray[np.float32], box: tuple[slice, ...] = ()) -> None:
        possible = probability > _NEGLIGIBLE
        chance, entropy = probability[possible].clip(0, 1), self._entropy[box]
        if self._unclaimed is None:
            entropy[possible] += entr(chance)
            return
        claims, belongs = chance > 0.5, self._membership[self._labels[box][possible], output]
        self._unclaimed[box][possible] -= claims & belongs
        doubt = np.where(claims & ~belongs, 1, entr(chance) + entr(1 - chance))
        entropy[possible] = np.maximum(entropy[possible], doubt)

    def finished(self) -> NDArray[np.float32]:
        bits = np.minimum(self._entropy / np.float32(np.log(2)), 1)
        return bits if self._unclaimed is None else np.where(self._unclaimed > 0, np.float32(1), bits)
