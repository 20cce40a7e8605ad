"""Fitting a recipe to a dataset: what to drop, what to refuse, and why."""

from collections.abc import Collection
from dataclasses import dataclass

from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.recipe.length import chosen_length
from nnunet_ramp.recipe.overrides import overridden
from nnunet_ramp.recipe.settings import Recipe

LENGTH_NOTE = "Length: "
_SPARSE = 0.33


@dataclass(frozen=True)
class DatasetFacts:
    """The facts about a training set that decide a recipe."""

    fully_labelled: int
    partly_labelled: int
    unlabelled: int
    cases_to_cover: int
    """How many cases it takes to have every structure annotated in one of them."""
    one_sided: tuple[str, ...] = ()
    regions: bool = False
    cascade: bool = False
    annotated_share: float = 1.0
    """The share of the structures that the average labelled case annotates."""
    batches_per_pass: float = 1.0
    """How many batches of patches the training cases fill."""


def adapted(recipe: Recipe, facts: DatasetFacts, keep: Collection[str], trainer: str) -> tuple[Recipe, list[str]]:
    """The recipe without the ingredients that cannot help here, and a line on each choice.

    Ingredients named in `keep` were asked for: they stay, or are refused where they have no meaning.
    """
    notes = [
        f"Training cases: {facts.fully_labelled} fully labelled, {facts.partly_labelled} partly labelled, "
        f"{facts.unlabelled} unlabelled.",
        "Marginal loss: on, so that a structure that is not annotated is never taught as background.",
    ]
    no_vicinal = _no_meaning_for_vicinal(facts)
    if recipe.vicinal and no_vicinal and "vicinal" in keep:
        raise RampError(
            f"{trainer} cannot use 'vicinal' here: {no_vicinal}. Use -tr nnUNetTrainerRAMP without vicinal settings."
        )
    nothing_missing = None if facts.partly_labelled or facts.unlabelled else "no label is missing"
    no_sides = None if facts.one_sided else "no structure is one-sided"
    # With few structures, mixed images cost more than they give wherever the anatomy is not aligned.
    sparse = facts.annotated_share < _SPARSE or (recipe.adversarial and facts.partly_labelled)
    nothing_to_mix = None if sparse else "a labelled case already shows a third of the structures or more"
    for key, purpose, reason_to_drop in (
        ("muon", "since it needs far fewer steps than nnU-Net's optimiser", None),
        ("rescue", "so that no structure is lost, however small or rare", None),
        ("prior", "so that small structures are learnt early", None),
        ("rotation_limit", "so that the teacher can tell the sides apart", nothing_missing or no_sides),
        ("balance", "so that a structure with few cases is seen often enough", nothing_missing),
        ("distortion", "so that few labels go a long way", nothing_missing),
        ("vicinal", "to show several structures in one sample", no_vicinal or nothing_to_mix),
        ("teacher", "to complete the labels that are missing", nothing_missing),
    ):
        if getattr(recipe, key) and key not in keep:
            title = key.replace("_", " ").capitalize()
            notes.append(f"{title}: off, as {reason_to_drop}." if reason_to_drop else f"{title}: on, {purpose}.")
            recipe = recipe.model_copy(update={key: None}) if reason_to_drop else recipe
    if recipe.adversarial and not (recipe.completion or facts.fully_labelled):
        if recipe.vicinal is None:
            raise RampError(
                f"{trainer} cannot use 'adversarial' here: the discriminator needs complete targets, and no case is "
                "fully annotated. Switch on vicinal or teacher.completion as well."
            )
        if recipe.vicinal.max_cases < facts.cases_to_cover:
            notes.append(f"vicinal.max_cases: {facts.cases_to_cover}, as the discriminator needs complete targets.")
            vicinal = recipe.vicinal.model_copy(update={"max_cases": facts.cases_to_cover})
            recipe = recipe.model_copy(update={"vicinal": vicinal})
    if recipe.completion and recipe.completion.every == "auto":
        every, note = _completion_rhythm(recipe, facts)
        notes.append(note)
        recipe = overridden(recipe, {"teacher": {"completion": {"every": every}}})
    if recipe.mirroring == "auto":
        notes.append(
            f"Mirroring: off, as these structures are one-sided: {some_of(facts.one_sided)}."
            if facts.one_sided
            else "Mirroring: on, as no structure is one-sided."
        )
        recipe = recipe.model_copy(update={"mirroring": not facts.one_sided})
    if recipe.epochs == "auto":
        epochs, reason = chosen_length(facts.batches_per_pass, recipe.steps_per_epoch)
        notes.append(f"{LENGTH_NOTE}{epochs * recipe.steps_per_epoch:,} steps, as {reason}.")
        recipe = recipe.model_copy(update={"epochs": epochs})
    return recipe, notes


def _completion_rhythm(recipe: Recipe, facts: DatasetFacts) -> tuple[int, str]:
    if facts.unlabelled:
        return 1, "Completion: in every step, as the cases without masks depend on it."
    if recipe.adversarial:
        return 1, "Completion: in every step, as the discriminator needs complete targets."
    return 2, "Completion: in every second step, which saves time."


def _no_meaning_for_vicinal(facts: DatasetFacts) -> str | None:
    if facts.regions:
        return "vicinal examples need structures that exclude each other, and region-based labels overlap"
    if facts.cascade:
        return "the previous stage of a cascade has made no prediction for a mixed image"
    return None
