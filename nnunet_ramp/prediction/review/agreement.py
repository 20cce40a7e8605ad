"""How far the folds of a model disagree on each structure (Zenk et al. 2024 found no better sign of a bad mask)."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor


class FoldAgreement:
    """The Dice between the masks of two folds, pooled over all pairs, and gathered one part of the image at a time."""

    def __init__(self, outputs: int, regions: bool) -> None:
        self._regions = regions
        self._shared, self._marked = np.zeros(outputs), np.zeros(outputs)

    def vote(self, logits: Tensor) -> Tensor:
        """One fold's masks, from its `[output, z, y, x]` logits."""
        return (logits > 0).flatten(1) if self._regions else logits.max(0).indices.flatten()

    def count(self, votes: Sequence[Tensor]) -> None:
        """Add the folds' votes on one part."""
        for vote in votes:
            self._marked += (len(votes) - 1) * self._sizes(vote)
        for one, other in combinations(votes, 2):
            self._shared += 2 * self._sizes(one & other if self._regions else one[one == other])

    def _sizes(self, vote: Tensor) -> np.ndarray:
        return (vote.sum(1) if self._regions else torch.bincount(vote, minlength=len(self._marked))).cpu().numpy()

    def disagreement(self, output: int) -> float | None:
        """From 0 to 1. None with one fold, or if no fold marks a voxel."""
        return float(1 - self._shared[output] / self._marked[output]) if self._marked[output] else None
