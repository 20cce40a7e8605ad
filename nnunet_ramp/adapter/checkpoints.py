"""Checkpoints that survive a kill, a changed recipe and a careless restart."""

import io
import shutil
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ramp.adapter.preflight import Run
from nnunet_ramp.atomic import replacing
from nnunet_ramp.errors import RampError
from nnunet_ramp.recipe.overrides import BLOCK_KEY, flattened, merged
from nnunet_ramp.recipe.settings import Recipe
from nnunet_ramp.storage.dataset.history import training_identity
from nnunet_ramp.storage.folders import TRAINING_LOCK
from nnunet_ramp.training.kit import Kit

STATE_KEY = "ramp"
FORMAT = 4
EARLIER = "earlier"
UNKNOWN = "unknown"
"""In a lineage: weights that came from elsewhere."""
_WHOLE_KERNELS = 100_000


def write(checkpoint: dict[str, Any], path: Path, run: Run, kit: Kit, inherited: list[str]) -> None:
    """Add our state, which holds only tensors and builtins, to nnU-Net's."""
    state = {"format": FORMAT, "recipe": run.recipe.model_dump(), "data": _data_identity(run), "kit": kit.state_dict()}
    state["inherited"] = inherited
    # Through memory, since torch reports a full disk only as an unexpected position in its file.
    content = io.BytesIO()
    torch.save(checkpoint | {STATE_KEY: state}, content)
    with replacing(path) as scratch:
        scratch.write_bytes(content.getbuffer())


def continued(run: Run, checkpoint: dict[str, Any], configuration: Any) -> Run:
    """The run with the recipe that the checkpoint began under, if only the defaults have changed since."""
    state, arguments = _state(checkpoint), checkpoint["init_args"]
    then = PlansManager(arguments["plans"]).get_configuration(arguments["configuration"])
    recipe = Recipe(**state["recipe"])
    if recipe == run.recipe or then.configuration.get(BLOCK_KEY) != configuration.configuration.get(BLOCK_KEY):
        return run
    note = "This run began under other defaults than today's, and keeps its own."
    return replace(run, recipe=recipe, notes=[note])


def lineage_of(checkpoint: dict[str, Any]) -> list[str]:
    """The `training_identity` of each run that the weights have been through, the checkpoint's own last."""
    state = checkpoint.get(STATE_KEY)
    return [*state.get("inherited", ()), state["data"]["training"]] if state else [UNKNOWN]


def restore(checkpoint: dict[str, Any], run: Run, kit: Kit) -> None:
    """Load our state, unless the run that saved it was another one."""
    state = _state(checkpoint)
    remedy = (
        "Undo the change, or train afresh: without --c or --val, or with --restart for nnunet-ramp train. "
        "The earlier run is then moved aside and kept."
    )
    if state["data"] != _data_identity(run):
        raise RampError(f"The dataset or this fold's cases have changed since the checkpoint was written. {remedy}")
    then, now = (dict(flattened(recipe.model_dump())) for recipe in (Recipe(**state["recipe"]), run.recipe))
    changes = [
        f"  {key}: was {_shown(then.get(key))}, is now {_shown(now.get(key))}\n"
        for key in then | now
        if then.get(key) != now.get(key)
    ]
    if changes:
        raise RampError(f"The recipe has changed since the checkpoint was written:\n{''.join(changes)}{remedy}")
    kit.load_state_dict(state["kit"])


def best_score(fold_folder: Path) -> float | None:
    """The score of `checkpoint_best`, which may be newer than the checkpoint that a run resumes from."""
    path = fold_folder / "checkpoint_best.pth"
    return torch.load(path, map_location="cpu", weights_only=False, mmap=True)["_best_ema"] if path.is_file() else None


def set_aside_earlier_run(fold_folder: Path, keep: Path) -> Path | None:
    """Move all but `keep` into a dated subfolder if there are checkpoints, and return that."""
    for unfinished in fold_folder.glob(".unfinished-*"):
        unfinished.unlink()
    if not any(fold_folder.glob("checkpoint_*.pth")):
        return None
    destination = fold_folder / EARLIER / datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")
    destination.mkdir(parents=True)
    for described in fold_folder.parent.glob("*.json"):
        shutil.copy(described, destination)
    # The final checkpoint goes last: until it has gone, --c still sees the earlier run as finished.
    for path in sorted(fold_folder.iterdir(), key=lambda path: (path.suffix == ".pth", path.stem.endswith("final"))):
        if path.name not in (EARLIER, TRAINING_LOCK, keep.name, "wandb"):
            path.rename(destination / path.name)
    return destination


def _state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    state = checkpoint.get(STATE_KEY)
    if state is None or state["format"] > FORMAT:
        raise RampError(
            "This checkpoint was not written by a training with this version of nnunet-ramp or an older one."
        )
    recipe = state["recipe"]
    for migrate in (_from_format_1, _from_format_2, _from_format_3)[state["format"] - 1 :]:
        recipe = migrate(recipe)
    return state | {"recipe": recipe}


def _from_format_1(recipe: dict[str, Any]) -> dict[str, Any]:
    """With the settings that format 2 added, at what those runs did."""
    has_consistency = recipe["teacher"] and recipe["teacher"]["consistency"]
    undistorted = {"teacher": {"consistency": {"distorted": False}}} if has_consistency else {}
    return merged(recipe, {"bfloat16": False, **undistorted})


def _from_format_2(recipe: dict[str, Any]) -> dict[str, Any]:
    return merged(recipe, {"rescue": {"after": 0}}) if recipe.get("rescue") else recipe


def _from_format_3(recipe: dict[str, Any]) -> dict[str, Any]:
    if recipe.get("muon"):
        recipe = merged(recipe, {"muon": {"cpu_block": _WHOLE_KERNELS}})
    completes = recipe["teacher"] and recipe["teacher"]["completion"]
    return merged(recipe, {"teacher": {"completion": {"every": 1}}}) if completes else recipe


def _data_identity(run: Run) -> dict[str, str]:
    return {"table": run.table.identity(), "training": training_identity(run.table, run.fold.training)}


def _shown(value: object) -> object:
    return "off" if value is None else value
