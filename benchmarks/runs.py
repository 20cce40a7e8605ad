"""One run of the accuracy benchmark: convert, plan, train, predict and score, each skipped if it is done."""

import hashlib
import json
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

from benchmarks import datasets
from benchmarks.scenarios import SCENARIOS, Scenario
from nnunet_ramp import trainers
from nnunet_ramp.evaluation.evaluate import evaluate
from nnunet_ramp.networks.cpu_layout import cpu_has_bfloat16, laid_out_for_cpu
from nnunet_ramp.recipe.overrides import overridden, parse_settings
from nnunet_ramp.recipe.settings import Recipe
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.training.configure import configure

_PARTIAL, _EVERY_LABEL, SCORED = 1, 2, {"test": 3, "tuning": 4}
_BASELINES = {"stock": "nnUNetTrainerBenchmarkPartial", "oracle": "nnUNetTrainerBenchmarkOracle"}


@dataclass(frozen=True)
class Run:
    scenario_name: str
    seed: int
    method: str
    """A baseline or a trainer's short name, then any settings: `RAMP vicinal=off`.

    The word `wide` keeps the planned network. `ceiling` is the default trainer on the oracle's labels.
    """
    data: Path
    work: Path
    full_size: bool = False

    @property
    def scenario(self) -> Scenario:
        scenario = SCENARIOS[self.scenario_name]
        return replace(scenario, reduced=None) if self.full_size else scenario

    @property
    def folder(self) -> Path:
        return self.work / f"{self.scenario_name}-{self.seed}{'-full-size' * self.full_size}"

    @property
    def trainer(self) -> str:
        name = self.method.split()[0]
        return _BASELINES.get(name, "nnUNetTrainerRAMP" + ("" if name in ("RAMP", "ceiling") else f"_{name}"))

    @property
    def narrow(self) -> bool:
        return not self.full_size and "wide" not in self.method.split()

    @property
    def dataset_id(self) -> int:
        return _EVERY_LABEL if self.method.split()[0] in ("oracle", "ceiling") else _PARTIAL

    @property
    def settings(self) -> list[str]:
        length = (1000, 250, 50) if self.full_size else (10, 100, 1)
        values = dict(zip(("epochs", "steps_per_epoch", "validation_steps"), map(str, length), strict=True))
        values |= dict(word.split("=") for word in self.method.split() if "=" in word)
        return [f"{key}={value}" for key, value in (values | {"seed": str(self.seed)}).items()]

    @property
    def configuration(self) -> str:
        """Named after all that is trained, so that a changed default is never served an older result."""
        recipe = getattr(trainers, self.trainer).recipe if hasattr(trainers, self.trainer) else Recipe()
        described = overridden(recipe, parse_settings(self.settings)).model_dump(exclude_none=True)
        described.pop("bfloat16", None)
        digest = hashlib.sha256(json.dumps([described, self.narrow], sort_keys=True).encode())
        return f"run_{digest.hexdigest()[:10]}"

    @property
    def name(self) -> str:
        return f"{self.folder.name}/{self.dataset_id}-{self.trainer}-{self.configuration}"

    def execute(self, split: str) -> dict[str, Any]:
        """The scores. Needs a process of its own: it sets nnU-Net's variables."""
        datasets.use_folders(self.folder)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        with FileLock(self.folder / "preparing.lock"):
            self._prepare(split)
        if device.type == "cpu":
            os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
        model = Dataset.find(self.dataset_id).model_folder(self.trainer, "nnUNetPlans", self.configuration)
        if not (timed := model / "seconds.json").is_file():
            timed.write_text(json.dumps(self._train(device)))
        return self._score(model, split, device) | {"seconds": json.loads(timed.read_text())}

    def _prepare(self, split: str) -> None:
        scenario, sources, dataset_id = self.scenario, self.folder / "sources", self.dataset_id
        if not (done := sources / f"{dataset_id}.done").exists():
            folder = sources / str(dataset_id)
            datasets.build_training_set(scenario, self.data, self.seed, folder, dataset_id, dataset_id == _EVERY_LABEL)
            done.touch()
        if not (done := sources / f"{split}.done").exists():
            scans = scenario.scored_scans(self.data, self.seed, split)
            datasets.build_scored_set(scenario, scans, self.data, sources / split, SCORED[split])
            done.touch()
        if not any(Dataset.find(dataset_id).results.glob(f"*__{self.configuration}/*/*.pth")):
            configure(dataset_id, self.configuration, scenario.configuration, self.narrow, self.settings)
            if scenario.batch:
                datasets.edit_plans(dataset_id, self.configuration, batch_size=scenario.batch)

    def _train(self, device: torch.device) -> float:
        """`nnUNetv2_train ... all --c`, less its plots and its closing validation on the training cases.

        Returns the seconds that it took with loading, on a CPU those of its one core. For a resumed run, they are
        the sum of nnU-Net's own times for the epochs.
        """
        trainer = get_trainer_from_args(str(self.dataset_id), self.configuration, "all", self.trainer, device=device)
        trainer.logger.plot_progress_png = lambda folder: None
        trainer.draws = False
        maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
        torch.backends.cudnn.benchmark = True
        clock, resumed = time.process_time if device.type == "cpu" else time.perf_counter, trainer.current_epoch > 0
        start = clock()
        trainer.run_training()
        starts, ends = (trainer.logger.get_value(f"epoch_{edge}_timestamps", None) for edge in ("start", "end"))
        return round(sum(ends) - sum(starts) if resumed else clock() - start, 1)

    def _score(self, model: Path, split: str, device: torch.device) -> dict[str, Any]:
        scored = Dataset.find(SCORED[split])
        cases = OpenDataset.find(scored).files
        output = self.work / f"{self.name}-{split}"
        predictor = nnUNetPredictor(device=device, allow_tqdm=False)
        predictor.initialize_from_trained_model_folder(str(model), ["all"])
        if device.type == "cpu":
            laid_out_for_cpu(predictor.network)
        output.mkdir(parents=True, exist_ok=True)
        images = [list(map(str, files.images)) for files in cases.values()]
        predictor.predict_from_files_sequential(images, [str(output / case) for case in cases])
        predictions = {case: output / files.label.name for case, files in cases.items()}
        result = evaluate(scored, predictions, distances=len(self.scenario.structures) == 1, voxels=True)
        metric = self.scenario.metric
        return {
            "score": getattr(result.overall, metric).mean,
            "metrics": {name: getattr(result.overall, name).mean for name in ("dice", "iou", "hd95", "asd")},
            "structures": {name: getattr(group, metric).mean for name, group in result.structures.items()},
            "device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
            "bfloat16": device.type == "cpu" and cpu_has_bfloat16(),
        }
