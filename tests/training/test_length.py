import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.variants.training_length.nnUNetTrainer_Xepochs import nnUNetTrainer_5epochs

from nnunet_ramp.recipe.length import chosen_length
from nnunet_ramp.storage.folders import Dataset, read_json
from nnunet_ramp.trainers import nnUNetTrainerRAMP, nnUNetTrainerRAMP_MeanTeacher
from tests.training.trainers import FLAT, Killed, log_of, short, trainer_for


@pytest.mark.parametrize(("batches", "epochs"), [(0.5, 10), (7.5, 30), (60, 240), (250, 1000), (10_000, 1000)])
def test_the_length_grows_with_the_data_up_to_nnunets(batches, epochs):
    assert chosen_length(batches, 250)[0] == epochs


def test_the_default_chooses_its_length_and_the_papers_trainers_keep_nnunets(planned):
    # Twelve cases of one patch each, in batches of six.
    trainer = trainer_for(FLAT, "", "epochs=auto", "steps_per_epoch=100")
    assert trainer.num_epochs == 25
    assert "Length: 2,500 steps, as the training cases fill 2.0 batches" in "\n".join(trainer.run.notes)
    assert trainer_of(nnUNetTrainerRAMP, "2d").num_epochs == 24  # The planned batch is two.
    assert trainer_of(nnUNetTrainerRAMP_MeanTeacher, "2d").num_epochs == 1000


class Shortened(nnUNetTrainerRAMP):
    def __init__(self, plans, configuration, fold, dataset_json, device):
        super().__init__(plans, configuration, fold, dataset_json, device)
        self.num_epochs = 5


class MixedInAfter(nnUNetTrainerRAMP, nnUNetTrainer_5epochs):
    pass


class MixedInBefore(nnUNetTrainer_5epochs, nnUNetTrainerRAMP):
    pass


def trainer_of(kind, configuration):
    dataset = Dataset.find(FLAT)
    plans = read_json(dataset.preprocessed / "nnUNetPlans.json") | {"continue_training": False}
    trainer = kind(plans, configuration, "all", read_json(dataset.preprocessed / "dataset.json"), torch.device("cpu"))
    trainer.draws = False
    return trainer


@pytest.mark.parametrize("kind", [Shortened, MixedInAfter, MixedInBefore])
def test_schedules_follow_a_subclasss_length_also_when_resumed(planned, kind):
    name = short(FLAT, "epochs=auto", "steps_per_epoch=1")
    first = trainer_of(kind, name)

    def until_the_third_epoch():
        if first.current_epoch == 3:
            raise Killed
        kind.on_epoch_start(first)

    first.on_epoch_start = until_the_third_epoch
    with pytest.raises(Killed):
        first.run_training()
    resumed = trainer_of(kind, name)
    maybe_load_checkpoint(resumed, continue_training=True, validation_only=False)
    assert resumed.kit.progress == 3 / 5
    resumed.run_training()
    assert (resumed.kit.steps_done, resumed.kit.progress) == (5, 1)
    assert resumed.logger.get_value("lrs", None) == pytest.approx([0.01, 0.008, 0.006, 0.004, 0.002])
    log = log_of(resumed.output_folder)
    assert "Length: 5 steps, as the trainer's class sets it" in log
    assert "5 of 5 epochs are done. Time left: about 0:00:00" in log
