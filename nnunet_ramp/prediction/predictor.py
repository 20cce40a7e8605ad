"""A chosen model, cascade or ensemble, run on one image at a time.

The masks are nnU-Net's but for rounding. nnU-Net holds and resamples every structure's output for the whole image;
here each part is finished and dropped in turn, so memory and time hardly grow with the number of structures.
"""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.errors import RampError
from nnunet_ramp.prediction.inference.networks import Networks
from nnunet_ramp.prediction.inference.pieces import Piece, cuts, model_pieces
from nnunet_ramp.prediction.inference.preprocessing import nonzero_box
from nnunet_ramp.prediction.review.agreement import FoldAgreement
from nnunet_ramp.prediction.review.doubt import Doubts
from nnunet_ramp.storage.dataset.reader import Labels
from nnunet_ramp.storage.model.choice import Choice
from nnunet_ramp.storage.model.trained_model import FINAL_CHECKPOINT, Model

__all__ = ["Piece", "Prediction", "Predictor", "find_device"]


def find_device(name: str | None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "cpu": True, "mps": torch.backends.mps.is_available()}
    name = name or ("cuda" if available["cuda"] else "cpu")
    if not available.get(name):
        there = " or ".join(kind for kind, found in available.items() if found)
        raise RampError(f"There is no device '{name}' here. Expected {there}.")
    return torch.device(name)


@dataclass(frozen=True)
class Prediction:
    labels: Labels
    doubts: dict[str, float]
    """By structure, from 0 to 1: how much its mask needs a review."""


class Predictor:
    """Images are `[channel, z, y, x]` with a spacing for the three axes, as the model's nnU-Net reader returns them."""

    def __init__(self, choice: Choice, device: torch.device) -> None:
        self._choice = choice
        self._networks = {model: self._load(model, device) for model in choice.stages()}
        self._first = self._networks[choice.models[0]]
        self.scheme = LabelScheme.from_dataset_json(self._first.dataset_json)
        self.outputs = self._first.outputs
        self._dtype = np.min_scalar_type(max(*self._first.labels.all_labels, self.scheme.ignore or 0))

    def _load(self, model: Model, device: torch.device) -> Networks:
        folds, checkpoint = self._choice.folds, self._choice.checkpoint
        if model not in self._choice.models and not set(folds) <= set(model.trained_folds(checkpoint)):
            # Any folds of a cascade's first stage will do.
            folds, checkpoint = tuple(model.trained_folds()), FINAL_CHECKPOINT
            if not folds:
                raise RampError(f"The cascade predicts from the output of {model.folder}, which holds no model.")
        return Networks(model, folds, checkpoint, device)

    @property
    def mirrors(self) -> bool:
        return all(len(networks.flips) > 1 for networks in self._networks.values())

    def predict(
        self,
        image: NDArray[Any],
        spacing: Sequence[float],
        decide: Callable[[Piece], tuple[Labels, Piece]] | None = None,
    ) -> Prediction:
        """The label map before any postprocessing.

        `decide` replaces nnU-Net's rule. It returns the labels of a piece's box, and the probabilities behind them.
        """
        labels, doubts = np.zeros(image.shape[1:], self._dtype), Doubts(self.scheme, self.outputs)
        for piece in self._pieces(self._choice.models, image, spacing, doubts.folds):
            labels[piece.box], beliefs = decide(piece) if decide else (self.labels_of(piece), piece)
            doubts.add(beliefs.outputs, beliefs.probabilities, labels[piece.box])
        return Prediction(labels, doubts.scores())

    def pieces(self, image: NDArray[Any], spacing: Sequence[float]) -> Iterator[Piece]:
        """The probabilities in boxes that tile the image, averaged over the models as `nnUNetv2_ensemble` does."""
        return self._pieces(self._choice.models, image, spacing, FoldAgreement(self.outputs, self.scheme.has_regions))

    def labels_of(self, piece: Piece) -> Labels:
        """As in nnU-Net: the likeliest output, or the regions above a half, painted in their order."""
        labels = np.zeros(piece.probabilities.shape[1:], self._dtype)
        if self.scheme.has_regions:
            for output, probability in zip(piece.outputs, piece.probabilities, strict=True):
                labels[probability > 0.5] = self._first.labels.regions_class_order[output]
            return labels
        # NumPy's argmax is several times slower along a first axis.
        highest = piece.probabilities.max(axis=0)
        for output, probability in zip(piece.outputs[::-1], piece.probabilities[::-1], strict=True):
            labels[probability == highest] = output
        return labels

    def postprocess(self, labels: Labels) -> Labels:
        """With the steps that `find-best` adopted for this choice, if any."""
        if self._choice.postprocessing is not None:
            for step, arguments in zip(*pickle.loads(self._choice.postprocessing.read_bytes()), strict=True):
                labels = step(labels, **arguments)
        return labels

    def _pieces(
        self, models: Sequence[Model], image: NDArray[Any], spacing: Sequence[float], agreement: FoldAgreement
    ) -> Iterator[Piece]:
        crop = nonzero_box(image)
        sides = cuts(image.shape[1:], crop, self._networks[models[-1]].order[0])
        *first, last = (
            model_pieces(self._networks[model], image, spacing, earlier, crop, sides, agreement)
            for model, earlier in ((model, self._earlier_labels(model, image, spacing)) for model in models)
        )
        if not first:
            yield from last
            return
        # One model runs at a time, and the pieces of the others wait on disk.
        with tempfile.TemporaryFile() as file:
            shelves = [_shelve(pieces, file) for pieces in first]
            for piece in last:
                yield Piece.mean([piece, *(_fetch(file, shelf[_corner(piece)]) for shelf in shelves)])

    def _earlier_labels(self, model: Model, image: NDArray[Any], spacing: Sequence[float]) -> Labels | None:
        if len(stages := model.stages()) == 1:
            return None
        labels = np.zeros(image.shape[1:], self._dtype)
        for piece in self._pieces(stages[-2:-1], image, spacing, FoldAgreement(self.outputs, self.scheme.has_regions)):
            labels[piece.box] = self.labels_of(piece)
        return labels


def _corner(piece: Piece) -> tuple[int, ...]:
    return tuple(side.start for side in piece.box)


def _shelve(pieces: Iterator[Piece], file: IO[bytes]) -> dict[tuple[int, ...], int]:
    places = {}
    for piece in pieces:
        places[_corner(piece)] = file.tell()
        pickle.dump(Piece(piece.box, piece.outputs, piece.probabilities.astype(np.float16)), file)
    return places


def _fetch(file: IO[bytes], place: int) -> Piece:
    file.seek(place)
    return pickle.load(file)
