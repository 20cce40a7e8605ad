"""What `complete` made."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_ramp.labelling.review import Review
from nnunet_ramp.prediction.review.page import REVIEW_FILE
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.storage.model.choice import Choice
from nnunet_ramp.tables import aligned


@dataclass(frozen=True, repr=False)
class CompletedDataset:
    """Printing it gives what the command prints."""

    dataset: Dataset
    choice: Choice
    review: tuple[Review, ...]
    """The cases that were filled in, most uncertain first."""
    folds: int
    """How many the splits have. With none, train fold `all`."""
    mirroring: bool
    """False where the model was trained without, as ours are when a structure is one-sided."""
    commands: tuple[str, ...]
    """Those that plan the new dataset and train on it."""
    stock_command: str
    """In place of the last: the training with stock nnU-Net alone."""

    @property
    def review_file(self) -> Path:
        return self.dataset.raw / REVIEW_FILE

    def __repr__(self) -> str:
        return f"<CompletedDataset {self.dataset.name}: {len(self.review)} cases filled in>"

    def __str__(self) -> str:
        rows = [["Review first", "Uncertainty", "Structure"]]
        for review in self.review[:10]:
            first = review.filled[0]
            rows.append(
                [review.case, f"{first.uncertainty:.3f}", first.structure + ("" if first.voxels else " (empty)")]
            )
        lines = [
            f"Wrote {self.dataset.raw}.",
            f"{len(self.review)} cases hold model-labelled structures, from {self.choice}"
            + (", with postprocessing." if self.choice.postprocessing else "."),
        ]
        if empty := sum(bool(review.empty) for review in self.review):
            lines.append(f"In {empty} of them a structure was left empty, and training will take it as absent there.")
        lines += ["", aligned(rows), f"The whole list is {self.review_file}.", "", "Train on it with:"]
        lines += [f"  {command}" for command in self.commands]
        lines += [
            "Stock nnU-Net trains on it too:",
            f"  {self.stock_command}",
        ]
        if not self.mirroring:
            lines.append("That trainer does not mirror, like the model above: mirroring mixes up one-sided structures.")
        if self.folds:
            folds = "fold 0" if self.folds == 1 else f"folds 0 to {self.folds - 1}"
            lines.append(f"The splits have {folds}, and validate only on cases that were complete before.")
            if self.folds < 5:
                lines.append("Train no other numbered fold: nnU-Net would validate it on model-labelled cases.")
        else:
            lines.append("Train fold all: no case that was complete before can be held out to validate on.")
        lines.append(
            "Cross-validation on this dataset is no independent estimate: the model that filled in the labels has seen "
            "the same cases. Judge the result on a separate test set."
        )
        return "\n".join(lines)
