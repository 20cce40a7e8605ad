"""nnU-Net's other kinds of labels and networks."""

import json

import numpy as np
import pytest
from PIL import Image

from nnunet_ramp.errors import RampError
from nnunet_ramp.functional.target import IGNORED
from nnunet_ramp.storage.folders import Dataset
from tests.support import phantoms, stock
from tests.training.trainers import SOLID, checkpoint_in, fold_folder, log_of, short, started, stepped, trainer_for


def write_regions():
    """The left ball, as an inner region of both balls."""
    folder = phantoms.write_dataset(7, [("left_ball", "right_ball")] * 6)

    def declare(content):
        content.update(labels={"background": 0, "balls": [1, 2], "inner": 2}, regions_class_order=[1, 2])
        for number, (case, record) in enumerate(content["ramp"]["cases"].items()):
            record["annotated"] = ["balls", "inner"][: 1 + number % 2]
            if number % 2 == 0:
                path = folder / "labelsTr" / f"{case}.png"
                Image.fromarray(np.minimum(Image.open(path), 1)).save(path)

    phantoms.edit_json(folder / "dataset.json", declare)
    stock.plan_and_preprocess(7)


def test_regions_learn_an_inner_region_that_half_of_the_cases_leave_out(workspace):
    write_regions()
    # Only their place tells the two balls apart, and shifts would make that take far more steps.
    name = short(7, "steps_per_epoch=120", "distortion=off")
    stock.train(7, name, "all")
    summary = json.loads((fold_folder(7, name) / "validation" / "summary.json").read_text())
    assert summary["foreground_mean"]["Dice"] > 0.8
    left_out = np.array(Image.open(fold_folder(7, name) / "validation_partial" / "case_000.png"))
    truth = np.array(Image.open(Dataset.find(7).raw / "labelsFull" / "case_000.png"))
    assert (left_out[truth == 2] == 2).mean() > 0.8


def test_regions_refuse_vicinal_examples_by_name_and_take_the_rest(workspace):
    write_regions()
    for suffix in ("_Vicinal", "_Adversarial"):
        with pytest.raises(RampError, match=f"RAMP{suffix} cannot use 'vicinal' here: .*region-based"):
            trainer_for(7, suffix)
    assert stepped(started(7, "_Full"))[-1]["loss"].isfinite()


@pytest.mark.parametrize("suffix", ["_Vicinal", "_Full"])
def test_ignored_voxels_get_no_gradient(workspace, suffix):
    folder = phantoms.write_dataset(7)
    phantoms.edit_json(folder / "dataset.json", lambda content: content["labels"].update(ignore=4))
    for path in (folder / "labelsTr").iterdir():
        labels = np.array(Image.open(path))
        labels[:, 12:20] = 4
        Image.fromarray(labels).save(path)
    stock.plan_and_preprocess(7)
    in_place = ["teacher.completion.mixing.share=0", "distortion.shift=0", "distortion.bend=0"]
    trainer = started(7, suffix, *["teacher.completion.start=0", *in_place] * (suffix == "_Full"))
    gradients = []
    trainer.network.register_forward_hook(lambda _, __, outputs: outputs[0].register_hook(gradients.append) and None)
    batch = next(trainer.dataloader_train)
    trainer.train_step(batch)
    ignored, moved = batch["codes"][:, 0] == IGNORED, gradients[0].any(1)
    assert 0.15 < ignored.float().mean() < 0.45  # A quarter of each case.
    assert not moved[ignored].any()
    assert moved[~ignored].any()


def test_the_cascade_gets_an_input_for_cases_that_are_never_validated(planned):
    def add_stages(plans):
        stages = plans["configurations"]
        stages["3d_lowres"] = stages["3d_fullres"] | {"next_stage": "3d_cascade_fullres"}
        stages["3d_lowres"] |= {"spacing": [1.3] * 3, "data_identifier": "nnUNetPlans_3d_lowres"}
        stages["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}

    dataset = Dataset.find(SOLID)
    phantoms.edit_json(dataset.preprocessed / "nnUNetPlans.json", add_stages)
    from nnunetv2.experiment_planning.plan_and_preprocess_api import preprocess_dataset

    with stock.serial_pools():
        preprocess_dataset(SOLID, "nnUNetPlans", ["3d_lowres"], [1])
    cases = [f"case_{number:03d}" for number in range(12)]
    splits = [{"train": cases[4:], "val": cases[:4]}, {"train": cases[:4] + cases[9:], "val": cases[4:9]}]
    (dataset.preprocessed / "splits_final.json").write_text(json.dumps(splits))
    short(SOLID, "epochs=1", base="3d_lowres", name="low")
    stock.train(SOLID, "low", 0)
    with pytest.raises(RampError, match="low has not predicted these cases yet: case_004"):
        stock.train(SOLID, "low_cascade", 0)
    handed = fold_folder(SOLID, "low").parent / "predicted_next_stage" / "low_cascade" / "case_000.b2nd"
    held_out = handed.stat().st_mtime_ns
    stock.train(SOLID, "low", "all")
    assert handed.stat().st_mtime_ns == held_out
    with pytest.raises(RampError, match="Train fold 1 of low first"):
        stock.train(SOLID, "low_cascade", 1)
    stock.train(SOLID, "low_cascade", 0)
    folder = fold_folder(SOLID, "low_cascade", 0)
    assert len(list(folder.glob("validation*/*.nii.gz"))) == 4
    assert "ramp/completion" in checkpoint_in(folder)["logging"]
    with pytest.raises(RampError, match=r"cannot use 'vicinal' here: .*cascade"):
        stock.train(SOLID, "low_cascade", 0, "nnUNetTrainerRAMP_Vicinal")


def test_the_residual_encoder_presets(workspace):
    phantoms.write_dataset(7)
    plans = stock.plan_and_preprocess(7, planner="nnUNetPlannerResEncM")
    name = short(7, "epochs=1", plans=plans)
    stock.train(7, name, 0, "nnUNetTrainerRAMP_Full", plans_identifier=plans)
    folder = fold_folder(7, name, 0, "_Full", plans)
    assert any(".blocks." in key for key in checkpoint_in(folder)["ramp"]["kit"]["noise"]["network"])
    assert "Mean Validation Dice" in log_of(folder)
