"""A dataset grows, and its models are succeeded."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.run.run_training import get_trainer_from_args

import nnunet_ramp
from nnunet_ramp.adapter.continuing import _matched
from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.storage.model.choice import choose_models
from nnunet_ramp.storage.model.predecessor import find_predecessor
from nnunet_ramp.trainers import nnUNetTrainerRAMP
from tests.support import phantoms, stock
from tests.support.scan_files import contents
from tests.support.workspace import ramp
from tests.training.trainers import checkpoint_in, fold_folder, log_of

BALLS = ["left_ball", "right_ball"]
FIRST, KEPT = (f"nnUNetTrainerRAMP__{plans}__first" for plans in ("nnUNetPlans", "nnUNetPlans_v1"))
SHORT = {"epochs": 3, "steps_per_epoch": 1, "validation_steps": 1, "bfloat16": False}


def grow(numbers, structures, side=32, dataset=7):
    for number in numbers:
        image, labels = phantoms.phantom(np.random.default_rng(number), (side, side))
        phantoms.write_image(Path(f"scans/secret{number}.png"), image)
        name = structures[number % len(structures)]
        mask = np.uint8(labels == phantoms.STRUCTURES.index(name) + 1)
        phantoms.write_image(Path(f"masks/secret{number}/{name}.png"), mask)
    source = {"images": "scans/{case}.png", "masks": "masks/{case}/{structure}.png"}
    settings = {"name": "Growing", "channels": "MR", "structures": structures, "sources": {"a": source}}
    return nnunet_ramp.convert(settings, dataset, update=numbers[0] > 0)


def trained(configuration, fold=0, dataset=7):
    """As by `nnUNetv2_train`, without the validation."""
    trainer = get_trainer_from_args(str(dataset), configuration, fold, "nnUNetTrainerRAMP", device=torch.device("cpu"))
    trainer.run_training()
    return trainer


@pytest.fixture
def first(user_folder, quickly):
    """Fold 0 of a model of two structures."""
    converted = grow(range(6), BALLS)
    stock.plan_and_preprocess(7)
    nnunet_ramp.configure(7, "first", small=True, **SHORT)
    trained("first")
    return converted.dataset


def test_a_model_is_continued_though_planning_has_chosen_another_network(first, monkeypatch):
    earlier = contents(first.results / FIRST)
    assert f"nnunet-ramp train 7 --continue-from {FIRST}" in grow(range(6, 13), ["bar", *BALLS], side=64).summary
    with pytest.raises(RampError, match="has no finished fold 1"):
        nnunet_ramp.train(7, folds=1, continue_from="first")

    started, step = {}, nnUNetTrainerRAMP.train_step

    def first_step(trainer, batch):
        started["student"] = {key: own.clone() for key, own in trainer.network.state_dict().items()}
        measured = step(trainer, batch)
        started["teacher"] = {key: own.clone() for key, own in trainer.kit.teacher.state_dict().items()}
        return measured

    monkeypatch.setattr(nnUNetTrainerRAMP, "train_step", first_step)
    printed = ramp("train", 7, "--continue-from", first.results / FIRST, "--device", "cpu")
    assert "Trained folds: 0, in" in printed
    assert f"Left out {FIRST}. It was trained before the dataset was updated" in printed
    assert "held out from training" in (first.results / "report.html").read_text()
    assert contents(first.results / FIRST) == earlier

    plans = json.loads((first.preprocessed / "nnUNetPlans.json").read_text())["configurations"]
    stages = [plans[name]["architecture"]["arch_kwargs"]["n_stages"] for name in ("2d", "first", "first_from_v1")]
    assert stages == [5, 4, 4]
    for key, weights in checkpoint_in(fold_folder(7, "first", 0))["network_weights"].items():
        for own in started.values():
            assert torch.equal(own[key][: len(weights)], weights), key
    biases = started["student"]["decoder.seg_layers.2.bias"]
    assert (biases[3] - biases[0]).exp().item() == pytest.approx(0.05 / 3 / 0.95, rel=1e-4)

    folder = fold_folder(7, "first_from_v1", 0)
    state = checkpoint_in(folder)["ramp"]
    assert (state["kit"]["steps_done"], state["recipe"]["continue_from"]) == (1, KEPT)
    written = (folder / "checkpoint_final.pth").read_bytes()
    assert b"secret" not in written
    assert str(Path.cwd().parent).encode() not in written
    assert choose_models(first).models[0].configuration == "first_from_v1"
    with pytest.raises(RampError, match="different structures"):
        choose_models(first, ["first", "first_from_v1"])
    assert find_predecessor(first, "first").configuration == "first"
    grow(range(13, 14), ["bar", *BALLS], side=64)
    assert find_predecessor(first, "first").configuration == "first_from_v1"


def test_training_afresh_keeps_the_earlier_model_predicting(first):
    stock_model = first.results / "nnUNetTrainer__nnUNetPlans__first"
    shutil.copytree(first.results / FIRST, stock_model)
    shutil.copy(first.raw / "dataset.json", stock_model)
    weights = (fold_folder(7, "first", 0) / "checkpoint_final.pth").read_bytes()
    assert "is now nnUNetTrainer__nnUNetPlans_v1__first" in grow(range(6, 13), ["bar", *BALLS], side=64).summary
    assert not stock_model.exists()
    with pytest.raises(RampError, match="out of date: the dataset has changed"):
        trained("first")
    stock.plan_and_preprocess(7)
    with pytest.raises(RampError, match="have changed since the checkpoint"):
        stock.train(7, "first", continue_training=True)
    with pytest.raises(RampError, match=r"trained before .* was updated"):
        nnunet_ramp.evaluate(7, FIRST)

    nnunet_ramp.train(7, "first", 0, device="cpu")
    assert (first.results / KEPT / "fold_0" / "checkpoint_final.pth").read_bytes() == weights
    assert "Training done" in log_of(first.results / KEPT / "fold_0")
    assert choose_models(first).models[0].name == FIRST
    for folder in ("new", "by_stock"):
        Path(folder).mkdir()
    shutil.copy("scans/secret0.png", "new/one_0000.png")
    stock.predict(first.results / KEPT, [0], "new", "by_stock")
    ramp("predict", 7, "new", "-o", "ours", "-p", "nnUNetPlans_v1", "-tr", "nnUNetTrainerRAMP", "--device", "cpu")
    assert "bar" not in json.loads(Path("by_stock/dataset.json").read_text())["labels"]
    assert Path("by_stock/one.png").is_file()
    assert list(Path("ours").rglob("one*.png"))


def test_a_start_that_has_seen_the_validation_patients_is_refused_also_through_a_chain(first):
    grow(range(6, 9), BALLS)
    stock.plan_and_preprocess(7)
    nnunet_ramp.configure(7, "second", "first", continue_from="first")
    path = first.preprocessed / "splits_final.json"
    splits = json.loads(path.read_text())
    path.write_text(json.dumps([splits[1], splits[0], *splits[2:]]))
    with pytest.raises(RampError, match=r"validated on patients whom .*_v1__first"):
        trained("second")

    # The second model leaves out a case that only the first has seen, and the third would validate on it.
    seen = splits[0]["train"][0]
    splits[0]["train"].remove(seen)
    path.write_text(json.dumps(splits))
    trained("second")
    nnunet_ramp.configure(7, "third", "second", continue_from="second")
    splits[0]["val"].append(seen)
    path.write_text(json.dumps(splits))
    with pytest.raises(RampError, match=rf"or a model that it was continued from, has trained on: {seen}\."):
        trained("third")


def test_scores_after_another_datasets_model_are_not_called_held_out(first):
    other = grow(range(7), BALLS, dataset=8).dataset
    report = nnunet_ramp.train(8, folds=0, continue_from="7/first", small=True, device="cpu").report
    assert "do not count as held out" in str(report)
    assert "held out from training" not in report.path.read_text()
    assert log_of(fold_folder(8, "2d_small_from_7", 0)).count("do not count as held out") == 2
    (model,) = choose_models(other).models
    assert "do not count as held out" in str(nnunet_ramp.evaluate(8, model.folder))
    assert "a third of a fresh run's" in log_of(model.fold(0))

    nnunet_ramp.configure(8, "heir", "2d_small", continue_from=model.name)
    assert "do not count as held out" in log_of(trained("heir", dataset=8).output_folder)


def test_nor_are_those_after_pretrained_weights(first):
    assert "do not count" not in log_of(fold_folder(7, "first", 0))
    stock.train(7, "first", 1, pretrained_weights=str(fold_folder(7, "first", 0) / "checkpoint_final.pth"))
    assert "do not count as held out. The training began with weights" in log_of(fold_folder(7, "first", 1))


def test_a_configuration_takes_over_the_spacing_that_planning_has_changed(first):
    path = first.preprocessed / "nnUNetPlans.json"
    nnunet_ramp.configure(7, "near", "first", continue_from="first")
    phantoms.edit_json(path, lambda plans: plans["configurations"]["2d"].update(spacing=[2, 2]))
    with pytest.raises(RampError, match="another network, spacing or normalisation"):
        trained("near")
    nnunet_ramp.configure(7, "far", "first", continue_from="first")
    with pytest.raises(RampError, match="Add -c far"):
        trained("far")
    stock.plan_and_preprocess(7, ["far"])
    assert trained("far").configuration_manager.spacing == [1, 1]
    phantoms.edit_json(path, lambda plans: plans.update(transpose_forward=[0, 2, 1]))
    with pytest.raises(RampError, match="order of axes"):
        nnunet_ramp.configure(7, "turned", "first", continue_from="first")
    with pytest.raises(RampError, match="no finished model named 'frist'"):
        nnunet_ramp.configure(Dataset.find(7).name, "typo", "first", continue_from="frist")


def test_outputs_are_matched_by_name_also_between_classes_and_regions():
    classes, regions = LabelScheme({"a": (1,), "b": (2,)}), LabelScheme({"b": (2, 3), "new": (3,), "a": (1,)})
    reordered = LabelScheme({"new": (1,), "b": (2,), "a": (3,)})
    rows = torch.tensor([10.0, 11, 12])
    assert _matched(rows, classes, reordered, -4).tolist() == [10, 6, 12, 11]
    assert _matched(rows, classes, regions, -4).tolist() == [2, -4, 1]
    assert _matched(rows, regions, classes, -4).tolist() == [0, 12, 10]
