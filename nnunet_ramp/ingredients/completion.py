"""Label completion by the teacher, for the structures that it has learnt."""

from typing import Any

import torch
from torch import Tensor, distributed

from nnunet_ramp.functional import teaching
from nnunet_ramp.functional.marginal import overlap_counts
from nnunet_ramp.functional.target import Target
from nnunet_ramp.ingredients.context import Hardware, Moment
from nnunet_ramp.recipe.settings import Completion

_MEMORY = 0.95


class Completer:
    """Keeps the teacher's running Dice on real labels, and leaves a structure open until that is good enough.

    A teacher that has not learnt a structure yet is sure that it is background, and would teach it away.
    """

    def __init__(self, settings: Completion, structures: int, hardware: Hardware) -> None:
        self.settings = settings
        self._counts = torch.zeros((3, structures), device=hardware.device)
        self._overlap_counts = hardware.compile(overlap_counts)
        self._filled = hardware.compile(_filled)

    def complete(self, logits: Tensor, given: Target, moment: Moment) -> Target:
        counts = self._overlap_counts(logits, given).float()
        if distributed.is_initialized():
            distributed.all_reduce(counts)
        # A rare structure keeps its record through the batches that say nothing about it.
        self._counts = torch.where(counts.sum(0) > 0, self._counts * _MEMORY + counts, self._counts)
        hits, false_alarms, misses = self._counts
        learnt = 2 * hits / (2 * hits + false_alarms + misses).clamp_min(1e-6) >= self.settings.min_dice
        filled, moment.measurements["completion_gate"] = self._filled(logits, given, self.settings.confidence, learnt)
        moment.measurements["structures_learnt"] = learnt.float().sum()
        return filled

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self._counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts.copy_(state["counts"])


def _filled(logits: Tensor, given: Target, confidence: float, learnt: Tensor) -> tuple[Target, Tensor]:
    """The completed target, and the share of the open voxels that it settles."""
    filled = teaching.completed(logits, given, confidence, learnt)
    passed = (filled.known & ~given.known).amax(1, keepdim=True)
    return filled, teaching.share_of(passed, teaching.open_voxels(given))
