"""A model's cross-validation, or its fold `all`: the saved predictions, and new ones where the page needs them."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.errors import RampError
from nnunet_ramp.report.models.uncertainty import UncertaintyMap
from nnunet_ramp.report.scans import Scans
from nnunet_ramp.storage.dataset.reader import Labels
from nnunet_ramp.storage.dataset.splits import leaking_cases
from nnunet_ramp.storage.folders import VALIDATION
from nnunet_ramp.storage.model.choice import Choice, parse_fold
from nnunet_ramp.storage.model.probabilities import LabelsSoFar, saved_outputs
from nnunet_ramp.storage.model.trained_model import FINAL_CHECKPOINT, Fold, Model

if TYPE_CHECKING:
    from nnunet_ramp.prediction.predictor import Predictor

_CHECKPOINTS = (FINAL_CHECKPOINT, "checkpoint_best.pth")
_SAME_PREDICTION = 0.97
"""Of the voxels that either of two label maps marks. Another device rounds a few of them the other way."""


@dataclass
class ValidatedRun:
    scans: Scans
    model: Model
    folds: tuple[Fold, ...]
    predictions: dict[str, Path]
    _loaded: "dict[Choice, Predictor]" = field(default_factory=dict)
    """The predictor that was used last."""

    @property
    def on_training_cases(self) -> bool:
        return self.folds == ("all",)

    @property
    def trained_folds(self) -> list[Fold]:
        """Those whose weights have not been deleted, unless the dataset is no longer read as they expect."""
        if self.model.plans()["image_reader_writer"] != type(self.scans.reader.nnunet).__name__:
            return []
        return [fold for fold in self.model.trained_folds() if fold in self.folds]

    def is_current(self) -> bool:
        """False if a fold is left over from before the dataset changed."""
        try:
            self.model.check_trained_on(self.scans.dataset, self.folds)
        except RampError:
            return False
        return True

    def shares_patients(self) -> bool:
        """Whether a fold was scored on a patient it trained on. Our trainers refuse such splits, and stock's do not."""
        splits = self.scans.splits if self.scans.splits_files else []
        return any(leaking_cases(split, self.scans.table) for fold, split in enumerate(splits) if fold in self.folds)

    def predicted_labels(self, case: str) -> Labels:
        """The saved prediction, or a new one of a case that was never validated."""
        if case in self.predictions:
            return self.scans.label_map(self.predictions[case])[0]
        image, properties = self.scans.reader.image(self.scans.files[case].images)
        return self._predictor(self.trained_folds[0], FINAL_CHECKPOINT).predict(image, properties["spacing"]).labels

    def uncertainty(self, case: str) -> NDArray[np.float32] | None:
        """Of the saved prediction. None if neither saved probabilities nor a checkpoint give that prediction."""
        saved, path = self.predicted_labels(case), self.predictions[case]
        # A later validation without --npz leaves the old probabilities behind, and --val_best uses other weights.
        with contextlib.suppress(RampError):
            if (found := self._from_file(path.with_name(f"{case}.npz"), saved)) is not None:
                return found
        fold = parse_fold(path.parents[1].name.removeprefix("fold_"))
        for checkpoint in (name for name in _CHECKPOINTS if (self.model.fold(fold) / name).is_file()):
            if (found := self._from_weights(self._predictor(fold, checkpoint), case, saved)) is not None:
                return found
        return None

    def _from_file(self, path: Path, saved: Labels) -> NDArray[np.float32] | None:
        implied, found = LabelsSoFar(self.scans.dataset_json, saved.shape), UncertaintyMap(self.scans.scheme, saved)
        for output, probability in enumerate(saved_outputs(path)):
            if probability.shape != saved.shape:
                return None
            implied.add(output, probability)
            found.add(output, probability)
        return found.finished() if _agree(implied.labels, saved) else None

    def _from_weights(self, predictor: "Predictor", case: str, saved: Labels) -> NDArray[np.float32] | None:
        image, properties = self.scans.reader.image(self.scans.files[case].images)
        labels, found = np.zeros_like(saved), UncertaintyMap(self.scans.scheme, saved)
        for piece in predictor.pieces(image, properties["spacing"]):
            labels[piece.box] = predictor.labels_of(piece)
            for output, probability in zip(piece.outputs.tolist(), piece.probabilities, strict=True):
                found.add(output, probability, piece.box)
        return found.finished() if _agree(labels, saved) else None

    def _predictor(self, fold: Fold, checkpoint: str) -> "Predictor":
        from nnunet_ramp.prediction.predictor import Predictor, find_device

        choice = Choice((self.model,), (fold,), checkpoint=checkpoint)
        if choice not in self._loaded:
            self._loaded.clear()
            self._loaded[choice] = Predictor(choice, find_device(None))
        return self._loaded[choice]


def _agree(labels: NDArray[Any], saved: NDArray[Any]) -> bool:
    marked = (labels > 0) | (saved > 0)
    return not marked.any() or bool((labels == saved)[marked].mean() >= _SAME_PREDICTION)


def runs_of(scans: Scans, model: Model) -> list[ValidatedRun]:
    """Fold `all` stays apart from the numbered folds, since it has seen the cases that it is scored on."""
    runs = []
    if folds := model.validated_folds():
        runs.append(ValidatedRun(scans, model, tuple(folds), model.cross_validation_predictions()))
    if (model.fold("all") / VALIDATION / "summary.json").is_file():
        runs.append(ValidatedRun(scans, model, ("all",), model.fold_predictions("all")))
    return runs
