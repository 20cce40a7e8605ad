"""Plans configurations that carry a recipe."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

from nnunet_ramp.arguments import as_list
from nnunet_ramp.atomic import write_json
from nnunet_ramp.errors import RampError, suggestion
from nnunet_ramp.recipe.overrides import BLOCK_KEY, flattened, merged, overridden, parse_settings
from nnunet_ramp.recipe.settings import DEFAULT
from nnunet_ramp.storage.folders import Dataset, read_json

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
    if name in _ancestry(existing, base):
        raise RampError(f"'{base}' inherits from '{name}', so '{name}' cannot inherit from it. Choose another name.")
    block = parse_settings([*_as_texts(settings), *_as_texts(keywords)])
    added = {name: _child(existing, base, small, block)}
    if first_stage := _resolved(existing, base).get("previous_stage"):
        raise RampError(
            f"'{base}' is the second stage of a cascade. Configure --from {first_stage}: that adds both stages, linked."
        )
    if second_stage := _resolved(existing, base).get("next_stage"):
        added[name]["next_stage"] = f"{name}_cascade"
        added[f"{name}_cascade"] = _child(existing, second_stage, small, block) | {"previous_stage": name}
    updated = existing | added
    for other in existing:
        trained = any(found.results.glob(f"*__{plans}__{other}/fold_*/checkpoint_*.pth"))
        if trained and _resolved(updated, other) != _resolved(existing, other):
            raise RampError(f"That would change '{other}', which has trained models. Choose another name than {name}.")
    write_json(path, content | {"configurations": updated})
    return list(added)


def _as_texts(settings: str | Iterable[str] | Mapping[str, Any]) -> list[str]:
    if isinstance(settings, Mapping):
        return [f"{key}={value}" for key, value in flattened(settings)]
    return as_list(settings)


def _ancestry(configurations: dict[str, Any], name: str) -> list[str]:
    line = [name]
    while (parent := configurations[line[-1]].get("inherits_from")) in configurations and parent not in line:
        line.append(parent)
    return line


def _resolved(configurations: dict[str, Any], name: str) -> dict[str, Any]:
    """nnU-Net's inheritance, in which a child's value replaces its parent's whole. Its own class imports torch."""
    resolved: dict[str, Any] = {}
    for ancestor in reversed(_ancestry(configurations, name)):
        resolved |= configurations[ancestor]
    return resolved


def _child(configurations: dict[str, Any], base: str, small: bool, block: dict[str, Any]) -> dict[str, Any]:
    parent = _resolved(configurations, base)
    child: dict[str, Any] = {"inherits_from": base, BLOCK_KEY: merged(parent.get(BLOCK_KEY, {}), block)}
    overridden(DEFAULT, child[BLOCK_KEY])
    if small:
        first, most = _SMALL_FEATURES
        child["architecture"] = copy.deepcopy(parent["architecture"])
        options = child["architecture"]["arch_kwargs"]
        options["features_per_stage"] = [min(first * 2**stage, most) for stage in range(options["n_stages"])]
        child["batch_size"] = _SMALL_BATCH[len(parent["patch_size"])]
    return child
