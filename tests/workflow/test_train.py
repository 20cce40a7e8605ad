import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import nnunet_ramp
from nnunet_ramp.cli import app
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.trainers import nnUNetTrainerRAMP
from tests.support import phantoms
from tests.support.workspace import ramp
from tests.training.trainers import FLAT, Killed, checkpoint_in, fold_folder, log_of, short


def test_a_raw_dataset_is_planned_trained_resumed_and_reported(workspace, quickly, monkeypatch):
    raw = phantoms.write_dataset(7, phantoms.ONE_EACH[:6])
    halves = [[f"case_00{number}" for number in half] for half in ((0, 1, 2), (3, 4, 5))]
    (raw / "splits_final.json").write_text(json.dumps([{"train": halves[n], "val": halves[1 - n]} for n in (0, 1)]))
    with monkeypatch.context() as patch:
        patch.setattr(nnUNetTrainerRAMP, "on_train_end", lambda _: (_ for _ in ()).throw(Killed))
        with pytest.raises(Killed):
            nnunet_ramp.train(7, small=True, device="cpu")
    preprocessed = Dataset.find(7).preprocessed / "nnUNetPlans_2d" / "case_000.b2nd"
    written = preprocessed.stat().st_mtime_ns

    result = CliRunner().invoke(
        app, ["train", "7", "-f", "0", "1", "--small", "-device", "cpu"], catch_exceptions=False
    )
    assert "Trained folds: 0, 1, in" in result.output
    assert "Please cite" in result.output
    assert "not found" not in result.output
    folders = [fold_folder(7, "2d_small", fold) for fold in (0, 1)]
    assert [checkpoint_in(folder)["ramp"]["kit"]["steps_done"] for folder in folders] == [4, 4]
    assert not (folders[0] / "earlier").exists()
    assert "2d_small" in (Dataset.find(7).results / "report.html").read_text()
    assert preprocessed.stat().st_mtime_ns == written

    summary = folders[0] / "validation" / "summary.json"
    validated = summary.stat().st_mtime_ns
    assert nnunet_ramp.train(7, folds=0, small=True, device="cpu").folds == ("0",)
    assert summary.stat().st_mtime_ns == validated

    phantoms.edit_json(raw / "dataset.json", lambda text: text["ramp"]["cases"]["case_000"]["annotated"].append("bar"))
    with pytest.raises(RampError, match=r"have changed since the checkpoint.*--restart"):
        nnunet_ramp.train(7, folds=0, small=True, device="cpu")
    nnunet_ramp.train(7, small=True, device="cpu", restart=True)
    assert len(list((folders[0] / "earlier").glob("*/checkpoint_final.pth"))) == 1


def test_the_command_that_configure_prints_trains_a_fold_that_the_dataset_has(planned):
    phantoms.edit_json(
        Dataset.find(FLAT).raw / "dataset.json",
        lambda text: [case.update(patient=1) for case in text["ramp"]["cases"].values()],
    )
    printed = ramp("configure", FLAT, "quick", "--small", "epochs=1", "steps_per_epoch=2", "validation_steps=1")
    assert "Trained folds: all, in" in ramp(*printed.split("nnunet-ramp")[1].split(), "--device", "cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": [0, 9]}, "has no fold 9"),
        ({"configuration": "3d"}, "no configuration '3d'"),
        ({"trainer": "nnUNetTrainer"}, "trainer for partial labels"),
        ({"trainer": "nnUNetTrainerRAMP_Ful"}, "finds no trainer"),
        ({"plans": "mine"}, "no plans named mine"),
    ],
)
def test_a_wrong_name_is_refused_before_any_training(planned, options, message):
    with pytest.raises(RampError, match=message):
        nnunet_ramp.train(FLAT, device="cpu", **options)
    assert not Dataset.find(FLAT).results.exists()


@pytest.mark.commands
def test_two_launchers_train_one_model_as_two_machines_would(planned):
    name = short(FLAT, "epochs=1", "steps_per_epoch=4")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    programs = Path(sys.executable).parent
    meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = ["--no-python", programs / "nnunet-ramp", "train", str(FLAT), "-c", name, "-f", "0", "--device", "cpu"]
    launchers = [
        subprocess.Popen(
            [programs / "torchrun", *meeting, f"--node-rank={node}", *command],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in (0, 1)
    ]
    try:
        printed = [launcher.communicate(timeout=600)[0] for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert [launcher.returncode for launcher in launchers] == [0, 0]
    assert all(f"worker {node} batch_size 3" in text for node, text in enumerate(printed))
    folder = fold_folder(FLAT, name, 0)
    assert checkpoint_in(folder)["ramp"]["kit"]["steps_done"] == 4
    validated = json.loads((Dataset.find(FLAT).preprocessed / "splits_final.json").read_text())[0]["val"]
    assert sorted(path.stem for path in folder.glob("validation*/*.png")) == sorted(validated)
    assert "Mean Validation Dice" in log_of(folder)
    assert (Dataset.find(FLAT).results / "report.html").is_file()
