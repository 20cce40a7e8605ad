"""Where nnU-Net keeps a dataset. Importing this does not import torch."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nnunet_ramp.errors import RampError

RAW, PREPROCESSED, RESULTS = ROOTS = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")

VALIDATION = "validation"
"""In a fold: predictions of fully annotated cases, which stock commands may score, and the summary of all cases."""
PARTIAL_VALIDATION = "validation_partial"
"""In a fold: predictions of the other validation cases, out of the stock commands' sight."""
PREDICTIONS_FILE = "predictions.json"
"""In a folder that `predict` filled: its model, and the values of each structure."""
TRAINING_LOCK = ".training.lock"
"""In a fold: the file that a training holds a `filelock.FileLock` on for as long as it runs."""
VERSION_KEY = "ramp_version"
"""In `dataset.json`, and so in every model: 2 after the dataset's first update, and so on."""


def version_in(dataset_json: dict[str, Any]) -> int:
    return int(dataset_json.get(VERSION_KEY, 1))


def root(variable: str) -> Path:
    if not os.environ.get(variable):
        raise RampError(f"The environment variable {variable} is not set. Set it to a folder, as nnU-Net requires.")
    return Path(os.environ[variable])


def folders_with_id(dataset_id: int) -> list[Path]:
    """The raw, preprocessed and results folders that carry this id, whatever their name."""
    roots = [root(variable) for variable in ROOTS if os.environ.get(variable)]
    return [path for folder in roots for path in sorted(folder.glob(f"Dataset{dataset_id:03d}_*")) if path.is_dir()]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RampError(f"Cannot read {path}: {error}") from None


@dataclass(frozen=True)
class Dataset:
    """One dataset's three folders. They need not all exist."""

    name: str

    @classmethod
    def find(cls, dataset: "int | str | Dataset") -> Self:
        """By id (`501`) or by name (`Dataset501_Thorax`)."""
        if isinstance(dataset, Dataset):
            return cls(dataset.name)
        match = re.fullmatch(r"(\d+)|Dataset(\d+)_.*", str(dataset))
        if match is None:
            raise RampError(f"'{dataset}' is neither a dataset id such as 501 nor a name such as Dataset501_Thorax.")
        names = sorted({path.name for path in folders_with_id(int(match[1] or match[2]))})
        if match[2]:
            names = [name for name in names if name == dataset]
        if not names:
            raise RampError(f"There is no dataset {dataset} in {root(RAW)}, nor among preprocessed data or results.")
        if len(names) > 1:
            raise RampError(f"The id {dataset} belongs to several datasets: {', '.join(names)}. Renumber one of them.")
        return cls(names[0])

    @property
    def id(self) -> int:
        return int(self.name.removeprefix("Dataset").partition("_")[0])

    @property
    def raw(self) -> Path:
        return root(RAW) / self.name

    @property
    def preprocessed(self) -> Path:
        return root(PREPROCESSED) / self.name

    @property
    def results(self) -> Path:
        return root(RESULTS) / self.name

    @property
    def has_raw(self) -> bool:
        """False on a cluster that holds only the preprocessed data."""
        return bool(os.environ.get(RAW)) and (self.raw / "dataset.json").is_file()

    def dataset_json(self) -> dict[str, Any]:
        """The current `dataset.json`: the raw one where there is one."""
        return read_json((self.raw if self.has_raw else self.preprocessed) / "dataset.json")

    def model_folder(self, trainer: str, plans: str, configuration: str) -> Path:
        return self.results / f"{trainer}__{plans}__{configuration}"
