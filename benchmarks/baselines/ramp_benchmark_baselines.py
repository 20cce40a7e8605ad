"""nnU-Net's own trainer with our generic advantages, at the length and seed that the `ramp` block gives ours."""

from typing import Any

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ramp.networks.cpu_layout import cpu_has_bfloat16, laid_out_for_cpu
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset


class nnUNetTrainerBenchmarkOracle(nnUNetTrainer):
    """It does not mirror, since our trainers do not in any scenario. On a CPU it gets their layout and precision."""

    def initialize(self) -> None:
        if block := self.configuration_manager.configuration.get("ramp"):
            self.num_epochs = block["epochs"]
            self.num_iterations_per_epoch = block["steps_per_epoch"]
            self.num_val_iterations_per_epoch = block["validation_steps"]
            self.save_every = max(1, self.num_epochs // 20)
            torch.manual_seed(block["seed"])
            np.random.seed(block["seed"])
        super().initialize()
        if self.device.type == "cpu":
            forward = laid_out_for_cpu(self.network).forward

            def mixed(images: torch.Tensor) -> list[torch.Tensor]:
                with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16()):
                    return [logits.float().contiguous() for logits in forward(images)]

            self.network.forward = mixed

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        *others, _ = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        self.inference_allowed_mirroring_axes = None
        return (*others, None)


class nnUNetTrainerBenchmarkPartial(nnUNetTrainerBenchmarkOracle):
    def do_split(self) -> tuple[list[str], ...]:
        """Nobody would give stock nnU-Net the cases that have no labels at all."""
        cases = OpenDataset.find(self.plans_manager.dataset_name).table.cases
        return tuple([case for case in part if cases[case].annotated] for part in super().do_split())
