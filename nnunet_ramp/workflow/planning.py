"""nnU-Net's planning and preprocessing, run only where their results are missing or out of date."""

import os
import re

import torch
from filelock import FileLock
from joblib import cpu_count
from nnunetv2.configuration import default_num_processes
from nnunetv2.experiment_planning import plan_and_preprocess_api as stock
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ramp.errors import RampError, suggestion
from nnunet_ramp.storage.dataset import freshness
from nnunet_ramp.storage.dataset.publish import check_not_training
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.storage.model.predecessor import find_predecessor
from nnunet_ramp.storage.model.trained_model import Model
from nnunet_ramp.training.configure import configure

PLANNERS = {"nnUNetPlans": "ExperimentPlanner"} | {
    f"nnUNetResEncUNet{size}Plans": f"nnUNetPlannerResEnc{size}" for size in ("M", "L", "XL")
}
_LOADERS = "nnUNet_n_proc_DA"
_MOST_3D_WORKERS = 4  # As in nnU-Net: each holds a whole case several times over.


def made_ready(
    dataset: Dataset, plans_name: str, configuration: str | None, small: bool, predecessor: str | None
) -> str:
    """Plan and preprocess as needed, and return the configuration's name."""
    dataset.preprocessed.mkdir(parents=True, exist_ok=True)
    # Folds are often started side by side. The first does the work, and the others wait and find it done.
    with FileLock(dataset.preprocessed / ".planning.lock"):
        path = dataset.preprocessed / f"{plans_name}.json"
        try:
            if not path.is_file():
                raise freshness.OutOfDate(f"{dataset.name} has no plans named {plans_name}.")
            freshness.check_description(dataset, plans_name)
        except freshness.OutOfDate as reason:
            _plan(dataset, plans_name, reason)
        available = PlansManager(str(path)).available_configurations
        model = find_predecessor(dataset, predecessor) if predecessor else None
        if model and not configuration:
            dimensions = len(PlansManager(model.plans()).get_configuration(model.configuration).patch_size)
            alike = "2d" if dimensions == 2 else None
            configuration = model.configuration if model.configuration in available else alike
        name = configuration or ("3d_fullres" if "3d_fullres" in available else "2d")
        if name not in available:
            raise RampError(f"{plans_name} has no configuration '{name}'. {suggestion(name, available)}")
        if small and not (model and "_small" in name):
            name = configure(dataset.name, f"{name}_small", name, small=True, plans=plans_name)[0]
        if model:
            heir = _name_of_heir(name, model, dataset)
            name = configure(dataset.name, heir, name, plans=plans_name, continue_from=predecessor)[0]
        plans = PlansManager(str(path))
        try:
            freshness.check_cases(dataset, OpenDataset.find(dataset).table, plans, plans.get_configuration(name))
        except freshness.OutOfDate as reason:
            _preprocess(dataset, plans, name, reason)
        return name


def _name_of_heir(base: str, model: Model, dataset: Dataset) -> str:
    """Such as `2d_from_v1`, and a generation later `2d_from_v2`. After another dataset's model, `2d_from_502`."""
    owner = Dataset(model.folder.parent.name)
    suffix = f"_from_v{model.version}" if owner == dataset else f"_from_{owner.id}"
    name = re.sub(r"_from_v?\d+$", "", base) + suffix
    return name + suffix if name == base else name


def _plan(dataset: Dataset, plans_name: str, reason: RampError) -> None:
    if not dataset.has_raw or plans_name not in PLANNERS:
        raise reason
    check_not_training(dataset.id)
    print(f"Planning {dataset.name}", flush=True)
    # A fingerprint that is there stays: `convert` has widened its CT window.
    stock.extract_fingerprint_dataset(dataset.id, num_processes=_workers(), clean=False, verbose=False)
    # The planner sets torch's threads to the number of loader workers, which may be 0, and leaves them so.
    loaders = get_allowed_n_proc_DA()
    os.environ[_LOADERS] = str(torch.get_num_threads())
    try:
        stock.plan_experiments([dataset.id], PLANNERS[plans_name])
    finally:
        os.environ[_LOADERS] = str(loaders)


def _preprocess(dataset: Dataset, plans: PlansManager, name: str, reason: RampError) -> None:
    if not dataset.has_raw:
        raise reason
    configuration = plans.get_configuration(name)
    if (dataset.preprocessed / configuration.data_identifier).exists():
        check_not_training(dataset.id)  # nnU-Net begins by deleting that folder.
    workers = _workers() if len(configuration.patch_size) == 2 else min(_workers(), _MOST_3D_WORKERS)
    stock.preprocess_dataset(dataset.id, plans.plans_name, [name], [workers])


def _workers() -> int:
    return min(default_num_processes, cpu_count())
