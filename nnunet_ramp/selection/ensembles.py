"""Cross-validation predictions of an ensemble, averaged as `nnUNetv2_ensemble` does."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ramp.errors import RampError
from nnunet_ramp.parallel import for_each_case
from nnunet_ramp.storage.dataset.reader import CaseReader
from nnunet_ramp.storage.model.trained_model import Model


def has_probabilities(predictions: Mapping[str, Path]) -> bool:
    return all(
        path.with_name(case + ending).is_file() for case, path in predictions.items() for ending in (".npz", ".pkl")
    )


def write_ensemble(members: Mapping[Model, Mapping[str, Path]], reader: CaseReader, folder: Path) -> dict[str, Path]:
    """`members` holds each model's predictions by case, with their probabilities beside them."""
    first = next(iter(members))
    labels = PlansManager(first.plans()).get_label_manager(first.dataset_json())
    folder.mkdir(parents=True)

    def probabilities(model: Model, case: str) -> np.ndarray:
        mask = members[model][case]
        path = mask.with_name(f"{case}.npz")
        again = model.validation_command(mask.parent.parent.name.removeprefix("fold_"))
        try:
            with np.load(path) as stored:
                found = stored["probabilities"].astype(np.float32, copy=False)
        except (ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
            raise RampError(f"Cannot read {path}: {error}. Make it again with:\n  {again}") from None
        # A stock validation without --npz leaves an earlier run's probabilities in place.
        if not np.array_equal(labels.convert_probabilities_to_segmentation(found), reader.prediction(mask).values):
            raise RampError(f"{path} is from another validation than the mask beside it. Renew both with:\n  {again}")
        return found

    def write(case: str) -> Path:
        mean = probabilities(first, case)
        for model in list(members)[1:]:
            mean += probabilities(model, case)
        mean /= len(members)
        mask = members[first][case]
        properties = pickle.loads(mask.with_name(f"{case}.pkl").read_bytes())
        return reader.write(folder / mask.name, labels.convert_probabilities_to_segmentation(mean), properties)

    return for_each_case(write, members[first], "Ensembling")
