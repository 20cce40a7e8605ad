"""All that is checked and decided before a training starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_ramp.adapter.folds import FoldCases, fold_of
from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import AnnotationTable
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.recipe.adaptation import LENGTH_NOTE, adapted
from nnunet_ramp.recipe.length import continued_length
from nnunet_ramp.recipe.overrides import BLOCK_KEY, overridden
from nnunet_ramp.recipe.settings import Recipe
from nnunet_ramp.storage.dataset import freshness
from nnunet_ramp.storage.dataset.ct_window import check_ct_window
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.folders import VALIDATION, Dataset
from nnunet_ramp.storage.model.choice import DEFAULT_TRAINER
from nnunet_ramp.storage.model.trained_model import Model
from nnunet_ramp.training.data.preprocessed import Case, survey
from nnunet_ramp.training.dataset_facts import facts_of

_NAMELESS = ("muon", "rescue", "rotation_limit")
"""Any trainer may switch these, since they are no part of what one is named for."""


# No repr: nnU-Net prints every attribute of a trainer into debug.json, which users share with their models.
@dataclass(frozen=True, repr=False)
class Run:
    dataset: Dataset
    table: AnnotationTable
    scheme: LabelScheme
    fold: FoldCases
    cases: dict[str, Case]
    recipe: Recipe
    notes: list[str]


def plan_run(trainer: str, base: Recipe, adapts: bool, plans: Any, configuration: Any, fold_number: int | str) -> Run:
    """`plans` and `configuration` are nnU-Net's managers. A trainer that `adapts` may change its ingredients."""
    block = configuration.configuration.get(BLOCK_KEY, {})
    free = (*_NAMELESS, "vicinal") if adapts else _NAMELESS
    recipe = overridden(base, block, fixed_for=None if trainer == DEFAULT_TRAINER else trainer, free=free)
    dataset = Dataset(plans.dataset_name)
    freshness.check_description(dataset, plans.plans_name)
    table = OpenDataset.find(dataset).table
    freshness.check_cases(dataset, table, plans, configuration)
    check_ct_window(dataset, plans.plans)
    scheme = LabelScheme.from_dataset_json(dataset.dataset_json())
    fold = fold_of(dataset, table, scheme, fold_number)
    folder = dataset.preprocessed / configuration.data_identifier
    cases = survey(folder, table, scheme, plans.transpose_forward, configuration.spacing)
    _check_masks(cases, dataset)
    facts = facts_of([cases[key] for key in fold.training], cases.values(), scheme, configuration)
    # Consistency has a use even when no label is missing, so it keeps its teacher.
    keep = {*block, *(["teacher"] if recipe.consistency else [])} if adapts else Recipe.model_fields
    recipe, notes = adapted(recipe, facts, keep, trainer)
    if recipe.continue_from and block.get("epochs", "auto") == "auto":
        recipe = overridden(recipe, {"epochs": (epochs := continued_length(int(recipe.epochs)))})
        notes = [note for note in notes if not note.startswith(LENGTH_NOTE)]
        notes.append(f"{LENGTH_NOTE}{epochs * recipe.steps_per_epoch:,} steps, a third of a fresh run's.")
    return Run(dataset, table, scheme, fold, cases, recipe, notes)


def check_previous_stage(run: Run, folder: str | None, fold_number: int | str) -> None:
    """The second stage of a cascade needs the first one's prediction of every case, held out where it validates."""
    if folder is None:
        return
    model = Path(folder).parents[1]
    stage = model.name.rpartition("__")[2]
    predicted = {path.stem for path in Path(folder).glob("*")}
    if Model.is_at(model) and Model(model).predates(run.dataset.dataset_json()):
        raise RampError(f"{stage} was trained before the dataset was updated. Train all its folds again first.")
    if missing := [case for case in (*run.fold.training, *run.fold.validation) if case not in predicted]:
        raise RampError(
            f"{stage} has not predicted these cases yet: {some_of(missing)}. "
            "Train all its folds with the same trainer first."
        )
    if fold_number != "all" and not (model / f"fold_{fold_number}" / VALIDATION / "summary.json").is_file():
        raise RampError(
            f"Train fold {fold_number} of {stage} first. Its other runs were trained on this fold's validation cases, "
            "so their predictions would make the scores too good."
        )


def _check_masks(cases: dict[str, Case], dataset: Dataset) -> None:
    for case in cases.values():
        if case.unlisted:
            raise RampError(
                f"The labels of {case.key} hold {case.unlisted[0]}, which the annotation table does not list as "
                f"annotated there. Convert the dataset again, or mend the table with nnunet-ramp annotate {dataset.id}."
            )
