"""A model's cross-validation, or its fold `all`: the saved predictions, and new ones where the page needs them."""

import contextlib
import io
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from nnunet_ramp.errors import RampError
from nnunet_ramp.report.scans import Scans
from nnunet_ramp.storage.dataset.reader import Labels
from nnunet_ramp.storage.dataset.splits import leaking_cases
from nnunet_ramp.storage.folders import VALIDATION
from nnunet_ramp.storage.model.trained_model import FINAL_CHECKPOINT, Fold, Model

_CHECKPOINTS = (FINAL_CHECKPOINT, "checkpoint_best.pth")
_SAME_PREDICTION = 0.97
"""Of the voxels that either of two label maps marks. Another device rounds a few of them the other way."""


@dataclass
class ValidatedRun:
    scans: Scans
    model: Model
    folds: tuple[Fold, ...]
    predictions: dict[str, Path]
    _predictors: dict[tuple[Model, Fold, str], Any] = field(default_factory=dict)

    @property
    def on_training_cases(self) -> bool:
        return self.folds == ("all",)

    @property
    def trained_folds(self) -> list[Fold]:
        """Those whose weights have not been deleted."""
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
        return self._predict(self.model, self.trained_folds[0], FINAL_CHECKPOINT, case)[0]

    def uncertainty(self, case: str) -> NDArray[np.float32] | None:
        """Of the saved prediction. None if neither saved probabilities nor a checkpoint give that prediction."""
        saved, path = self.predicted_labels(case), self.predictions[case]
        regions = self.scans.scheme.has_regions
        # A later validation without --npz leaves the old probabilities behind, and --val_best uses other weights.
        with contextlib.suppress(FileNotFoundError, EOFError, BadZipFile):
            with path.with_name(f"{case}.npz").open("rb") as file:
                probabilities = np.load(file)["probabilities"]
            if _agree(self._labels_from(probabilities), saved):
                return uncertainty(probabilities, regions)
        fold = path.parents[1].name.removeprefix("fold_")
        for checkpoint in _CHECKPOINTS:
            if (self.model.fold(fold) / checkpoint).is_file():
                labels, probabilities = self._predict(self.model, fold, checkpoint, case)
                if _agree(labels, saved):
                    return uncertainty(probabilities, regions)
        return None

    def _labels_from(self, probabilities: NDArray[Any]) -> NDArray[Any]:
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        manager = PlansManager(self.model.plans()).get_label_manager(self.model.dataset_json())
        return np.asarray(manager.convert_probabilities_to_segmentation(probabilities))

    def _predict(self, model: Model, fold: Fold, checkpoint: str, case: str) -> tuple[NDArray[Any], NDArray[Any]]:
        # nnU-Net comments on every step, and imports libraries that warn of their own future.
        with (
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore", category=FutureWarning),
        ):
            predictor = self._predictor(model, fold, checkpoint)
            earlier = None
            if len(stages := model.stages()) > 1:
                first = stages[-2]
                folds = [str(each) for each in first.trained_folds()]
                if not folds:
                    raise RampError(f"{model.name} predicts from the output of {first.folder}, which holds no model.")
                first_fold = fold if str(fold) in folds else folds[0]
                earlier = self._predict(first, first_fold, FINAL_CHECKPOINT, case)[0][None].astype(np.int16)
            image, properties = self.scans.reader.image(self.scans.files[case].images)
            labels, probabilities = predictor.predict_single_npy_array(image, properties, earlier, None, True)
        return labels, probabilities

    def _predictor(self, model: Model, fold: Fold, checkpoint: str) -> Any:
        from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

        from nnunet_ramp.prediction.predictor import find_device

        key = (model, str(fold), checkpoint)
        if key not in self._predictors:
            if len(self._predictors) > 1:  # A cascade needs two at a time.
                self._predictors.clear()
            predictor = nnUNetPredictor(device=find_device(None), allow_tqdm=False)
            predictor.initialize_from_trained_model_folder(str(model.folder), [fold], checkpoint)
            self._predictors[key] = predictor
        return self._predictors[key]


def uncertainty(probabilities: NDArray[Any], regions: bool) -> NDArray[np.float32]:
    """Entropy in bits, capped at the 1 of a tie between two labels. Regions are independent: the highest counts."""
    probabilities = probabilities.astype(np.float32, copy=False).clip(0, 1)
    if regions:
        entropy = (entr(probabilities) + entr(1 - probabilities)).max(axis=0)
    else:
        entropy = entr(probabilities).sum(axis=0)
    return np.minimum(entropy / np.log(2), 1).astype(np.float32)


def _agree(labels: NDArray[Any], saved: NDArray[Any]) -> bool:
    if labels.shape != saved.shape:
        return False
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
