"""Training on a real GPU: float16, `torch.compile` and NCCL."""

import json

import numpy as np
import pytest
import torch
from nnunetv2.run.run_training import find_free_network_port, run_ddp
from PIL import Image

from nnunet_ramp.storage.folders import Dataset
from tests.support import phantoms, stock
from tests.support.workspace import run_command
from tests.training.trainers import FLAT, SOLID, checkpoint_in, fold_folder, short, started, stepped, weights_of

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def no_graphs_of_other_tests():
    """Past eight graphs of one function, torch would run it uncompiled."""
    torch.compiler.reset()


@pytest.mark.parametrize("dataset", [FLAT, SOLID])
@pytest.mark.parametrize("suffix", ["", "_Full"])
def test_every_network_moves_and_the_compiled_teacher_follows(planned, dataset, suffix):
    trainer = started(dataset, suffix, "steps_per_epoch=10", device="cuda")
    assert hasattr(trainer.network, "_orig_mod")
    before = weights_of(trainer)
    assert stepped(trainer, 20)[-1]["loss"].isfinite()
    assert all(after.isfinite().all() and not after.equal(before[name]) for name, after in weights_of(trainer).items())
    images, teacher = next(trainer.dataloader_train)["data"].cuda(), trainer.kit.teacher
    torch.testing.assert_close(teacher(images).float(), teacher.network(images), rtol=0.02, atol=0.05)


@pytest.mark.parametrize(("first", "second"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_either_device(planned, monkeypatch, first, second):
    monkeypatch.setenv("nnUNet_compile", str(first == second))  # Compiling takes a minute, so only once.
    trainer = started(FLAT, "_Full", "steps_per_epoch=20", device=first)
    stepped(trainer, 15)
    trainer.save_checkpoint(path := f"{trainer.output_folder}/checkpoint_latest.pth")
    resumed = started(FLAT, "_Full", "steps_per_epoch=20", device=second)
    resumed.load_checkpoint(path)
    saved = weights_of(trainer)
    assert all(weights.equal(saved[name]) for name, weights in weights_of(resumed).items())
    stepped(resumed, 15)
    assert all(after.isfinite().all() and not after.equal(saved[name]) for name, after in weights_of(resumed).items())


@pytest.mark.commands
def test_the_command_learns_unannotated_structures_and_a_cpu_predicts_the_same(planned, tmp_path):
    name = short(FLAT, "steps_per_epoch=200")
    run_command("nnUNetv2_train", FLAT, name, "all", "-tr", "nnUNetTrainerRAMP", nnUNet_n_proc_DA="2")
    folder, raw = fold_folder(FLAT, name), Dataset.find(FLAT).raw
    (tmp_path / "cpu").mkdir()
    stock.predict(folder.parent, ["all"], raw / "imagesTr", tmp_path / "cpu")
    predictions = sorted(folder.glob("validation*/*.png"))
    on_gpu, on_cpu, truth = (
        np.stack([Image.open((other or path.parent) / path.name) for path in predictions])
        for other in (None, tmp_path / "cpu", raw / "labelsFull")
    )
    assert all((on_gpu[truth == value] == value).mean() > 0.8 for value in range(4))
    assert (on_gpu == on_cpu).mean() > 0.995


def test_one_rank_of_nnunets_own_distributed_training(planned, monkeypatch):
    """The exchanges between ranks, through NCCL and between compiled graphs. test_ddp.py has two ranks."""
    name = short(FLAT, "steps_per_epoch=10")
    plans = Dataset.find(FLAT).preprocessed / "nnUNetPlans.json"
    phantoms.edit_json(plans, lambda content: content["configurations"][name].update(batch_dice=True))
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    monkeypatch.setenv("MASTER_PORT", str(find_free_network_port()))
    run_ddp(0, str(FLAT), name, "all", "nnUNetTrainerRAMP", "nnUNetPlans", False, False, False, None, False, False, 1)
    folder = fold_folder(FLAT, name)
    assert np.isfinite(checkpoint_in(folder)["logging"]["train_losses"]).all()
    assert len(json.loads((folder / "validation" / "summary.json").read_text())["metric_per_case"]) == 10
