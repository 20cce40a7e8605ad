"""Cross-validation predictions of an ensemble, averaged as `nnUNetv2_ensemble` does."""

from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.errors import RampError
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.storage.dataset.reader import CaseReader
from nnunet_ramp.storage.model.probabilities import LabelsSoFar, saved_outputs
from nnunet_ramp.storage.model.trained_model import Model

_AT_ONCE = 4
"""Cases, each of which holds about ten volumes."""


def has_probabilities(predictions: Mapping[str, Path]) -> bool:
    return all(
        path.with_name(case + ending).is_file() for case, path in predictions.items() for ending in (".npz", ".pkl")
    )


def write_ensemble(members: Mapping[Model, Mapping[str, Path]], reader: CaseReader, folder: Path) -> dict[str, Path]:
    """`members` holds each model's predictions by case, with their probabilities beside them."""
    first = next(iter(members))
    dataset_json = first.dataset_json()
    folder.mkdir(parents=True)

    def outputs(model: Model, case: str) -> Iterator[NDArray[np.float32]]:
        """The saved probabilities, which must give the saved mask."""
        mask = members[model][case]
        path, saved = mask.with_name(f"{case}.npz"), reader.prediction(mask).values
        again = model.validation_command(mask.parent.parent.name.removeprefix("fold_"))
        # A stock validation without --npz leaves an earlier run's probabilities in place.
        stale = RampError(f"{path} is from another validation than the mask beside it. Renew both with:\n  {again}")
        implied = LabelsSoFar(dataset_json, saved.shape)
        for output, probability in enumerate(saved_outputs(path, f"Make it again with:\n  {again}")):
            if probability.shape != saved.shape:
                raise stale
            implied.add(output, probability)
            yield probability
        if not np.array_equal(implied.labels, saved):
            raise stale

    def write(case: str) -> Path:
        mask = reader.prediction(members[first][case])
        ensemble = LabelsSoFar(dataset_json, mask.values.shape)
        for output, probabilities in enumerate(zip(*(outputs(model, case) for model in members), strict=True)):
            ensemble.add(output, reduce(np.add, probabilities) / len(members))
        return reader.write(folder / members[first][case].name, ensemble.labels, mask.properties)

    cases = list(members[first])
    return dict(zip(cases, map_cases(write, cases, "Ensembling", workers=_AT_ONCE, threads=True), strict=True))
