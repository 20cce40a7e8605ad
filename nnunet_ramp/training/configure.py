"""Plans configurations that carry a recipe."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

from nnunet_ramp.arguments import as_list
from nnunet_ramp.atomic import write_json
from nnunet_ramp.errors import RampError, suggestion
from nnunet_ramp.recipe.length import continued_length
from nnunet_ramp.recipe.overrides import BLOCK_KEY, flattened, merged, overridden, parse_settings
from nnunet_ramp.recipe.settings import DEFAULT
from nnunet_ramp.storage.folders import Dataset, read_json
from nnunet_ramp.storage.inheritance import ancestry, resolved
from nnunet_ramp.storage.model.predecessor import (
    NETWORK_KEYS,
    PREPROCESSING_KEYS,
    check_same_input,
    find_predecessor,
    preprocessed_alike,
    reference_to,
)
from nnunet_ramp.storage.model.trained_model import Model

# Planning erases whatever was added to a configuration with one of these names.
_PLANNED = ("2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres")
_SMALL_FEATURES = (8, 96)
_SMALL_BATCH = {2: 6, 3: 2}


def configure(
    dataset: int | str,
    name: str,
    base: str = "2d",
    small: bool = False,
    settings: str | Iterable[str] | Mapping[str, Any] = (),
    plans: str = "nnUNetPlans",
    **keywords: Any,
) -> list[str]:
    """Add the configuration `name`, which inherits from `base` and shares its preprocessed data.

    `small` narrows the network and the batch for a CPU. The recipe's settings are given as keywords, or in
    `settings` as a mapping or as `KEY=VALUE` texts. Returns the names that were added: from the first stage of a
    cascade, also a second stage with the same settings.

    Example:
        configure(501, "quick", small=True, epochs=10, teacher=False, vicinal={"alpha": 1})
    """
    if not re.fullmatch(r"[A-Za-z0-9]+([_.-][A-Za-z0-9]+)*", name):
        raise RampError(f"'{name}' cannot name a configuration. Use letters and digits, joined by single _ . or -")
    if name in _PLANNED or name == base:
        raise RampError(f"'{name}' is taken. Choose a new name, such as {name}_short.")
    found = Dataset.find(dataset)
    path = found.preprocessed / f"{plans}.json"
    if not path.is_file():
        raise RampError(f"There are no plans at {path}. Run nnUNetv2_plan_and_preprocess -d {found.id} first.")
    content = read_json(path)
    existing = content["configurations"]
    if base not in existing:
        raise RampError(f"{plans} has no configuration '{base}'. {suggestion(base, existing)}")
    if name in ancestry(existing, base):
        raise RampError(f"'{base}' inherits from '{name}', so '{name}' cannot inherit from it. Choose another name.")
    block = parse_settings([*_as_texts(settings), *_as_texts(keywords)])
    predecessor = block.pop("continue_from") if isinstance(block.get("continue_from"), str) else None
    added = {name: _child(existing, base, small, block)}
    if first_stage := resolved(existing, base).get("previous_stage"):
        raise RampError(
            f"'{base}' is the second stage of a cascade. Configure --from {first_stage}: that adds both stages, linked."
        )
    if second_stage := resolved(existing, base).get("next_stage"):
        added[name]["next_stage"] = f"{name}_cascade"
        added[f"{name}_cascade"] = _child(existing, second_stage, small, block) | {"previous_stage": name}
    if predecessor:
        _continue(added[name], find_predecessor(found, predecessor), found, content, f"{plans}_{name}", block)
    updated = existing | added
    for other in existing:
        models = {Model(path.parents[1]) for path in found.results.glob(f"*__{plans}__{other}/fold_*/checkpoint_*.pth")}
        # A model from before an update has its own copy of the plans, and will never be resumed.
        trained = any(not (Model.is_at(own.folder) and own.predates(found.dataset_json())) for own in models)
        if trained and resolved(updated, other) != resolved(existing, other):
            raise RampError(f"That would change '{other}', which has trained models. Choose another name than {name}.")
    write_json(path, content | {"configurations": updated})
    return list(added)


def _continue(
    child: dict[str, Any], model: Model, dataset: Dataset, plans: dict[str, Any], identifier: str, block: dict[str, Any]
) -> None:
    """Give the configuration the model's network, whatever planning has made of the dataset since."""
    check_same_input(model, dataset.dataset_json(), plans)
    then = resolved(model.plans()["configurations"], model.configuration)
    now = resolved(plans["configurations"], child["inherits_from"])
    if len(then["patch_size"]) != len(now["patch_size"]) or "previous_stage" in then:
        raise RampError(
            f"{model.name} is no model of the kind of '{child['inherits_from']}'. Start from a configuration like its "
            "own. The second stage of a cascade cannot be continued."
        )
    if any(then[key] != now[key] for key in NETWORK_KEYS):
        child["batch_size"] = then["batch_size"]  # The one that fits into memory with this network.
    child |= {key: then[key] for key in NETWORK_KEYS}
    if not preprocessed_alike(then, now):
        child |= {key: then[key] for key in PREPROCESSING_KEYS} | {"data_identifier": identifier}
    settings = child[BLOCK_KEY]
    if isinstance(settings.get("epochs"), int) and not ("epochs" in block or settings.get("continue_from")):
        settings["epochs"] = continued_length(settings["epochs"])
    settings["continue_from"] = reference_to(model, dataset)


def _as_texts(settings: str | Iterable[str] | Mapping[str, Any]) -> list[str]:
    if isinstance(settings, Mapping):
        return [f"{key}={value}" for key, value in flattened(settings)]
    return as_list(settings)


def _child(configurations: dict[str, Any], base: str, small: bool, block: dict[str, Any]) -> dict[str, Any]:
    parent = resolved(configurations, base)
    child: dict[str, Any] = {"inherits_from": base, BLOCK_KEY: merged(parent.get(BLOCK_KEY, {}), block)}
    overridden(DEFAULT, child[BLOCK_KEY])
    if small:
        first, most = _SMALL_FEATURES
        child["architecture"] = copy.deepcopy(parent["architecture"])
        options = child["architecture"]["arch_kwargs"]
        options["features_per_stage"] = [min(first * 2**stage, most) for stage in range(options["n_stages"])]
        child["batch_size"] = _SMALL_BATCH[len(parent["patch_size"])]
    return child
