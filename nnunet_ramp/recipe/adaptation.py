"""Fitting a recipe to a dataset: what to drop, what to refuse, and why."""

from collections.abc import Collection
from dataclasses import dataclass

from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.recipe.settings import Recipe, Vicinal


@dataclass(frozen=True)
class Situation:
    """The facts about a training set that decide a recipe."""

    fully_labelled: int
    partly_labelled: int
    unlabelled: int
    cases_to_cover: int
    """How many cases it takes to have every structure annotated in one of them."""
    one_sided: tuple[str, ...] = ()
    regions: bool = False
    cascade: bool = False


def adapted(recipe: Recipe, situation: Situation, keep: Collection[str], trainer: str) -> tuple[Recipe, list[str]]:
    """The recipe without the ingredients that cannot help here, and a line on each choice.

    Ingredients named in `keep` were asked for: they stay, or are refused where they have no meaning.
    """
    notes = [
        f"Training cases: {situation.fully_labelled} fully labelled, {situation.partly_labelled} partly labelled, "
        f"{situation.unlabelled} unlabelled.",
        "Marginal loss: on, so that a structure that is not annotated is never taught as background.",
    ]
    if recipe.vicinal and (reason := _no_meaning_for_vicinal(situation)):
        raise RampError(
            f"{trainer} cannot use 'vicinal' here: {reason}. Use -tr nnUNetTrainerRAMP without vicinal settings."
        )
    nothing_missing = None if situation.partly_labelled or situation.unlabelled else "no label is missing"
    no_sides = None if situation.one_sided else "no structure is one-sided"
    for key, title, purpose, reason_to_drop in (
        ("prior", "Prior", "so that small structures are learnt before the teacher starts", nothing_missing),
        (
            "rotation_limit",
            "Rotation limit",
            "so that the teacher can tell the sides apart",
            nothing_missing or no_sides,
        ),
        ("balance", "Balance", "so that a structure with few cases is seen often enough", nothing_missing),
        ("distortion", "Distortion", "so that few labels go a long way", nothing_missing),
        ("teacher", "Teacher", "to complete the labels that are missing", nothing_missing),
    ):
        if getattr(recipe, key) and key not in keep:
            notes.append(f"{title}: off, as {reason_to_drop}." if reason_to_drop else f"{title}: on, {purpose}.")
            recipe = recipe.model_copy(update={key: None}) if reason_to_drop else recipe
    if recipe.adversarial and not (recipe.completion or situation.fully_labelled):
        if recipe.vicinal is None and "vicinal" not in keep and not _no_meaning_for_vicinal(situation):
            notes.append("Vicinal warm-up: on, as the discriminator needs complete targets.")
            recipe = recipe.model_copy(update={"vicinal": Vicinal()})
        if recipe.vicinal is None:
            raise RampError(
                f"{trainer} cannot use 'adversarial' here: the discriminator needs complete targets, and no case is "
                "fully annotated. Switch on vicinal or teacher.completion as well."
            )
        if recipe.vicinal.max_cases < situation.cases_to_cover:
            notes.append(f"vicinal.max_cases: {situation.cases_to_cover}, as the discriminator needs complete targets.")
            vicinal = recipe.vicinal.model_copy(update={"max_cases": situation.cases_to_cover})
            recipe = recipe.model_copy(update={"vicinal": vicinal})
    if recipe.mirroring == "auto":
        notes.append(
            f"Mirroring: off, as these structures are one-sided: {some_of(situation.one_sided)}."
            if situation.one_sided
            else "Mirroring: on, as no structure is one-sided."
        )
        recipe = recipe.model_copy(update={"mirroring": not situation.one_sided})
    return recipe, notes


def _no_meaning_for_vicinal(situation: Situation) -> str | None:
    if situation.regions:
        return "vicinal examples need structures that exclude each other, and region-based labels overlap"
    if situation.cascade:
        return "the previous stage of a cascade has made no prediction for a mixed image"
    return None
