"""A chosen model, cascade or ensemble, run on one case at a time by nnU-Net's own predictor."""

import contextlib
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from numpy.typing import NDArray

from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.model.choice import Choice
from nnunet_ramp.storage.model.trained_model import Model


def find_device(name: str | None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "cpu": True, "mps": torch.backends.mps.is_available()}
    name = name or ("cuda" if available["cuda"] else "cpu")
    if not available.get(name):
        there = " or ".join(kind for kind, found in available.items() if found)
        raise RampError(f"There is no device '{name}' here. Expected {there}.")
    return torch.device(name)


class Predictor:
    def __init__(self, choice: Choice, device: torch.device) -> None:
        self._choice = choice
        self._stages: dict[Model, nnUNetPredictor] = {}
        for model in choice.stages():
            for fold in choice.folds:
                model.load_checkpoint(fold, choice.checkpoint)  # Names a damaged file, which nnU-Net does not.
            with contextlib.redirect_stdout(io.StringIO()):
                stage = nnUNetPredictor(device=device, allow_tqdm=False)
                stage.initialize_from_trained_model_folder(str(model.folder), choice.folds, choice.checkpoint)
            self._stages[model] = stage

    @property
    def mirrors(self) -> bool:
        return all(stage.allowed_mirroring_axes for stage in self._stages.values())

    def probabilities(self, image: NDArray[np.float32], properties: Mapping[str, Any]) -> NDArray[np.float32]:
        """On the image's own grid, averaged over the models as `nnUNetv2_ensemble` does."""
        first, *others = self._choice.models
        mean = self._predict(first, image, properties)
        for model in others:
            mean += self._predict(model, image, properties)
        mean /= len(self._choice.models)
        return mean

    def _predict(self, model: Model, image: NDArray[np.float32], properties: Mapping[str, Any]) -> NDArray[np.float32]:
        earlier = None
        for stage in model.stages()[:-1]:
            labels = self._stages[stage].predict_single_npy_array(image, dict(properties), earlier)
            earlier = labels[None].astype(np.float32)
        return self._stages[model].predict_single_npy_array(image, dict(properties), earlier, None, True)[1]
