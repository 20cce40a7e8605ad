"""Short trainers on the planned phantoms."""

import hashlib
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args

from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.training.configure import configure

FLAT, SOLID, FULL = 1, 2, 3
SUFFIXES = ["", "_Vicinal", "_Adversarial", "_Marginal", "_MeanTeacher", "_ContourNoise", "_Full"]


class Killed(BaseException):
    pass


def short(dataset, *settings, base=None, name=None, plans="nnUNetPlans"):
    """Add a configuration of a few steps, and return its name."""
    values = {"epochs": 2, "steps_per_epoch": 2, "validation_steps": 1, "seed": 0, "bfloat16": "off"}
    values |= dict(setting.split("=") for setting in settings)
    name = name or "short" + hashlib.sha256(repr((values, base)).encode()).hexdigest()[:6]
    base = base or ("3d_fullres" if dataset == SOLID else "2d")
    configure(dataset, name, base, True, [f"{key}={value}" for key, value in values.items()], plans)
    return name


def trainer_for(dataset, suffix="", *settings, fold="all", device="cpu", **options):
    name = short(dataset, *settings, **options)
    return get_trainer_from_args(str(dataset), name, fold, "nnUNetTrainerRAMP" + suffix, device=torch.device(device))


def started(dataset, suffix="", *settings, **options):
    trainer = trainer_for(dataset, suffix, *settings, **options)
    trainer.initialize()
    trainer.dataloader_train, trainer.dataloader_val = trainer.get_dataloaders()
    trainer.save_every = 1000  # No pictures.
    return trainer


def stepped(trainer, steps=4):
    return [trainer.train_step(next(trainer.dataloader_train)) for _ in range(steps)]


def networks_of(trainer):
    return {"student": trainer.network} | {name: part.network for name, part in trainer.kit.saved.items()}


def weights_of(trainer):
    return {
        name: torch.cat([weights.detach().flatten() for weights in network.parameters()]).cpu()
        for name, network in networks_of(trainer).items()
    }


def fold_folder(dataset, name, fold="all", suffix="", plans="nnUNetPlans"):
    return Dataset.find(dataset).model_folder("nnUNetTrainerRAMP" + suffix, plans, name) / f"fold_{fold}"


def checkpoint_in(folder, which="final"):
    return torch.load(Path(folder) / f"checkpoint_{which}.pth", weights_only=False)


def log_of(folder):
    return "".join(path.read_text() for path in sorted(Path(folder).glob("training_log*")))
