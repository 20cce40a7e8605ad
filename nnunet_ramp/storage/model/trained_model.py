"""Trained models: their folds, checkpoints and cross-validation predictions."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Self

from nnunet_ramp.annotation.table import MODEL_KEY, identity_in
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.storage.dataset.reader import label_files
from nnunet_ramp.storage.folders import PARTIAL_VALIDATION, VALIDATION, Dataset, read_json, version_in
from nnunet_ramp.storage.inheritance import resolved

Fold = int | str
"""A number, or 'all'."""
FINAL_CHECKPOINT = "checkpoint_final.pth"
NOT_HELD_OUT = "not_held_out.txt"
"""In a fold: says why its validation scores are no estimate for new patients."""
EXPORT_PREFIX = "RAMPExport_"
"""Starts the plans name of every exported model."""


@dataclass(frozen=True)
class Model:
    """A folder `TRAINER__PLANS__CONFIGURATION`."""

    folder: Path

    @classmethod
    def is_at(cls, folder: Path) -> bool:
        return len(folder.name.split("__")) == 3 and (folder / "plans.json").is_file()

    @classmethod
    def all_of(cls, dataset: Dataset) -> list[Self]:
        return [cls(folder) for folder in sorted(dataset.results.glob("[!.]*")) if cls.is_at(folder)]

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def trainer(self) -> str:
        return self.name.split("__")[0]

    @property
    def plans_name(self) -> str:
        return self.name.split("__")[1]

    @property
    def configuration(self) -> str:
        return self.name.split("__")[2]

    @property
    def is_export(self) -> bool:
        return self.plans_name.startswith(EXPORT_PREFIX)

    @property
    def version(self) -> int:
        """That of the dataset when the model was trained."""
        return version_in(self.dataset_json())

    @property
    def lasting_name(self) -> str:
        """The name that it has once a model of a later version has taken its folder."""
        if self.is_export:
            return self.name
        return f"{self.trainer}__{self.plans()['plans_name']}_v{self.version}__{self.configuration}"

    def predates(self, dataset_json: dict[str, Any]) -> bool:
        """Whether the dataset has been updated since the model was trained."""
        return self.version < version_in(dataset_json)

    def doubts(self, folds: Sequence[Fold]) -> list[str]:
        """Why these folds' scores do not count as held out, if they were continued from an unknown model."""
        paths = (self.fold(fold) / NOT_HELD_OUT for fold in folds)
        return sorted({path.read_text(encoding="utf-8") for path in paths if path.is_file()})

    @property
    def heeded_table(self) -> bool:
        """False for a stock trainer's model, which takes every unannotated structure for background."""
        return MODEL_KEY in self.dataset_json()

    def stages(self) -> list["Model"]:
        """This model, after the earlier stages whose predictions it takes as input."""
        settings = resolved(self.plans()["configurations"], self.configuration)
        if (previous := settings.get("previous_stage")) is None:
            return [self]
        earlier = Model(self.folder.with_name(f"{self.trainer}__{self.plans_name}__{previous}"))
        if not Model.is_at(earlier.folder):
            raise RampError(f"The cascade {self.name} needs its first stage, and there is no {earlier.folder}.")
        return [*earlier.stages(), self]

    def plans(self) -> dict[str, Any]:
        return read_json(self.folder / "plans.json")

    def dataset_json(self) -> dict[str, Any]:
        return read_json(self.folder / "dataset.json")

    def fold(self, fold: Fold) -> Path:
        return self.folder / f"fold_{fold}"

    def _numbered_folds(self) -> list[int]:
        return sorted(int(path.name[5:]) for path in self.folder.iterdir() if re.fullmatch(r"fold_\d+", path.name))

    def validated_folds(self) -> list[int]:
        """The cross-validation folds whose validation has run to its end. Fold `all` is never one."""
        return [fold for fold in self._numbered_folds() if (self.fold(fold) / VALIDATION / "summary.json").is_file()]

    def trained_folds(self, checkpoint: str = FINAL_CHECKPOINT) -> list[Fold]:
        folds: list[Fold] = [*self._numbered_folds(), "all"]
        return [fold for fold in folds if (self.fold(fold) / checkpoint).is_file()]

    def load_checkpoint(self, fold: Fold, name: str = FINAL_CHECKPOINT) -> dict[str, Any]:
        import torch

        path = self.fold(fold) / name
        try:
            # As nnU-Net loads them: they hold NumPy numbers.
            return torch.load(path, map_location="cpu", weights_only=False)
        except (RuntimeError, EOFError, OSError, UnpicklingError) as error:
            raise RampError(f"Cannot read {path}, so restore it or train the fold again: {error}") from None

    def was_trained_on(self, dataset_json: dict[str, Any]) -> bool:
        """False if the labels or the annotation table have changed since training."""
        then = self.dataset_json()
        same_table = identity_in(then) in (None, identity_in(dataset_json))
        return then["labels"] == dataset_json["labels"] and same_table and not self.predates(dataset_json)

    def check_trained_on(self, dataset: Dataset, folds: Sequence[Fold] = ()) -> None:
        dataset_json = dataset.dataset_json()
        if self.predates(dataset_json):
            raise RampError(
                f"{self.folder} was trained before {dataset.name} was updated. It still predicts, but its "
                f"validation was on other data. Train its successor: {self.continuing_command()}"
            )
        now = identity_in(dataset_json)
        summaries = {fold: self.fold(fold) / VALIDATION / "summary.json" for fold in folds}
        then = {fold: read_json(path).get(MODEL_KEY) for fold, path in summaries.items() if path.is_file()}
        stale = [fold for fold, stamp in then.items() if stamp and stamp["table"] != now]
        if stale or not self.was_trained_on(dataset_json):
            raise RampError(
                f"{f'Fold {some_of(stale)} of ' if stale else ''}{self.folder} was trained on other data than "
                f"{dataset.name} holds now: the images, labels or annotation table differ. "
                "Train it again, or restore the dataset."
            )

    def continuing_command(self) -> str:
        return shlex.join(
            ["nnunet-ramp", "train", str(Dataset(self.folder.parent.name).id), "--continue-from", self.name]
        )

    def validation_command(self, fold: Fold) -> str:
        words = [self.plans()["dataset_name"], self.configuration, str(fold), "-tr", self.trainer]
        return shlex.join(["nnUNetv2_train", *words, "-p", self.plans_name, "--val", "--npz"])

    def fold_predictions(self, fold: Fold) -> dict[str, Path]:
        """The unmasked predictions of one fold's validation cases, be they fully or partly annotated."""
        folder, ending = self.fold(fold), self.dataset_json()["file_ending"]
        again = self.validation_command(fold)
        summary = folder / VALIDATION / "summary.json"
        if not summary.is_file():
            raise RampError(f"Fold {fold} of {self.name} has no finished validation. Train it, or run:\n  {again}")
        found: dict[str, Path] = {}
        for name in (VALIDATION, PARTIAL_VALIDATION):
            if (folder / name).is_dir():
                found |= label_files(folder / name, ending)
        # The summary says which files belong to the last validation. Its paths may come from another system.
        files = (re.split(r"[/\\]", entry["prediction_file"])[-1] for entry in read_json(summary)["metric_per_case"])
        cases = [name.removesuffix(ending) for name in files]
        if lost := [case for case in cases if case not in found]:
            raise RampError(f"{folder} has lost the predictions of {some_of(lost)}. Make them again with:\n  {again}")
        return {case: found[case] for case in cases}

    def cross_validation_predictions(self, folds: Sequence[int] | None = None) -> dict[str, Path]:
        """Each case's prediction by the fold that did not train on it, over `folds` or all that are validated."""
        folds = self.validated_folds() if folds is None else folds
        if not folds:
            raise RampError(
                f"{self.name} has no fold with a finished validation. Train fold 0 or another numbered fold: "
                "fold 'all' is validated on its own training cases."
            )
        gathered: dict[str, Path] = {}
        for fold in folds:
            predictions = self.fold_predictions(fold)
            if twice := sorted(gathered.keys() & predictions.keys()):
                raise RampError(
                    f"More than one fold of {self.name} validated {some_of(twice)}, so the folds come from different "
                    "splits. Train them on one splits_final.json, or name folds that belong together."
                )
            gathered |= predictions
        return dict(sorted(gathered.items()))
