import json
import math

import pytest

from nnunet_ramp.annotation.sides import named_for_a_side
from nnunet_ramp.errors import RampError
from nnunet_ramp.recipe.adaptation import DatasetFacts, adapted
from nnunet_ramp.recipe.overrides import overridden, parse_settings
from nnunet_ramp.recipe.settings import DEFAULT, Recipe
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.trainers import nnUNetTrainerRAMP_Full
from nnunet_ramp.training.configure import configure
from tests.support import stock
from tests.training.trainers import FLAT, short, trainer_for


def with_settings(*settings, recipe=DEFAULT, fixed_for=None):
    return overridden(recipe, json.loads(json.dumps(parse_settings(settings), allow_nan=False)), fixed_for=fixed_for)


def test_a_setting_changes_itself_and_nothing_else():
    recipe = with_settings("epochs=10", "vicinal.alpha=inf", "vicinal=on", "adversarial.weight=1e-2", "teacher=OFF")
    assert (recipe.epochs, recipe.vicinal.alpha, recipe.adversarial.weight, recipe.teacher) == (
        10,
        math.inf,
        0.01,
        None,
    )
    assert (recipe.vicinal.share, recipe.vicinal.until, recipe.distortion) == (0.5, 0.6, DEFAULT.distortion)
    assert Recipe(**recipe.model_dump()) == recipe


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["epoch=3"], "Did you mean 'epochs'"),
        (["vicinal.alhpa=3"], "Did you mean 'vicinal.alpha'"),
        (["vincinal.alpha=3"], "Did you mean 'vicinal.alpha'"),
        (["epochs"], "KEY=VALUE"),
        (["epochs=0"], "epochs: .* greater"),
        (["epochs=on"], "takes a number"),
        (["epochs=1", "epochs=2"], "twice"),
        (["vicinal.alpha=0,5"], "found '0,5'"),
        (["vicinal.alpha=nan"], "vicinal.alpha"),
        (["vicinal=3"], "takes on, off"),
        (["vicinal=off", "vicinal.alpha=1"], "contradict"),
        (["teacher.completion=off"], "teacher=off"),
        (["teacher.completion.mixing.min_side=0.9"], "must not exceed"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(RampError, match=message):
        with_settings(*settings)


@pytest.mark.parametrize("setting", ["distortion=off", "adversarial=on", "teacher.consistency.passes=2"])
def test_only_the_default_trainer_may_change_its_ingredients(setting):
    with_settings(setting)
    with pytest.raises(RampError, match="ingredients of Named are fixed"):
        with_settings(setting, fixed_for="Named")


def test_named_trainers_may_switch_what_they_are_not_named_for(planned):
    assert trainer_for(FLAT, "_Vicinal", "rotation_limit=off").run.recipe.rotation_limit is None
    assert trainer_for(FLAT, "_Marginal", "rotation_limit=on").run.recipe.rotation_limit.degrees == 15
    assert trainer_for(FLAT, "_Marginal", "muon=on").run.recipe.muon
    assert trainer_for(FLAT, "_Full", "vicinal.alpha=2").run.recipe.vicinal.alpha == 2
    with pytest.raises(RampError, match="are fixed"):
        trainer_for(FLAT, "_Vicinal", "vicinal=off")


@pytest.mark.parametrize("suffix", ["_Vicinal", "_Adversarial"])
def test_the_papers_trainers_mix_every_sample_to_the_end(planned, suffix):
    vicinal = trainer_for(FLAT, suffix, "vicinal.alpha=2").run.recipe.vicinal
    assert (vicinal.share, vicinal.until) == (1, 1)


@pytest.mark.parametrize(
    ("facts", "teacher"),
    [
        (DatasetFacts(0, 9, 0, 3), True),
        (DatasetFacts(9, 0, 0, 1), False),
        (DatasetFacts(8, 0, 992, 1), True),
        (DatasetFacts(0, 9, 0, 3, regions=True), True),
        (DatasetFacts(0, 9, 0, 3, cascade=True), True),
    ],
)
def test_the_default_adapts(facts, teacher):
    recipe, notes = adapted(DEFAULT, facts, (), "T")
    assert {part is not None for part in (recipe.balance, recipe.distortion, recipe.teacher)} == {teacher}
    assert None not in (recipe.muon, recipe.rescue, recipe.prior)
    assert any(note.startswith(f"Teacher: {'on' if teacher else 'off'}") for note in notes)


@pytest.mark.parametrize(
    ("share", "options", "mixed"),
    [(1 / 7, {}, True), (1 / 3, {}, False), (0.8, {}, False), (1 / 7, {"regions": True}, False)],
)
def test_vicinal_examples_are_for_cases_that_each_show_few_of_the_structures(share, options, mixed):
    recipe, _ = adapted(DEFAULT, DatasetFacts(0, 21, 0, 7, annotated_share=share, **options), (), "T")
    assert (recipe.vicinal is not None) == mixed


@pytest.mark.parametrize(
    ("settings", "unlabelled", "every"),
    [([], 0, 2), ([], 1, 1), (["adversarial=on"], 0, 1), (["teacher.completion.every=3"], 1, 3)],
)
def test_the_teacher_skips_steps_only_where_nothing_depends_on_it(settings, unlabelled, every):
    recipe, _ = adapted(with_settings(*settings), DatasetFacts(0, 9, unlabelled, 3), (), "T")
    assert recipe.completion.every == every


def test_rotations_are_limited_only_where_anatomy_has_sides_and_labels_are_missing():
    def limit(facts):
        return adapted(DEFAULT, facts, (), "T")[0].rotation_limit

    assert limit(DatasetFacts(0, 9, 0, 3, one_sided=("lung",))).degrees == 15
    assert limit(DatasetFacts(0, 9, 0, 3)) is None
    assert limit(DatasetFacts(9, 0, 0, 1, one_sided=("lung",))) is None


def test_the_discriminator_gets_complete_targets_or_is_refused():
    seven = DatasetFacts(0, 70, 0, 7)
    recipe, _ = adapted(with_settings("vicinal=on", "adversarial=on", recipe=Recipe()), seven, ["vicinal"], "T")
    assert recipe.vicinal.max_cases == 7
    without_teacher = with_settings("adversarial=on", "teacher=off", "vicinal=off")
    with pytest.raises(RampError, match="needs complete targets"):
        adapted(without_teacher, seven, (), "T")


def test_the_full_trainer_has_every_ingredient_that_the_dataset_allows():
    full = nnUNetTrainerRAMP_Full.recipe
    recipe = adapted(full, DatasetFacts(0, 9, 0, 3), (), "T")[0]
    assert all([recipe.vicinal.weak_labels, recipe.adversarial, recipe.consistency.contour, recipe.completion])
    assert adapted(full, DatasetFacts(0, 9, 0, 3, regions=True), (), "T")[0].vicinal is None


@pytest.mark.parametrize("name", ["left_lung", "Lung_R", "kidneyLeft", "LV", "Parotid L", "rightkidney", "Femur_Lt"])
def test_names_that_take_a_side(name):
    assert named_for_a_side(name)


@pytest.mark.parametrize("name", ["liver", "rectum", "vertebrae_L3", "cleft", "larynx", "bladder"])
def test_names_that_take_no_side(name):
    assert not named_for_a_side(name)


def test_a_configuration_narrows_inherits_and_survives_planning(planned):
    configure(FLAT, "small", small=True, settings=["epochs=7", "vicinal.alpha=2"])
    configure(FLAT, "smaller", "small", settings=["vicinal.share=0.5"])
    stock.plan_and_preprocess(FLAT)
    trainer = trainer_for(FLAT, base="smaller")
    assert (trainer.run.recipe.vicinal.alpha, trainer.run.recipe.vicinal.share) == (2, 0.5)
    assert trainer.configuration_manager.network_arch_init_kwargs["features_per_stage"] == [8, 16, 32, 64]
    assert trainer.configuration_manager.batch_size == 6


@pytest.mark.parametrize(
    ("name", "base", "message"),
    [
        ("a__b", "2d", "cannot name"),
        ("../x", "2d", "cannot name"),
        ("2d", "2d", "taken"),
        ("x", "3d", "no configuration"),
    ],
)
def test_a_bad_configuration_leaves_the_plans_alone(planned, name, base, message):
    plans = Dataset.find(FLAT).preprocessed / "nnUNetPlans.json"
    before = plans.read_bytes()
    with pytest.raises(RampError, match=message):
        configure(FLAT, name, base)
    assert plans.read_bytes() == before


def test_a_trained_configuration_cannot_be_changed(planned):
    stock.train(FLAT, short(FLAT, "epochs=1", name="mine"), 0, "nnUNetTrainerRAMP_Marginal")
    short(FLAT, "epochs=1", name="mine")
    with pytest.raises(RampError, match="has trained models"):
        short(FLAT, "epochs=2", name="mine")
