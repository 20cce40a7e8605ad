"""The networks of a model's folds, and their mean output on one tile."""

import contextlib
import io
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import Tensor, nn

from nnunet_ramp.errors import RampError
from nnunet_ramp.networks.cpu_layout import laid_out_for_cpu
from nnunet_ramp.storage.model.trained_model import Fold, Model

# These build the network that the plans describe. To find any other, nnU-Net imports all trainers, for many seconds.
_PLAIN_TRAINERS = frozenset({"nnUNetTrainer", "nnUNetTrainerRAMP"})
_FLIPPED_AT_ONCE = 8


def own_network_builder(trainer: str) -> Callable[..., nn.Module] | None:
    """The trainer's `build_network_architecture`, unless that is nnU-Net's."""
    if trainer in _PLAIN_TRAINERS:
        return None
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    try:
        with contextlib.redirect_stdout(io.StringIO()):
            builder = recursive_find_trainer_class_by_name(trainer).build_network_architecture
    except RuntimeError:
        raise RampError(f"nnU-Net finds no trainer {trainer}. Run this where that is installed.") from None
    return None if builder is nnUNetTrainer.build_network_architecture else builder


def planned_network(plans: Any, settings: Any, dataset_json: dict[str, Any]) -> nn.Module:
    """What stock nnU-Net builds from its managers, without the seconds that importing its trainer takes."""
    inputs = determine_num_input_channels(plans, settings, dataset_json)
    outputs = plans.get_label_manager(dataset_json).num_segmentation_heads
    arguments = settings.network_arch_init_kwargs, settings.network_arch_init_kwargs_req_import
    return get_network_from_plans(settings.network_arch_class_name, *arguments, inputs, outputs, False, False)


class Networks:
    """Tiles and outputs have three spatial axes. A 2D network's tile is one slice."""

    def __init__(self, model: Model, folds: Sequence[Fold], checkpoint: str, device: torch.device) -> None:
        self.plans, self.dataset_json, self.device = PlansManager(model.plans()), model.dataset_json(), device
        self.configuration = self.plans.get_configuration(model.configuration)
        self.labels = self.plans.get_label_manager(self.dataset_json)
        self.outputs: int = self.labels.num_segmentation_heads
        self.order: tuple[int, ...] = tuple(self.plans.transpose_forward)
        self.patch: tuple[int, ...] = (1, *self.configuration.patch_size)[-3:]
        self.folds: list[nn.Module] = []
        for fold in folds:
            stored = model.load_checkpoint(fold, checkpoint)
            network = self._build(stored["trainer_name"])
            try:
                network.load_state_dict(stored["network_weights"])
            except RuntimeError:
                raise RampError(
                    f"The weights in {model.fold(fold) / checkpoint} do not fit the network that the model's "
                    "plans.json describes, so the configuration has changed since. Train this fold again."
                ) from None
            self.folds.append(network.to(device).eval())
            mirrored = stored.get("inference_allowed_mirroring_axes") or ()
        axes = [axis - len(self.configuration.patch_size) for axis in mirrored]
        self.flips = [flip for count in range(len(axes) + 1) for flip in combinations(axes, count)]

    def _build(self, trainer: str) -> Any:
        settings = self.configuration
        if builder := own_network_builder(trainer):
            inputs = determine_num_input_channels(self.plans, settings, self.dataset_json)
            return builder(self.plans, settings, inputs, self.outputs, enable_deep_supervision=False)
        network = planned_network(self.plans, settings, self.dataset_json)
        return laid_out_for_cpu(network) if self.device.type == "cpu" else network

    def logits(self, tile: Tensor, watch: Callable[[Tensor], None]) -> Tensor:
        """The mean over folds and mirror images. `watch` is shown each fold's output on the tile as it lies."""
        total = None
        for network in self.folds:
            for flip in self.flips:
                output = self._run(network, tile.flip(flip))
                if not flip:
                    watch(output)
                if total is None:
                    total = output.float()
                else:
                    # With many structures, a flipped copy of the whole output would take a gigabyte.
                    for start in range(0, self.outputs, _FLIPPED_AT_ONCE):
                        total[start : start + _FLIPPED_AT_ONCE] += output[start : start + _FLIPPED_AT_ONCE].flip(flip)
                del output
        assert total is not None
        passes = len(self.folds) * len(self.flips)
        return total.div_(passes) if passes > 1 else total

    def _run(self, network: nn.Module, tile: Tensor) -> Tensor:
        with torch.autocast("cuda") if self.device.type == "cuda" else contextlib.nullcontext():
            if len(self.configuration.patch_size) == 2:
                return network(tile[None, :, 0])[0, :, None]
            return network(tile[None])[0]
