"""The score that ranks masks for review, from 0 for a sure mask to 1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.prediction.review.agreement import FoldAgreement

_FAINT = 0.01
"""Lower probabilities do not count. A whole scan's worth of them would outweigh a small structure."""


def structure_outputs(scheme: LabelScheme) -> dict[str, int]:
    """The network's output for each structure."""
    return {name: place if scheme.has_regions else own[0] for place, (name, own) in enumerate(scheme.values.items())}


class Doubts:
    """Gathers what the score needs, one part of an image at a time."""

    def __init__(self, scheme: LabelScheme, outputs: int) -> None:
        self.folds = FoldAgreement(outputs, scheme.has_regions)
        self._outputs = structure_outputs(scheme)
        self._members = dict(zip(self._outputs.values(), scheme.values.values(), strict=True))
        self._voxels, self._inside, self._total, self._peak = np.zeros((4, outputs))

    def add(self, outputs: NDArray[np.intp], probabilities: NDArray[np.float32], labels: NDArray[Any]) -> None:
        for output, belief in zip(outputs.tolist(), probabilities, strict=True):
            if output not in self._members:
                continue
            mask = np.isin(labels, self._members[output], kind="sort")
            self._voxels[output] += np.count_nonzero(mask)
            self._inside[output] += belief[mask].sum()
            self._total[output] += belief[belief > _FAINT].sum()
            self._peak[output] = max(self._peak[output], belief.max())

    def scores(self) -> dict[str, float]:
        """By structure: the disagreement between folds where there are several, and else the model's own doubt."""
        between = {name: self.folds.disagreement(output) for name, output in self._outputs.items()}
        return {name: self._own(self._outputs[name]) if score is None else score for name, score in between.items()}

    def _own(self, output: int) -> float:
        """One minus the soft Dice between a mask and its probabilities: the share that the model expects to be wrong.

        For an empty mask it is how near the likeliest voxel came to a half.
        """
        if not self._voxels[output]:
            return min(2 * float(self._peak[output]), 1.0)
        return max(float(1 - 2 * self._inside[output] / (self._voxels[output] + self._total[output])), 0.0)
