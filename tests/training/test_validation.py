import json

import numpy as np
import pytest
import torch
from PIL import Image

from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.training.data.batch import unpacked
from tests.support import phantoms, stock
from tests.training.trainers import FLAT, FULL, checkpoint_in, fold_folder, log_of, short, started, trainer_for


class Perfect(torch.nn.Module):
    """Reads the phantoms' labels off their intensities and sides."""

    def __init__(self, real):
        super().__init__()
        self.decoder = real.decoder

    def forward(self, images):
        side = torch.where(torch.arange(images.shape[-1]) < images.shape[-1] / 2, 2, 1)
        labels = torch.where(images[:, 0] > 0.8, side, 3 * (images[:, 0] < -0.95))
        logits = 20.0 * torch.nn.functional.one_hot(labels, 4).movedim(-1, 1)
        scales = range(len(self.decoder.seg_layers))
        return [logits[..., :: 2**n, :: 2**n] for n in scales] if self.decoder.deep_supervision else logits


def test_a_perfect_model_scores_one_and_its_predictions_are_not_masked(planned):
    trainer = started(FLAT, "_Marginal")
    trainer.network = Perfect(trainer.network)
    batches = [next(trainer.dataloader_val) for _ in range(6)]
    trainer.on_validation_epoch_end([trainer.validation_step(unshifted(batch)) for batch in batches])
    assert trainer.logger.get_value("dice_per_class_or_region", -1) == [1, 1, 1]
    trainer.perform_actual_validation()
    folder = fold_folder(FLAT, trainer.configuration_name, suffix="_Marginal")
    assert json.loads((folder / "validation" / "summary.json").read_text())["foreground_mean"]["Dice"] == 1
    assert "Mean Validation Dice:  1.0" in log_of(folder)
    # Only case 9 is fully annotated, and the last two are unlabelled.
    assert [path.stem for path in (folder / "validation").glob("*.png")] == ["case_009"]
    partial = sorted((folder / "validation_partial").iterdir())
    assert [path.stem for path in partial] == [f"case_00{number}" for number in range(9)]
    for path in partial:
        assert np.array_equal(Image.open(path), Image.open(Dataset.find(FLAT).raw / "labelsFull" / path.name))


def unshifted(batch):
    """Patches centred on a structure are shifted, and `Perfect` would take the wrong side: leave them out."""
    return batch | {name: batch[name][:4] for name in ("data", "codes")}


def test_an_epoch_with_nothing_to_score_does_not_freeze_the_best_checkpoint(planned):
    trainer = started(FLAT, "_Marginal")
    for epoch, hits in enumerate([0, 5, 0, 5]):
        trainer.current_epoch = epoch
        counts = torch.tensor([[hits, 0, 0], [0, 0, 0], [0, 0, 0]])
        trainer.on_validation_epoch_end([{"loss": torch.tensor(0.0), "counts": counts}])
    assert trainer.logger.get_value("ema_fg_dice", None) == pytest.approx([0, 0.1, 0.1, 0.19])


def test_model_labelled_structures_are_trained_on_and_never_scored(planned):
    dataset = Dataset.find(FLAT)
    phantoms.edit_json(
        dataset.raw / "dataset.json", lambda c: c["ramp"]["cases"]["case_009"].update(model_labelled=["bar"])
    )
    stock.plan_and_preprocess(FLAT)
    trainer = started(FLAT, "_Marginal")

    def views(loader):
        batches = [next(loader) for _ in range(10)]
        rows = [(batch, row) for batch in batches for row, key in enumerate(batch["keys"]) if key == "case_009"]
        targets = [unpacked(batch, trainer.device).target[row : row + 1] for batch, row in rows]
        return {(bool(target.known[0, 2].any()), bool(target.probabilities[0, 2].any())) for target in targets}

    assert views(trainer.dataloader_val) == {(False, False)}
    assert (True, True) in views(trainer.dataloader_train)


def test_validation_options_and_what_a_run_leaves_behind(planned):
    name = short(FLAT, "validation_steps=3")
    stock.train(FLAT, name, 0, "nnUNetTrainerRAMP_Full", export_validation_probabilities=True)
    folder = fold_folder(FLAT, name, 0, "_Full")
    validated = json.loads((Dataset.find(FLAT).preprocessed / "splits_final.json").read_text())[0]["val"]
    assert sorted(path.stem for path in folder.glob("validation*/*.npz")) == sorted(validated)
    stock.train(FLAT, name, 0, "nnUNetTrainerRAMP_Full", only_run_validation=True, val_with_best=True)
    assert sorted(path.stem for path in folder.glob("validation*/*.png")) == sorted(validated)
    assert not list(folder.glob("validation*/*.npz"))

    checkpoint = checkpoint_in(folder)
    curves = {key for key, values in checkpoint["logging"].items() if key.startswith("ramp/") and len(values) == 2}
    assert {"ramp/completion_gate", "ramp/consistency_gate", "ramp/noise_network", "ramp/discriminator"} <= curves
    assert (folder / "progress_terms.png").is_file()
    assert len(list((folder / "samples").glob("*.png"))) == 2
    assert checkpoint["inference_allowed_mirroring_axes"] is None
    assert "Mirroring: off, as these structures are one-sided: left_ball, right_ball" in log_of(folder)
    for path in (*folder.glob("*.pth"), folder / "debug.json", *folder.parent.glob("*.json")):
        assert b"case_00" not in path.read_bytes(), path


def test_mirroring_can_be_asked_for(planned):
    assert started(FULL, "", "mirroring=on").inference_allowed_mirroring_axes == (0, 1)


def test_the_length_comes_from_the_recipe(planned):
    trainer = trainer_for(FULL, "", "epochs=3", "steps_per_epoch=4", "validation_steps=5")
    assert (trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch) == (3, 4, 5)
