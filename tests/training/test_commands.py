"""The installed commands, with loader workers started as on Windows and macOS."""

import pytest

from nnunet_ramp.storage.folders import Dataset
from tests.support import phantoms
from tests.support.workspace import run_command
from tests.training.trainers import FLAT, checkpoint_in, fold_folder

pytestmark = pytest.mark.commands


def test_training_with_spawned_workers(planned, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import multiprocessing, sys\n"
        "if sys.orig_argv[1].endswith('nnUNetv2_train'): multiprocessing.set_start_method('spawn'); print('spawning')\n"
    )
    settings = ["epochs=1", "steps_per_epoch=12", "validation_steps=1"]
    assert "nnunet-ramp train 1 -c quick" in run_command(
        "nnunet-ramp", "configure", FLAT, "quick", "--small", *settings
    )
    arguments = [FLAT, "quick", 0, "-tr", "nnUNetTrainerRAMP", "-device", "cpu"]
    printed = run_command("nnUNetv2_train", *arguments, PYTHONPATH=str(tmp_path))
    assert "spawning" in printed
    assert "Mean Validation Dice" in printed
    assert checkpoint_in(fold_folder(FLAT, "quick", 0))["ramp"]["kit"]["steps_done"] == 12
    assert (fold_folder(FLAT, "quick", 0) / "progress.png").is_file()


def test_a_users_error_is_a_message_and_status_2(planned):
    printed = run_command("nnunet-ramp", "configure", FLAT, "quick", "epoch=1", status=2)
    assert printed == "Error: There is no setting 'epoch'. Did you mean 'epochs'?\n"
    phantoms.edit_json(Dataset.find(FLAT).raw / "dataset.json", lambda content: content["ramp"].update(digest="new"))
    printed = run_command("nnUNetv2_train", FLAT, "2d", 0, "-tr", "nnUNetTrainerRAMP", "-device", "cpu", status=2)
    assert "out of date" in printed
    assert "Traceback" not in printed
