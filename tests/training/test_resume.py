from pathlib import Path

import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_ramp.errors import RampError
from nnunet_ramp.recipe.overrides import overridden
from nnunet_ramp.recipe.settings import DEFAULT
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.trainers import nnUNetTrainerRAMP
from tests.support import phantoms, stock
from tests.training.trainers import (
    FLAT,
    SUFFIXES,
    Killed,
    checkpoint_in,
    fold_folder,
    log_of,
    short,
    started,
    stepped,
    trainer_for,
    weights_of,
)


def run_on(trainer, batches, stop_after=None):
    """Train on fixed batches, each in the step that it belongs to."""

    def in_order():
        while trainer.kit.steps_done != stop_after:
            yield batches[trainer.kit.steps_done]
        raise Killed

    trainer.get_dataloaders = lambda: (in_order(), iter(batches))
    trainer.run_training()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_resuming_equals_an_unbroken_run(planned, monkeypatch, suffix):
    monkeypatch.setattr("nnunet_ramp.adapter.base.progress_plots.plot_terms", lambda *_: None)
    monkeypatch.setattr("nnunet_ramp.adapter.base.progress_plots.draw_samples", lambda *_: None)
    loader = started(FLAT, suffix).dataloader_train
    batches = [next(loader) for _ in range(6)]
    unbroken = trainer_for(FLAT, suffix, "epochs=3", name="unbroken")
    run_on(unbroken, batches)
    with pytest.raises(Killed):
        run_on(trainer_for(FLAT, suffix, "epochs=3"), batches, stop_after=5)
    resumed = trainer_for(FLAT, suffix, "epochs=3")
    maybe_load_checkpoint(resumed, continue_training=True, validation_only=False)
    assert resumed.kit.steps_done == 4
    run_on(resumed, batches)
    for name, weights in weights_of(unbroken).items():
        assert torch.equal(weights, weights_of(resumed)[name]), name
    assert resumed.logger.get_value("ramp/marginal", None) == unbroken.logger.get_value("ramp/marginal", None)


def test_a_run_keeps_the_defaults_that_it_began_under(planned, monkeypatch):
    loader = started(FLAT).dataloader_train
    batches = [next(loader) for _ in range(6)]
    with monkeypatch.context() as release:
        teacher = {"decay": 0.99, "completion": {"weight": 0.4}, "consistency": {"distorted": False, "passes": 2}}
        earlier = {"muon": False, "rescue": False, "balance": False, "vicinal": True, "teacher": teacher}
        release.setattr(nnUNetTrainerRAMP, "recipe", overridden(DEFAULT, earlier))
        unbroken = trainer_for(FLAT, "", "epochs=3", name="unbroken")
        run_on(unbroken, batches)
        with pytest.raises(Killed):
            run_on(trainer_for(FLAT, "", "epochs=3"), batches, stop_after=3)
    # As version 0.1.0 wrote it.
    folder = fold_folder(FLAT, short(FLAT, "epochs=3"))
    checkpoint = checkpoint_in(folder, "latest")
    checkpoint["ramp"]["format"], recipe = 1, checkpoint["ramp"]["recipe"]
    del recipe["balance"], recipe["muon"], recipe["rescue"], recipe["bfloat16"]
    del recipe["teacher"]["consistency"]["distorted"]
    torch.save(checkpoint, folder / "checkpoint_latest.pth")

    def resumed():
        trainer = trainer_for(FLAT, "", "epochs=3")
        assert trainer.run.recipe.completion.weight != 0.4
        maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
        return trainer

    with pytest.raises(Killed):
        run_on(resumed(), batches, stop_after=5)
    run_on(again := resumed(), batches)
    assert torch.equal(weights_of(again)["student"], weights_of(unbroken)["student"])
    assert isinstance(again.optimizer, torch.optim.SGD)
    assert "keeps its own" in log_of(again.output_folder)


def test_a_run_in_format_2_keeps_its_rescue_from_the_first_step(planned):
    name = short(FLAT, "epochs=1")
    stock.train(FLAT, name)
    checkpoint = checkpoint_in(folder := fold_folder(FLAT, name, 0))
    checkpoint["ramp"]["format"] = 2
    del checkpoint["ramp"]["recipe"]["rescue"]["after"]
    torch.save(checkpoint, folder / "checkpoint_final.pth")
    trainer = trainer_for(FLAT, "", "epochs=1", fold=0)
    assert trainer.run.recipe.rescue.after > 0
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    assert trainer.kit.recipe.rescue.after == 0


def test_a_run_in_format_3_keeps_whole_kernels_and_a_teacher_in_every_step(planned, monkeypatch):
    loader = started(FLAT).dataloader_train
    batches = [next(loader) for _ in range(6)]

    monkeypatch.setattr(nnUNetTrainerRAMP, "recipe", overridden(DEFAULT, {"teacher": {"completion": {"every": 1}}}))
    run_on(unbroken := trainer_for(FLAT, "", "epochs=3", name="unbroken"), batches)
    with pytest.raises(Killed):
        run_on(trainer_for(FLAT, "", "epochs=3"), batches, stop_after=3)
    checkpoint = checkpoint_in(folder := fold_folder(FLAT, short(FLAT, "epochs=3")), "latest")
    checkpoint["ramp"]["format"], recipe = 3, checkpoint["ramp"]["recipe"]
    del recipe["muon"]["cpu_block"], recipe["teacher"]["completion"]["every"]
    torch.save(checkpoint, folder / "checkpoint_latest.pth")

    # Named, since `auto` gives 1 on a phantom with unlabelled cases.
    monkeypatch.setattr(nnUNetTrainerRAMP, "recipe", overridden(DEFAULT, {"teacher": {"completion": {"every": 2}}}))
    resumed = trainer_for(FLAT, "", "epochs=3")
    maybe_load_checkpoint(resumed, continue_training=True, validation_only=False)
    run_on(resumed, batches)
    assert torch.equal(weights_of(resumed)["student"], weights_of(unbroken)["student"])
    assert resumed.kit.recipe.muon.cpu_block >= 1000


def test_a_kill_while_saving_leaves_a_run_that_resumes(planned, monkeypatch):
    name, write = short(FLAT, "epochs=3"), Path.write_bytes

    def save_half(path, content):
        write(path, content)
        if path.suffix == ".pth" and torch.load(path, weights_only=False)["current_epoch"] == 2:
            write(path, content[:1000])
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(Path, "write_bytes", save_half)
        stock.train(FLAT, name)
    assert checkpoint_in(fold_folder(FLAT, name, 0), "latest")["current_epoch"] == 1
    stock.train(FLAT, name, continue_training=True)
    assert checkpoint_in(fold_folder(FLAT, name, 0))["ramp"]["kit"]["steps_done"] == 6


def test_starting_again_keeps_the_earlier_run_and_resuming_takes_the_new_one(planned):
    name = short(FLAT)
    stock.train(FLAT, name, "all")
    folder = fold_folder(FLAT, name)
    first = {path.name: path.read_bytes() for path in folder.glob("*.pth")}
    with pytest.raises(Killed):
        run_on(trainer_for(FLAT), [next(started(FLAT).dataloader_train)] * 4, stop_after=3)
    (earlier,) = (folder / "earlier").iterdir()
    assert {path.name: path.read_bytes() for path in earlier.glob("*.pth")} == first
    assert (earlier / "validation" / "summary.json").is_file()
    resumed = trainer_for(FLAT)
    maybe_load_checkpoint(resumed, continue_training=True, validation_only=False)
    assert resumed.current_epoch == 1


def test_resuming_refuses_another_recipe_or_other_cases(planned):
    name = short(FLAT, "epochs=1")
    stock.train(FLAT, name)
    folder = Dataset.find(FLAT).preprocessed
    phantoms.edit_json(
        folder / "nnUNetPlans.json", lambda plans: plans["configurations"][name]["ramp"].update(epochs=9)
    )
    with pytest.raises(RampError, match="epochs: was 1, is now 9"):
        stock.train(FLAT, name, continue_training=True)
    phantoms.edit_json(folder / "splits_final.json", lambda splits: splits.reverse())
    with pytest.raises(RampError, match="this fold's cases have changed"):
        stock.train(FLAT, name, only_run_validation=True)


def test_the_teacher_starts_from_pretrained_weights(planned, tmp_path):
    source = started(FLAT, "_Marginal", "seed=5")
    source.save_checkpoint(str(tmp_path / "pretrained.pth"))
    trainer = trainer_for(FLAT)
    maybe_load_checkpoint(trainer, False, False, str(tmp_path / "pretrained.pth"))
    trainer.dataloader_train, _ = trainer.get_dataloaders()
    stepped(trainer, 1)
    pairs = zip(trainer.kit.teacher.network.encoder.parameters(), source.network.encoder.parameters(), strict=True)
    assert all(torch.equal(*pair) for pair in pairs)


def test_our_part_of_a_checkpoint_holds_only_tensors_and_builtins(planned, tmp_path):
    trainer = started(FLAT, "_Full", "vicinal.alpha=inf")
    stepped(trainer)
    trainer.save_checkpoint(str(tmp_path / "checkpoint_final.pth"))
    torch.save(checkpoint_in(tmp_path)["ramp"], tmp_path / "ours.pth")
    state = torch.load(tmp_path / "ours.pth", weights_only=True)
    assert set(state["kit"]) == {"seed", "steps_done", "rescue", "completer", "teacher", "noise", "discriminator"}


def test_an_auxiliary_network_keeps_the_kind_of_optimiser_that_suits_the_device_it_resumes_on(planned):
    """A GPU's scaler hands a fused optimiser what a plain one refuses."""
    learner = started(FLAT, "_Adversarial").kit.saved["discriminator"]
    from_a_gpu = learner.state_dict()
    from_a_gpu["optimizer"]["param_groups"][0].update(fused=True, lr=0.5)
    learner.load_state_dict(from_a_gpu)
    assert [(group["fused"], group["lr"]) for group in learner.optimizer.param_groups] == [(False, 0.5)]
