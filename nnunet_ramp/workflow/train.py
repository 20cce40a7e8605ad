"""From a raw dataset to trained folds and their report."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

from nnunet_ramp.adapter.base import RampTrainer
from nnunet_ramp.adapter.folds import splits_of
from nnunet_ramp.adapter.preflight import DEFAULT_TRAINER
from nnunet_ramp.arguments import as_list
from nnunet_ramp.errors import RampError
from nnunet_ramp.prediction.predictor import find_device
from nnunet_ramp.report.models.page import Report, write_report
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.folders import PREPROCESSED, RESULTS, VALIDATION, Dataset, root
from nnunet_ramp.workflow.planning import made_ready
from nnunet_ramp.workflow.ranks import Ranks, joined


@dataclass(frozen=True, repr=False)
class Training:
    """What `train` has left."""

    model: Path
    """nnU-Net's results folder of the model."""
    folds: tuple[str, ...]
    report: Report

    def __repr__(self) -> str:
        return f"<Training {self.model.name}: folds {', '.join(self.folds)}>"

    def __str__(self) -> str:
        return f"Trained folds: {', '.join(self.folds)}, in {self.model}\n{self.report}"


def train(
    dataset: int | str,
    configuration: str | None = None,
    folds: int | str | Iterable[int | str] = (),
    *,
    device: str | None = None,
    small: bool = False,
    trainer: str = DEFAULT_TRAINER,
    plans: str = "nnUNetPlans",
    restart: bool = False,
) -> Training:
    """Plan and preprocess where needed, train or resume each fold, and write the report, through nnU-Net's own code.

    A second call goes on where the first stopped. Under `torchrun`, all processes train each fold together.

    Args:
        dataset: Its id or name.
        configuration: By default `3d_fullres` for volumes, and `2d` for pictures.
        folds: Numbers, or `all` for one model on every case. By default, each fold of the dataset.
        device: `cuda`, `cpu` or `mps`. By default a GPU if there is one.
        small: Narrow the network and the batch for a CPU, in a configuration whose name ends in `_small`.
        restart: Train from the start. Earlier runs of these folds are moved aside and kept.

    Example:
        train(501, folds=0, small=True, device="cpu")
    """
    found, chosen = Dataset.find(dataset), find_device(device)
    for variable in (PREPROCESSED, RESULTS):
        root(variable)
    _check_trainer(trainer)
    with joined(chosen) as ranks:
        wanted = ranks.first_only(lambda: _checked_folds(found, [str(fold) for fold in as_list(folds)]))
        name = ranks.first_only(lambda: made_ready(found, plans, configuration, small))
        for fold in wanted:
            _train_fold(found, (name, fold, trainer, plans), chosen, ranks, restart)
        report = ranks.first_only(lambda: write_report(found.name))
    return Training(found.model_folder(trainer, plans, name), tuple(wanted), report)


def _check_trainer(name: str) -> None:
    try:
        kind = recursive_find_trainer_class_by_name(name)
    except RuntimeError:
        raise RampError(f"nnU-Net finds no trainer {name}.") from None
    if not issubclass(kind, RampTrainer):
        raise RampError(f"{name} is no trainer for partial labels. Use {DEFAULT_TRAINER}, or nnUNetv2_train.")


def _checked_folds(dataset: Dataset, folds: list[str]) -> list[str]:
    numbers = [str(number) for number in range(len(splits_of(OpenDataset.find(dataset))))]
    if unknown := [fold for fold in folds if fold not in (*numbers, "all")]:
        raise RampError(f"{dataset.name} has no fold {unknown[0]}. The choices are: {', '.join([*numbers, 'all'])}.")
    return list(dict.fromkeys(folds)) or numbers or ["all"]


def _train_fold(
    dataset: Dataset, names: tuple[str, str, str, str], device: torch.device, ranks: Ranks, restart: bool
) -> None:
    configuration, fold, *trainer_and_plans = names
    number = fold if fold == "all" else int(fold)
    trainer = get_trainer_from_args(dataset.name, configuration, number, *trainer_and_plans, not restart, device)
    if ranks.count > (samples := trainer.configuration_manager.batch_size):
        raise RampError(f"A batch of {configuration} has {samples} samples, too few for {ranks.count} processes.")
    folder = Path(trainer.output_folder)
    begun, trained, validated = ranks.first_only(
        lambda: [
            not restart and any(folder.glob(pattern))
            for pattern in ("checkpoint_*.pth", "checkpoint_final.pth", f"{VALIDATION}/summary.json")
        ]
    )
    # Also for a finished fold, since loading is what checks that it was trained on today's data and recipe.
    maybe_load_checkpoint(trainer, continue_training=begun, validation_only=False)
    torch.backends.cudnn.benchmark = True  # As `nnUNetv2_train` does.
    if not trained:
        trainer.run_training()
    if not (trained and validated):
        trainer.perform_actual_validation()
