"""Starting a fold from the same fold of an earlier model."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import Tensor

from nnunet_ramp.adapter.checkpoints import UNKNOWN, lineage_of
from nnunet_ramp.adapter.preflight import Run
from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.recipe.settings import Prior
from nnunet_ramp.storage.dataset.ct_window import ct_channels
from nnunet_ramp.storage.dataset.history import History
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.model.predecessor import check_same_input, find_predecessor, preprocessed_alike
from nnunet_ramp.storage.model.succession import models_at_rest
from nnunet_ramp.storage.model.trained_model import Fold, Model

_OUTPUTS = "decoder.seg_layers."
_DOUBT = (
    "These scores do not count as held out. The training {} trained on cases that this dataset has no record of, "
    "which may include the validation patients."
)


@dataclass(frozen=True, repr=False)
class Start:
    weights: dict[str, Tensor]
    """Empty if there are none to load."""
    scheme: LabelScheme
    lineage: list[str]
    """The `training_identity` of each run that the weights have been through."""
    notes: list[str]
    doubt: str | None
    """Why the fold's scores will not count as held out."""


def find_start(trainer: Any, pretrained: bool) -> Start | None:
    """What a run that is not resumed begins with. None where that is nothing but random weights."""
    run, fold = trainer.run, trainer.fold
    if run.recipe.continue_from:
        return _from_predecessor(
            run, run.recipe.continue_from, trainer.plans_manager, trainer.configuration_manager, fold
        )
    first_stage = trainer.folder_with_segs_from_previous_stage
    if pretrained:
        origin = "began with weights that were"
    elif first_stage and Model(Path(first_stage).parents[1]).doubts([fold]):
        origin = "took its input from a first stage whose weights were"
    else:
        return None
    return Start({}, run.scheme, [UNKNOWN], [], None if fold == "all" else _DOUBT.format(origin))


def _from_predecessor(run: Run, name: str, plans: Any, configuration: Any, fold: Fold) -> Start:
    """Its weights, if they fit and are not known to leak. `plans` and `configuration` are nnU-Net's managers."""
    dataset_json = run.dataset.dataset_json()
    with models_at_rest(run.dataset):
        model = find_predecessor(run.dataset, name)
        check_same_input(model, dataset_json, plans.plans)
        check_has_fold(model, fold)
        its_plans, scheme = PlansManager(model.plans()), LabelScheme.from_dataset_json(model.dataset_json())
        checkpoint = model.load_checkpoint(fold)
    then, now = its_plans.get_configuration(model.configuration).configuration, configuration.configuration
    if then["architecture"] != now["architecture"] or not preprocessed_alike(then, now):
        raise RampError(
            f"{name} has another network, spacing or normalisation than this configuration. Add one that takes them "
            f"over: nnunet-ramp configure {run.dataset.id} NAME --from {model.configuration} continue_from={name}"
        )
    notes = [f"Continuing from fold {fold} of {name}."]
    if new := [own for own in run.scheme.structures if own not in scheme.structures]:
        notes.append(f"New to it, and starting from the prior: {some_of(new, 30)}.")
    for channel in ct_channels(dataset_json):
        before, today = (_window(own, channel) for own in (its_plans, plans))
        notes += [f"Its CT window was {before}, and is {today} from now on."] * (before != today)
    lineage = lineage_of(checkpoint)
    doubt = None if fold == "all" else _check_held_out(run, name, fold, lineage)
    return Start(checkpoint["network_weights"], scheme, lineage, notes, doubt)


def check_has_fold(model: Model, fold: Fold) -> None:
    if str(fold) not in map(str, finished := model.trained_folds()):
        raise RampError(
            f"{model.name} has no finished fold {fold}; it has {some_of(finished)}. A fold continues only from the "
            "same fold, since every other has trained on its validation cases. Name other folds, or train afresh."
        )


@torch.no_grad()
def take_over(network: Any, start: Start, scheme: LabelScheme, prior: Prior | None) -> None:
    """Load the weights, with the outputs matched by their structures' names."""
    odds = (prior or Prior()).foreground
    bias = math.log(odds / len(scheme.structures) / (1 - odds))
    weights = {
        key: _matched(rows, start.scheme, scheme, bias if key.endswith("bias") else 0) if _OUTPUTS in key else rows
        for key, rows in start.weights.items()
    }
    try:
        network.load_state_dict(weights)
    except RuntimeError:
        raise RampError("The weights to continue from do not fit the network of this trainer. Train afresh.") from None


def _matched(rows: Tensor, then: LabelScheme, now: LabelScheme, offset: float) -> Tensor:
    """One row per output. Under a softmax only the difference from the background counts, which regions have as 0."""
    nothing = torch.zeros_like(rows[0])
    background = nothing if then.has_regions else rows[0]
    known = dict(zip(then.structures, rows[-len(then.structures) :], strict=True))
    structures = torch.stack([known.get(name, background + offset) for name in now.structures])
    return structures - background if now.has_regions else torch.cat([background[None], structures])


def _check_held_out(run: Run, name: str, fold: Fold, lineage: list[str]) -> str | None:
    """Stop if the weights have trained on a validation patient. Where that cannot be known, say so."""
    patients = History.of(OpenDataset.find(run.dataset)).patients
    seen = {case for own in patients if not set(own.trainings).isdisjoint(lineage) for case in own.cases}
    if leaking := [case for case in run.fold.validation if case in seen]:
        raise RampError(
            f"Fold {fold} would be validated on patients whom {name}, or a model that it was continued from, has "
            f"trained on: {some_of(leaking)}. Restore the earlier splits, or train afresh."
        )
    if {identity for own in patients for identity in own.trainings}.issuperset(lineage):
        return None
    return _DOUBT.format(f"was continued from {name}, whose weights were")


def _window(plans: Any, channel: int) -> str:
    found = plans.foreground_intensity_properties_per_channel[str(channel)]
    return f"{found['percentile_00_5']:.0f} to {found['percentile_99_5']:.0f}"
