"""Training curves, from the log that each checkpoint carries."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nnunet_ramp.annotation.colours import structure_colours
from nnunet_ramp.display.overlays import Picture, png_of
from nnunet_ramp.report.models.runs import ValidatedRun

_TERM_PREFIX = "ramp/"
Log = Mapping[str, Sequence[Any]]


def read_logs(run: ValidatedRun) -> list[Log]:
    return [run.model.load_checkpoint(fold)["logging"] for fold in run.trained_folds]


def main_curves(logs: Sequence[Log], structures: Sequence[str]) -> list[Picture]:
    """One line per fold."""
    dice, loss = _axes("Dice on patches"), _axes("Loss")
    for log in logs:
        by_structure = np.array(log["dice_per_class_or_region"], float).reshape(-1, len(structures)).T
        for values, colour in zip(by_structure, structure_colours(structures).values(), strict=True):
            _line(dice, values, colour)
        _line(loss, log["train_losses"], "#1f4e79", label="training")
        _line(loss, log["val_losses"], "#b3541e", label="validation")
    dice.set_ylim(-0.02, 1.02)
    loss.legend(handles=loss.lines[:2], frameon=False)
    return [
        _picture(dice, "Overlap with the annotations during training. It should rise, then level off."),
        _picture(loss, "The error that training reduces. It may jump where a new kind of training sample sets in."),
    ]


def term_curves(logs: Sequence[Log]) -> list[Picture]:
    """One picture for each quantity of the recipe. A line has a gap where its term was off."""
    pictures = []
    for key in dict.fromkeys(key for log in logs for key in log if key.startswith(_TERM_PREFIX)):
        lines = [np.array(log.get(key, []), float) for log in logs]
        if any(np.isfinite(line).any() for line in lines):
            axes = _axes("")
            for line in lines:
                _line(axes, line, "#1f4e79")
            axes.set_xlim(0.5, max(map(len, lines)) + 0.5)
            pictures.append(_picture(axes, key.removeprefix(_TERM_PREFIX).replace("_", " ")))
    return pictures


def _axes(quantity: str) -> Axes:
    axes = Figure(figsize=(5.4, 3.2), layout="constrained").add_subplot(xlabel="Epoch", ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _line(axes: Axes, values: Any, colour: str, **style: Any) -> None:
    # Without markers, a value between two gaps would not be drawn.
    size = 5 if len(values) <= 30 else 1
    axes.plot(np.arange(1, len(values) + 1), values, color=colour, linewidth=1.2, marker=".", markersize=size, **style)


def _picture(axes: Axes, caption: str) -> Picture:
    assert isinstance(axes.figure, Figure)
    return Picture(png_of(axes.figure), caption)
