"""Two gloo ranks on the CPU, in place of nnU-Net's NCCL ranks on GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from torch import distributed

from nnunet_ramp.functional.marginal import DeepMarginalLoss
from nnunet_ramp.ingredients.context import batch_mean, over_ranks
from nnunet_ramp.storage.folders import Dataset
from tests.support import phantoms
from tests.support.targets import AB, target_of
from tests.training.trainers import FLAT, SOLID, checkpoint_in, fold_folder, short, weights_of


def gradients(samples, wrap=lambda network: network):
    """Of a batch with one labelled and one unlabelled sample, under per-sample and batch Dice."""
    found = []
    for batch_dice in (False, True):
        torch.manual_seed(0)
        network, images = torch.nn.Conv2d(1, 3, 1), torch.randn(2, 1, 4, 4)
        target = target_of(torch.randint(2, (2, 1, 4, 4)) * torch.tensor([1, 0]).view(2, 1, 1, 1), ["a", ""], AB)
        logits = (wrapped := wrap(network))(images[samples])
        loss = DeepMarginalLoss([1.0], batch_dice, rescue_weight=0.5, over_ranks=over_ranks)(
            [logits], [target[samples]]
        )
        (loss[0] + batch_mean(logits[:, :1].square(), images[samples] > 0.5)).backward()
        found.append(next(wrapped.parameters()).grad)
    return found


def train_as_rank(rank, folder):
    from nnunetv2.run.run_training import get_trainer_from_args

    distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    torch.save(gradients(slice(rank, rank + 1), torch.nn.parallel.DistributedDataParallel), f"{folder}/{rank}.pth")
    for dataset in (FLAT, SOLID):
        trainer = get_trainer_from_args(
            str(dataset), "ranks", "all", "nnUNetTrainerRAMP_Full", device=torch.device("cpu")
        )
        trainer.logger.plot_progress_png = lambda _: None
        trainer.run_training()
        torch.save((trainer.batch_size, weights_of(trainer)), f"{folder}/{dataset}-{rank}.pth")
        trainer.perform_actual_validation()
    distributed.destroy_process_group()


def test_all_networks_stay_in_step_and_the_gradient_is_that_of_one_device(planned, tmp_path):
    for dataset in (FLAT, SOLID):
        short(dataset, "steps_per_epoch=4", "teacher.consistency.passes=2", name="ranks")

        def unseeded_with_batch_dice(plans):
            del plans["configurations"]["ranks"]["ramp"]["seed"]
            plans["configurations"]["ranks"]["batch_dice"] = True

        phantoms.edit_json(Dataset.find(dataset).preprocessed / "nnUNetPlans.json", unseeded_with_batch_dice)
    root = Path(__file__).parents[2]
    ranks = [
        subprocess.Popen([sys.executable, "-m", "tests.training.test_ddp", str(rank), tmp_path], cwd=root)
        for rank in (0, 1)
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pth"), gradients(slice(2)))
    for dataset, batch_size in ((FLAT, 3), (SOLID, 1)):
        first, second = (torch.load(tmp_path / f"{dataset}-{rank}.pth") for rank in (0, 1))
        assert (first[0], second[0]) == (batch_size, batch_size)
        assert set(first[1]) == {"student", "teacher", "noise", "discriminator"}
        for name, weights in first[1].items():
            assert torch.equal(weights, second[1][name]), name
        folder = fold_folder(dataset, "ranks", suffix="_Full")
        assert checkpoint_in(folder)["ramp"]["kit"]["noise"]["optimizer"]["state"][0]["step"] == 8
        assert len(json.loads((folder / "validation" / "summary.json").read_text())["metric_per_case"]) == 10


if __name__ == "__main__":
    train_as_rank(int(sys.argv[1]), sys.argv[2])
