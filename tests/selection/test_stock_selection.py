"""`nnUNetv2_find_best_configuration` on our results is right, or stops."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from nnunetv2.evaluation.find_best_configuration import find_best_configuration
from nnunetv2.postprocessing.remove_connected_components import apply_postprocessing

from nnunet_ramp.evaluation.evaluate import evaluate
from nnunet_ramp.selection.find_best import find_best
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.training.configure import configure
from tests.support.phantoms import ONE_EACH, STRUCTURES, write_dataset
from tests.support.results import (
    TRAINER,
    budget,
    edit_record,
    plan,
    read,
    rewrite,
    with_speck,
    without,
    write_results,
)
from tests.support.stock import serial_pools, train


def stock(names=("a", "b"), **options):
    models = [{"plans": "nnUNetPlans", "configuration": name, "trainer": TRAINER} for name in names]
    with serial_pools():
        return find_best_configuration(1, models, num_processes=1, **options)["best_model_or_ensemble"]


def after_postprocessing(result, labels):
    return apply_postprocessing(labels, *pickle.loads(Path(result["postprocessing_file"]).read_bytes()))


def lacking(raw, cases, names):
    """Make these cases complete, by being known to lack some structures."""
    values = [STRUCTURES.index(name) + 1 for name in names]
    rewrite(raw / "labelsFull", lambda labels, case: without(*values)(labels, case) if case in cases else labels)
    for case in cases:
        edit_record(raw, case, annotated=STRUCTURES, presence=dict.fromkeys(names, False))


@pytest.mark.parametrize("overwrite", [True, False])
def test_it_stops_when_no_case_is_complete_also_after_our_find_best(workspace, overwrite):
    write_dataset(1)
    plan(1)
    write_results(1, "a", without(1))
    write_results(1, "b")
    find_best(1)
    with pytest.raises(IndexError):
        stock(overwrite=overwrite)
    assert not list(Dataset.find(1).results.glob("*/*/postprocessing.pkl"))


@pytest.mark.parametrize("complete", [1, 5])
def test_it_is_right_on_the_complete_cases(workspace, complete):
    raw = write_dataset(1, ONE_EACH + [STRUCTURES] * complete)
    plan(1)
    write_results(1, "a", without(1))
    write_results(1, "b", with_speck(3))
    if complete < 5:
        with pytest.raises(RuntimeError, match=r"No \.npz files"):
            stock()
    result = stock(allow_ensembling=complete == 5)
    assert [model["configuration"] for model in result["selected_model_or_models"]] == ["b"]
    assert result["result_on_crossval_post_pp"] == 1
    full = read(raw / "labelsFull/case_000.png")
    assert np.array_equal(after_postprocessing(result, with_speck(3)(full, "new")), full)


def test_it_stops_when_the_complete_cases_lack_a_structure(workspace):
    raw = write_dataset(1, ONE_EACH * 2)
    lacking(raw, ["case_000", "case_003", "case_006"], ["right_ball", "bar"])
    plan(1)

    def with_specks(labels, case):
        labels = with_speck(1)(labels, case)
        for value, voxel in zip((2, 3), np.argwhere(labels == 1), strict=False):
            labels[tuple(voxel)] = value
        return labels

    model = write_results(1, "a", with_specks)
    with pytest.raises(IndexError):
        stock(["a"])
    # What the rule prevents: shown those cases, stock keeps one organ of three.
    for path in model.glob("fold_*/validation_partial/case_00[036].png"):
        shutil.move(path, path.parents[1] / "validation")
    full = read(raw / "labelsFull/case_001.png")
    assert len(np.unique(after_postprocessing(stock(["a"]), full))) == 2


def test_it_stops_when_a_fully_annotated_dataset_never_validates_a_structure(workspace):
    raw = write_dataset(1, [STRUCTURES[:2]] * 5 + [STRUCTURES])
    lacking(raw, [f"case_00{number}" for number in range(5)], ["bar"])
    plan(1)
    write_results(1, "a", with_speck(3))
    write_results(1, "b")
    with pytest.raises(IndexError):
        stock(allow_ensembling=False)


def test_on_full_annotation_it_sees_every_case_and_agrees_with_ours(workspace):
    raw = write_dataset(1, [STRUCTURES[:2]] * 3 + [STRUCTURES] * 2)
    lacking(raw, ["case_000", "case_001", "case_002"], ["bar"])
    plan(1)
    write_results(1, "a", with_speck(3))
    model = write_results(1, "b", with_speck(1))
    assert len(list(model.glob("fold_*/validation/*.png"))) == 5
    result, ours = stock(), find_best(1)
    assert result["result_on_crossval_pre_pp"] == pytest.approx(ours.best.dice.mean)
    assert result["result_on_crossval_post_pp"] == pytest.approx(ours.postprocessed.dice.mean)


def test_on_trained_models_it_scores_the_complete_cases_as_we_do(trained):
    result = stock(["long", "short"], folds=(0, 1), allow_ensembling=False)
    shown = {path.stem: path for path in trained.results.glob("*__long/fold_*/validation/*.png")}
    assert sorted(shown) == ["case_009", "case_010"]
    assert result["result_on_crossval_pre_pp"] == pytest.approx(evaluate(1, shown).overall.dice.mean)


def test_the_trainer_keeps_complete_cases_that_lack_a_structure_from_it(workspace):
    raw = write_dataset(1)
    lacking(raw, ["case_000", "case_003", "case_006"], ["right_ball", "bar"])
    plan(1)
    configure(1, "tiny", small=True, settings=budget(1))
    splits = [{"train": ["case_001", "case_002", "case_003"], "val": ["case_000", "case_004"]}]
    (Dataset.find(1).preprocessed / "splits_final.json").write_text(json.dumps(splits))
    train(1, "tiny")
    assert find_best(1).best.dice.cases == 2
    with pytest.raises(IndexError):
        stock(["tiny"], folds=(0,))
