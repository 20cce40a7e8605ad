"""The model that a run continues from: how it is named, and what its weights ask of the plans."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_ramp.annotation.table import reading_in
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.dataset.raw_dataset import channel_names
from nnunet_ramp.storage.folders import RESULTS, Dataset, root, version_in
from nnunet_ramp.storage.model.trained_model import Model

NETWORK_KEYS = ("architecture", "patch_size")
PREPROCESSING_KEYS = ("spacing", "normalization_schemes", "use_mask_for_norm")
_SPACING_TOLERANCE = 0.1
"""Well within the scaling that nnU-Net's augmentation has taught every model."""


def find_predecessor(dataset: Dataset, name: str | Path, trainer: str | None = None) -> Model:
    """By its folder, the folder's name, or its configuration. Another dataset's model is `DATASET/NAME`.

    Of several models with that configuration or continued from it, it is the latest, and then the `trainer`'s.
    """
    folder = Path(name).expanduser()
    if folder.is_dir() and Model.is_at(folder := folder.resolve()):
        if not (root(RESULTS) / folder.parent.name / folder.name).resolve() == folder:
            raise RampError(
                f"{folder} is not among nnU-Net's results. Copy it into a dataset's folder in {root(RESULTS)}."
            )
        owner, wanted = Dataset(folder.parent.name), folder.name
    else:
        other, _, wanted = str(name).rstrip("/").rpartition("/")
        if "/" in other:
            raise RampError(
                f"There is no model in {name}. Expected a folder such as nnUNetTrainerRAMP__nnUNetPlans__2d."
            )
        owner = Dataset.find(other) if other else dataset
    models = [model for model in Model.all_of(owner) if model.trained_folds()]
    found = [model for model in models if wanted in (model.name, model.lasting_name, model.configuration)]
    # Its heirs too, but for one of today's version, which may be the very run that asks.
    earlier = [model for model in models if owner == dataset and model.version < version_in(dataset.dataset_json())]
    found += [model for model in earlier if re.fullmatch(rf"{re.escape(wanted)}_from_v\d+", model.configuration)]
    found = [model for model in found if model.version == max(own.version for own in found)]
    found = [model for model in found if model.trainer == trainer] or found
    if len(found) != 1:
        listing = "".join(f"\n  {model.name}" for model in found or models) or " none."
        raise RampError(
            f"{owner.name} has {'several models' if found else 'no finished model'} named '{wanted}' to continue "
            f"from. The choices are:{listing}"
        )
    return found[0]


def reference_to(model: Model, dataset: Dataset) -> str:
    """A name by which `find_predecessor` will always find this model. It holds no path."""
    owner = model.folder.parent.name
    return model.lasting_name if owner == dataset.name else f"{owner}/{model.lasting_name}"


def check_same_input(model: Model, dataset_json: dict[str, Any], plans: Mapping[str, Any]) -> None:
    """Stop at the differences that no configuration can make up for."""
    then, its_plans = model.dataset_json(), model.plans()
    pairs: dict[str, list[Any]] = {
        "channels": [[name.casefold() for name in channel_names(own)] for own in (then, dataset_json)],
        "image size": [reading_in(own).size for own in (then, dataset_json)],
        "order of axes": [own["transpose_forward"] for own in (its_plans, plans)],
    }
    for what, (before, now) in pairs.items():
        if before != now:
            raise RampError(
                f"{model.name} cannot be continued: it was trained with the {what} {before}, and the dataset has "
                f"{now}. Train afresh."
            )


def preprocessed_alike(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether a network of one plans configuration can take the other's preprocessed cases."""
    spacing, *others = PREPROCESSING_KEYS
    return (
        len(then[spacing]) == len(now[spacing])
        and np.allclose(then[spacing], now[spacing], rtol=_SPACING_TOLERANCE)
        and all(then[key] == now[key] for key in others)
    )
