"""Our lines in nnU-Net's training log."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

import numpy as np
import torch
from torch import Tensor

from nnunet_ramp.adapter.preflight import Run
from nnunet_ramp.ingredients.context import over_ranks
from nnunet_ramp.recipe.adaptation import LENGTH_NOTE
from nnunet_ramp.recipe.overrides import flattened

_RECENT_EPOCHS = 5


def introduction(run: Run, epochs: int, steps_per_epoch: int) -> str:
    """What was chosen and why, and every setting. The length is the trainer's, which a subclass may have changed."""
    notes, length = run.notes, {"epochs": epochs, "steps_per_epoch": steps_per_epoch}
    if (epochs, steps_per_epoch) != (run.recipe.epochs, run.recipe.steps_per_epoch):
        notes = [note for note in notes if not note.startswith(LENGTH_NOTE)]
        notes.append(f"{LENGTH_NOTE}{epochs * steps_per_epoch:,} steps, as the trainer's class sets it.")
    settings = flattened(run.recipe.model_dump() | length)
    listed = " ".join(f"{key}={'off' if value is None else value}" for key, value in settings)
    return "\n".join([*notes, f"Recipe: {listed}"])


def epoch_means(steps: Sequence[Mapping[str, Tensor]], names: Sequence[str]) -> tuple[float, dict[str, float]]:
    """The loss, which is NaN if any step's was, and each term over the steps and ranks that measured it."""
    missing = torch.full_like(steps[0]["loss"], torch.nan)
    values = torch.stack([torch.stack([step.get(name, missing) for step in steps]) for name in ("loss", *names)])
    totals = over_ranks(torch.stack([values.nansum(1), (~values.isnan()).sum(1)]))
    loss, *terms = (totals[0] / totals[1]).tolist()
    return loss if values[0].isfinite().all() else np.nan, dict(zip(names, terms, strict=True))


def time_left(starts: Sequence[float], ends: Sequence[float], epochs: int) -> str:
    """At the pace of the last few epochs, whose median passes over the ones that compiled."""
    pace = np.median(np.subtract(ends, starts[: len(ends)])[-_RECENT_EPOCHS:])
    left = timedelta(seconds=round(pace * max(0, epochs - len(ends))))
    return f"{len(ends)} of {epochs} epochs are done. Time left: about {left}"
