"""From a raw dataset to trained folds and their report."""

import io
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

from nnunet_ramp.adapter.base import RampTrainer
from nnunet_ramp.adapter.continuing import check_has_fold
from nnunet_ramp.adapter.folds import splits_of
from nnunet_ramp.arguments import as_list
from nnunet_ramp.errors import RampError
from nnunet_ramp.prediction.predictor import find_device
from nnunet_ramp.report.models.page import Report, write_report
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.folders import PREPROCESSED, RESULTS, VALIDATION, Dataset, root
from nnunet_ramp.storage.model.choice import DEFAULT_TRAINER
from nnunet_ramp.storage.model.predecessor import find_predecessor, reference_to
from nnunet_ramp.storage.model.trained_model import Model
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
    continue_from: Path | str | None = None,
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
        continue_from: An earlier model: its folder, that folder's name, or its configuration. Each fold then starts
            from the same fold of that model, and trains for a third of the steps, in a configuration of its own.

    Example:
        train(501, folds=0, small=True, device="cpu")
    """
    found, chosen = Dataset.find(dataset), find_device(device)
    for variable in (PREPROCESSED, RESULTS):
        root(variable)
    _check_trainer(trainer)
    with joined(chosen) as ranks:
        earlier = find_predecessor(found, continue_from, trainer) if continue_from else None
        wanted = ranks.first_only(lambda: _checked_folds(found, [str(fold) for fold in as_list(folds)], earlier))
        predecessor = reference_to(earlier, found) if earlier else None
        name = ranks.first_only(lambda: made_ready(found, plans, configuration, small, predecessor))
        for fold in wanted:
            _train_fold(found, (name, fold, trainer, plans), chosen, ranks, restart)
        report = ranks.first_only(lambda: write_report(found.name))
    return Training(found.model_folder(trainer, plans, name), tuple(wanted), report)


def _check_trainer(name: str) -> None:
    try:
        with redirect_stdout(io.StringIO()):
            kind = recursive_find_trainer_class_by_name(name)
    except RuntimeError:
        raise RampError(f"nnU-Net finds no trainer {name}.") from None
    if not issubclass(kind, RampTrainer):
        raise RampError(f"{name} is no trainer for partial labels. Use {DEFAULT_TRAINER}, or nnUNetv2_train.")


def _checked_folds(dataset: Dataset, folds: list[str], predecessor: Model | None) -> list[str]:
    splits = splits_of(OpenDataset.find(dataset))
    numbers = [str(number) for number in range(len(splits))]
    if unknown := [fold for fold in folds if fold not in (*numbers, "all")]:
        raise RampError(f"{dataset.name} has no fold {unknown[0]}. The choices are: {', '.join([*numbers, 'all'])}.")
    usual = [number for number, split in zip(numbers, splits, strict=True) if split["val"]]
    if predecessor:
        finished = [str(fold) for fold in predecessor.trained_folds()]
        usual = [number for number in usual if number in finished]
        for fold in folds or usual or ["all"]:
            check_has_fold(predecessor, fold)
    return list(dict.fromkeys(folds)) or usual or ["all"]


def _train_fold(
    dataset: Dataset, names: tuple[str, str, str, str], device: torch.device, ranks: Ranks, restart: bool
) -> None:
    configuration, fold, *trainer_and_plans = names
    number = fold if fold == "all" else int(fold)
    model = Model(dataset.model_folder(names[2], names[3], configuration))
    # A model from before an update is not resumed. The trainer gives it another name.
    restart = restart or ranks.first_only(lambda: Model.is_at(model.folder) and model.predates(dataset.dataset_json()))
    with redirect_stdout(io.StringIO()) as printed:
        trainer = get_trainer_from_args(dataset.name, configuration, number, *trainer_and_plans, not restart, device)
    # Before that, nnU-Net says that the trainer is "not found" among its own, which reads like a fault.
    print(*printed.getvalue().partition("Using device")[1:], sep="", end="")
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
