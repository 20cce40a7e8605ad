"""Label completion by the teacher, for the structures that it has learnt."""

from typing import Any

import torch
from torch import Tensor

from nnunet_ramp.functional import teaching
from nnunet_ramp.functional.marginal import dice_of, running_counts
from nnunet_ramp.functional.target import Target
from nnunet_ramp.functional.voxel_sums import overlap_counts
from nnunet_ramp.ingredients.context import Hardware, Moment, over_ranks
from nnunet_ramp.recipe.settings import Completion


class Completer:
    """Keeps the teacher's running Dice on real labels, and leaves a structure open until that is good enough.

    A teacher that has not learnt a structure yet is sure that it is background, and would teach it away.
    """

    def __init__(self, settings: Completion, structures: int, hardware: Hardware) -> None:
        self.settings = settings
        self._counts = torch.zeros((3, structures), device=hardware.device)
        self._compiled_complete = hardware.compile(self._complete)

    def is_due(self, moment: Moment) -> bool:
        # The last step of each round, so that the pictures at an epoch's end show completed labels.
        return moment.progress >= self.settings.start and (moment.number + 1) % int(self.settings.every) == 0

    def complete(self, logits: Tensor, given: Target, moment: Moment) -> Target:
        filled, self._counts, measurements = self._compiled_complete(logits, given, self._counts)
        moment.measurements.update(measurements)
        return filled

    def _complete(self, logits: Tensor, given: Target, record: Tensor) -> tuple[Target, Tensor, dict[str, Tensor]]:
        counts = over_ranks(overlap_counts(logits, given))
        record = running_counts(record, counts, counts.sum(0) > 0)
        learnt = dice_of(record) >= self.settings.min_dice
        filled = teaching.completed(logits, given, self.settings.confidence, learnt)
        passed = (filled.codes != given.codes) & learnt.any()
        gate = teaching.share_of(passed, teaching.open_voxels(given))
        return filled, record, {"completion_gate": gate, "structures_learnt": learnt.float().sum()}

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self._counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts.copy_(state["counts"])
