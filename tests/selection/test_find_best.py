import json
import pickle
import shutil

import numpy as np
import pytest
from nnunetv2.ensembling.ensemble import ensemble_folders
from nnunetv2.postprocessing.remove_connected_components import apply_postprocessing

from nnunet_ramp.errors import RampError
from nnunet_ramp.evaluation.evaluate import evaluate
from nnunet_ramp.selection.find_best import find_best
from nnunet_ramp.storage.folders import Dataset
from tests.support.phantoms import ONE_EACH, STRUCTURES, edit_json, write_dataset
from tests.support.results import (
    as_regions,
    edit_record,
    maps_in,
    plan,
    read,
    rewrite,
    snapshot,
    with_speck,
    without,
    write_results,
)
from tests.support.stock import serial_pools


@pytest.fixture
def raw(workspace):
    folder = write_dataset(1)
    plan(1)
    return folder


def applied(selection, labels):
    return apply_postprocessing(labels, *pickle.loads((selection.folder / "postprocessing.pkl").read_bytes()))


def configurations(candidate):
    return [model.configuration for model in candidate.models]


def test_the_perfect_model_wins_and_keeps_every_organ(raw):
    write_results(1, "a", without(1))
    write_results(1, "b")
    selection = find_best(1)
    assert [(configurations(each), each.dice.mean) for each in selection.candidates] == [
        (["b"], 1),
        (["a", "b"], 1),
        (["a"], pytest.approx(2 / 3)),
    ]
    assert selection.steps == []
    information = json.loads((Dataset.find(1).results / "inference_information.json").read_text())
    assert information["best_model_or_ensemble"]["selected_model_or_models"][0]["configuration"] == "b"


def test_a_stray_piece_is_removed_and_no_organ_with_it(raw):
    write_results(1, "a", with_speck(3))
    selection = find_best(1)
    assert [step.name for step in selection.steps] == ["bar"]
    assert selection.best.dice.mean < selection.postprocessed.dice.mean == 1
    full = read(raw / "labelsFull/case_000.png")
    assert np.array_equal(applied(selection, with_speck(3)(full, "new")), full)
    assert evaluate(1, selection.folder / "postprocessed").overall.dice.mean == 1


def test_a_model_that_predicts_only_each_sources_organ_gets_no_step_that_deletes_the_others(raw):
    def own_organ_and_a_speck(labels, case):
        own = int(case[-1]) % 3 + 1
        return with_speck(own)(labels * (labels == own), case)

    write_results(1, "a", own_organ_and_a_speck)
    selection = find_best(1)
    full = read(raw / "labelsFull/case_000.png")
    assert selection.postprocessed.dice.mean == 1
    assert np.array_equal(applied(selection, full), full)


def as_stock_model(raw, predict):
    model = write_results(1, "a", predict, trainer="nnUNetTrainer")
    shutil.copy(raw / "dataset.json", model)


def test_a_stock_model_that_learnt_missing_labels_as_background_competes_only_if_named(raw):
    # It recognises each source and draws that one's organ alone, which scores 1 on what is annotated.
    as_stock_model(raw, lambda labels, case: labels * (labels == int(case[-1]) % 3 + 1))
    with pytest.raises(RampError, match=r"unannotated structures are background.*-tr nnUNetTrainerRAMP"):
        find_best(1)
    ours = write_results(1, "a", lambda labels, case: np.roll(labels, 1, axis=-1))
    for selection in (find_best(1), find_best(1, ["a"])):
        assert [[model.folder for model in each.models] for each in selection.candidates] == [[ours]]
        assert selection.notes[0].startswith("nnUNetTrainer__nnUNetPlans__a is left out")
    named = find_best(1, trainers=["nnUNetTrainer", "nnUNetTrainerRAMP"])
    assert ([model.trainer for model in named.best.models], named.best.dice.mean) == (["nnUNetTrainer"], 1)
    assert "unannotated structures are background" in named.notes[0]


def test_a_stock_model_competes_on_a_fully_annotated_dataset(workspace):
    raw = write_dataset(1, [STRUCTURES] * 5)
    plan(1)
    as_stock_model(raw, lambda labels, case: labels)
    selection = find_best(1)
    assert (selection.best.models[0].trainer, selection.notes) == ("nnUNetTrainer", ())


def test_a_cascade_is_not_ranked_on_a_first_stage_that_trained_on_its_validation_cases(workspace):
    write_dataset(1)
    plan(1)
    path = Dataset.find(1).preprocessed / "nnUNetPlans.json"
    edit_json(path, lambda plans: plans["configurations"]["b"].update(previous_stage="a"))
    first = write_results(1, "a")
    write_results(1, "b")
    assert find_best(1, ["b"]).best.dice.mean == 1
    (first / "fold_1").rename(first / "fold_all")
    with pytest.raises(RampError, match=r"first stage .*__a has not validated fold 1\b"):
        find_best(1, ["b"])


def test_complete_cases_can_show_that_the_structures_touch(workspace):
    raw = write_dataset(1, [STRUCTURES] * 3)
    for folder in ("labelsTr", "labelsFull"):
        rewrite(raw / folder, lambda labels, case: np.pad(np.repeat([[1, 2, 3, 1]], 4, 1).repeat(16, 0), 8))
    plan(1)
    write_results(1, "a", with_speck(1))
    selection = find_best(1)
    assert [step.values for step in selection.steps] == [(1, 2, 3)]
    assert selection.postprocessed.dice.mean == 1


def test_a_step_that_would_cut_a_real_second_part_is_not_adopted(workspace):
    raw = write_dataset(1)
    as_regions(raw)
    plan(1)
    write_results(1, "a", with_speck(1))
    decision = next(each for each in find_best(1).decisions if each.step.name == "balls")
    assert not decision.adopted
    assert "Dice of balls" in decision.reason


@pytest.mark.parametrize("ignore", [False, True])
def test_an_inner_regions_stray_piece_goes_back_to_its_parent(workspace, ignore):
    def speck_in_the_other_ball(labels, case):
        labels = labels.copy()
        labels[tuple(np.argwhere(labels == 1)[40])] = 2
        return labels

    raw = write_dataset(1)
    as_regions(raw, ignore)
    plan(1)
    write_results(1, "a", speck_in_the_other_ball)
    write_results(1, "b", without(3))
    selection = find_best(1)
    assert (configurations(selection.best), [step.name for step in selection.steps]) == (["a"], ["right_ball"])
    full = read(raw / "labelsFull/case_000.png")
    assert np.array_equal(applied(selection, speck_in_the_other_ball(full, "new")), full)


def test_no_step_touches_a_structure_that_no_validation_case_holds(workspace):
    # The bar's only patient is never validated, and the others are known to lack it.
    raw = write_dataset(1, [("left_ball",), ("right_ball",)] * 3 + [("bar",)])
    edit_record(raw, "case_000", annotated=["left_ball", "bar"], presence={"bar": False})
    plan(1)
    write_results(1, "a", with_speck(3))
    selection = find_best(1)
    assert selection.steps == []
    assert "No validation case holds bar" in selection.notes[-1]
    assert "unseen" in selection.decisions[-1].reason


def test_an_ensemble_wins_with_the_masks_that_nnunet_makes(raw, tmp_path):
    models = [write_results(1, "a", without(1)), write_results(1, "b", without(2))]
    selection = find_best(1)
    assert (configurations(selection.best), selection.best.dice.mean) == (["a", "b"], 1)
    assert [command.split()[0] for command in selection.commands] == [
        *("nnUNetv2_predict", "nnUNetv2_predict", "nnUNetv2_ensemble", "nnUNetv2_apply_postprocessing")
    ]
    for model in models:
        (tmp_path / model.name).mkdir()
        for path in (*model.glob("*.json"), *model.glob("fold_*/validation_partial/*")):
            shutil.copy(path, tmp_path / model.name)
    with serial_pools():
        ensemble_folders([str(tmp_path / model.name) for model in models], str(tmp_path / "stock"))
    np.testing.assert_equal(maps_in(selection.folder / "postprocessed"), maps_in(tmp_path / "stock"))
    assert len(find_best(1, ensembles=False).candidates) == 2


def test_a_model_without_probabilities_competes_alone(raw):
    write_results(1, "a", without(1))
    write_results(1, "b", npz=False)
    selection = find_best(1)
    assert [configurations(each) for each in selection.candidates] == [["b"], ["a"]]
    assert "--val --npz" in selection.notes[0]


def test_stale_probabilities_stop_it_and_the_last_result_stays(raw):
    write_results(1, "a")
    model = write_results(1, "b")
    find_best(1)
    stale = next(model.glob("fold_1/validation_partial/*.npz"))
    np.savez(stale, probabilities=np.load(stale)["probabilities"][::-1])
    before = snapshot(Dataset.find(1).results)
    with pytest.raises(RampError, match=r"(?s)another validation.* b 1 .*--val --npz"):
        find_best(1)
    assert snapshot(Dataset.find(1).results) == before


def test_models_are_compared_on_the_same_folds(raw):
    write_results(1, "a")
    shutil.rmtree(write_results(1, "b") / "fold_2")
    with pytest.raises(RampError, match="same folds"):
        find_best(1)
    assert find_best(1, ["a"]).folds == (0, 1, 2, 3, 4)
    assert "2 of 5 folds" in find_best(1, folds=["0", "1"]).notes[0]
    for options, message in [
        ({"folds": ["all"]}, "own training cases"),
        ({"folds": ["x"]}, "no fold"),
        ({"trainers": ["nnUNetTrainerRamp"]}, "Did you mean 'nnUNetTrainerRAMP'"),
    ]:
        with pytest.raises(RampError, match=message):
            find_best(1, **options)


def test_folds_from_another_split_stop_it(raw):
    write_results(1, "a")
    model = write_results(1, "b")
    shutil.rmtree(model / "fold_0")
    shutil.copytree(model / "fold_1", model / "fold_0")
    with pytest.raises(RampError, match="More than one fold"):
        find_best(1)
    with pytest.raises(RampError, match="did not validate"):
        find_best(1, folds=[0])


def test_a_changed_dataset_stops_it_even_if_only_one_fold_is_old(raw, tmp_path):
    shutil.copytree(write_results(1, "a") / "fold_1", tmp_path / "old")
    edit_record(raw, "case_000", spacing=[1, 1])
    with pytest.raises(RampError, match="other data"):
        find_best(1)
    model = write_results(1, "a")
    shutil.copytree(tmp_path / "old", model / "fold_1", dirs_exist_ok=True)
    for command in (lambda: find_best(1), lambda: evaluate(1, model)):
        with pytest.raises(RampError, match=r"Fold 1 of .* other data"):
            command()


def test_it_needs_a_trained_model(workspace):
    write_dataset(1, ONE_EACH[:3])
    with pytest.raises(RampError, match="no trained model"):
        find_best(1)


def test_a_cascade_competes_and_is_predicted_after_its_first_stage(cascade):
    selection = find_best(1, folds=[0])
    assert sorted(map(configurations, selection.candidates)) == [
        ["coarse"],
        ["coarse", "coarse_cascade"],
        ["coarse_cascade"],
    ]
    for each in selection.candidates:
        if len(each.models) == 1:
            assert each.dice.mean == pytest.approx(evaluate(1, each.models[0].fold(0)).overall.dice.mean)
    first, second, _ = find_best(1, ["coarse_cascade"]).commands
    assert "-o OUTPUT_FOLDER_STAGE_1 -f 0 -tr nnUNetTrainerRAMP -c coarse " in first
    assert second.endswith("-c coarse_cascade -p nnUNetPlans -prev_stage_predictions OUTPUT_FOLDER_STAGE_1")
