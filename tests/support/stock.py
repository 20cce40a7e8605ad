"""The real nnU-Net, run in this process: its spawned workers would spend most of a test importing torch."""

import multiprocessing
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import pytest


@contextmanager
def serial_pools():
    """Make nnU-Net's process pools run their work on one thread."""
    import nnunetv2.utilities.utils

    real_context = multiprocessing.get_context

    def one_thread(*_, **__):
        return ThreadPool(1)

    def context(method=None):
        real = real_context(method)
        return SimpleNamespace(**{name: getattr(real, name) for name in dir(real)} | {"Pool": one_thread})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiprocessing, "get_context", context)
        patch.setattr(multiprocessing, "Pool", one_thread)
        patch.setattr(nnunetv2.utilities.utils, "Pool", one_thread)
        yield


def plan_and_preprocess(dataset_id, configurations=("2d",), planner="ExperimentPlanner", verify=False, clean=False):
    """`nnUNetv2_plan_and_preprocess`. Returns the plans' name."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor

    class QuickFingerprint(DatasetFingerprintExtractor):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            # Stock draws 100 million samples, however small the dataset.
            self.num_foreground_voxels_for_intensitystats = 200_000

    with serial_pools(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("nnUNet_n_proc_DA", "1")  # Planning crashes at 0.
        api.extract_fingerprint_dataset(dataset_id, QuickFingerprint, 1, verify, clean, verbose=False)
        plans = api.plan_experiments([dataset_id], planner)
        api.preprocess_dataset(dataset_id, plans, configurations, [1], show_progress_bar=False)
    return plans


def train(dataset_id, configuration, fold=0, trainer="nnUNetTrainerRAMP", **options):
    """`nnUNetv2_train`, with `run_training`'s options."""
    import torch
    from nnunetv2.run.run_training import run_training

    with serial_pools():
        run_training(str(dataset_id), configuration, fold, trainer, device=torch.device("cpu"), **options)


def predict(model_folder, folds, scans, output, save_probabilities=False):
    """`nnUNetv2_predict`."""
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model_folder), folds)
    with serial_pools():
        predictor.predict_from_files_sequential(str(scans), str(output), save_probabilities)
