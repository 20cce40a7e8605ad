"""What `find_best` found."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nnunet_ramp.evaluation.metrics.bootstrap import Estimate
from nnunet_ramp.evaluation.score_text import estimate_text
from nnunet_ramp.selection.postprocessing import (
    Decision,
    Step,
)
from nnunet_ramp.storage.model.trained_model import Model
from nnunet_ramp.tables import aligned


@dataclass(frozen=True)
class Candidate:
    """A model, or an ensemble of two."""

    models: tuple[Model, ...]
    dice: Estimate
    """The mean over structures."""
    structures: Mapping[str, float]

    @property
    def name(self) -> str:
        return " + ".join(model.name for model in self.models)


@dataclass(frozen=True, repr=False)
class Selection:
    """The ranked models, and the postprocessing of the best. Printing it gives what the command prints."""

    candidates: tuple[Candidate, ...]
    """Best first. In a tie, a single model comes before an ensemble."""
    folds: tuple[int, ...]
    decisions: tuple[Decision, ...]
    postprocessed: Candidate
    """The best candidate after the adopted steps."""
    folder: Path
    """Holds `postprocessing.pkl`, `plans.json` and the `postprocessed` cross-validation predictions."""
    commands: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    @property
    def steps(self) -> list[Step]:
        return [decision.step for decision in self.decisions if decision.adopted]

    def __repr__(self) -> str:
        return f"<Selection {self.best.name}: Dice {self.postprocessed.dice.mean:.3f}, best of {len(self.candidates)}>"

    def __str__(self) -> str:
        rows = [["Model", "Dice", "Cases"]]
        rows += [[each.name, estimate_text(each.dice, 4), str(each.dice.cases)] for each in self.candidates]
        lines = [f"Cross-validation over folds {' '.join(map(str, self.folds))}, on annotated structures:", ""]
        lines += [aligned(rows), "", f"Best: {self.best.name}", "", "Keeping only the largest component of"]
        for decision in self.decisions:
            lines.append(
                f"  {decision.step.name}: {'adopted' if decision.adopted else 'not adopted'} ({decision.reason})"
            )
        lines.append(f"Dice after postprocessing: {estimate_text(self.postprocessed.dice, 4)}")
        lines.append("These cases made the choice, so expect somewhat less on new ones.")
        ours = f"  nnunet-ramp predict {self.folder.parent.name} INPUT -o OUTPUT_FOLDER"
        stock = ["Or, after `nnunet-ramp prepare`, with:", *(f"  {each}" for each in self.commands)]
        return "\n".join([*lines, *self.notes, "", "Predict with:", ours, *stock])
