"""nnU-Net's own trainer, at the length and seed that the configuration's `ramp` block gives ours."""

from typing import Any

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset


class nnUNetTrainerBenchmarkStock(nnUNetTrainer):
    def initialize(self) -> None:
        block = self.configuration_manager.configuration["ramp"]
        self.num_epochs = block["epochs"]
        self.num_iterations_per_epoch = block["steps_per_epoch"]
        self.num_val_iterations_per_epoch = block["validation_steps"]
        self.save_every = max(1, self.num_epochs // 20)
        torch.manual_seed(block["seed"])
        np.random.seed(block["seed"])
        super().initialize()

    def do_split(self) -> tuple[list[str], ...]:
        """Nobody would give stock nnU-Net the cases that have no labels at all."""
        cases = OpenDataset.find(self.plans_manager.dataset_name).table.cases
        return tuple([case for case in part if cases[case].annotated] for part in super().do_split())


class nnUNetTrainerBenchmarkOracle(nnUNetTrainerBenchmarkStock):
    """Without mirroring. It is trained on the same images with every label."""

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        *others, _ = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        self.inference_allowed_mirroring_axes = None
        return (*others, None)
