"""The files in which `find_best` leaves its choice."""

import math
import pickle
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnunet_ramp.atomic import write_json, write_text
from nnunet_ramp.selection.postprocessing import (
    keep_largest,
)
from nnunet_ramp.selection.ranking import Candidate, Selection
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.storage.model.choice import (
    validation_digest,
)
from nnunet_ramp.storage.model.trained_model import Model


def write_choice(selection: Selection, folder: Path) -> None:
    models, steps = selection.best.models, selection.steps
    for name in ("plans.json", "dataset.json"):
        shutil.copyfile(models[0].folder / name, folder / name)
    content = ([keep_largest] * len(steps), [step.arguments for step in steps])
    (folder / "postprocessing.pkl").write_bytes(pickle.dumps(content, protocol=4))

    def scores(each: Candidate) -> dict[str, Any]:
        structures = {name: None if math.isnan(dice) else dice for name, dice in each.structures.items()}
        return {"models": [model.name for model in each.models], "dice": each.dice.mean, "structures": structures}

    choice = {
        "models": [model.name for model in models],
        "folds": selection.folds,
        "validation": validation_digest(models, selection.folds),
        "steps": [step.arguments for step in steps],
        "decisions": [{"step": d.step.name, "adopted": d.adopted, "reason": d.reason} for d in selection.decisions],
        "postprocessed": scores(selection.postprocessed),
        "candidates": [scores(each) for each in selection.candidates],
        "notes": selection.notes,
    }
    write_json(folder / "choice.json", choice)


def write_instructions(dataset: Dataset, selection: Selection, models: Sequence[Model], ensembles: bool) -> None:
    """The two files that stock writes, in its layout, for scripts that read them."""

    def identifier(each: Candidate) -> str:
        names = [model.name for model in each.models]
        return names[0] if len(names) == 1 else "___".join(["ensemble", *names, "_".join(map(str, selection.folds))])

    def parts(model: Model, plans_key: str) -> dict[str, str]:
        return {"configuration": model.configuration, "trainer": model.trainer, plans_key: model.plans_name}

    information = {
        "folds": selection.folds,
        "dataset_name_or_id": dataset.name,
        "considered_models": [parts(model, "plans") for model in models],
        "ensembling_allowed": ensembles,
        "all_results": {identifier(each): each.dice.mean for each in selection.candidates},
        "best_model_or_ensemble": {
            "result_on_crossval_pre_pp": selection.best.dice.mean,
            "result_on_crossval_post_pp": selection.postprocessed.dice.mean,
            "postprocessing_file": str(selection.folder.absolute() / "postprocessing.pkl"),
            "some_plans_file": str(selection.folder.absolute() / "plans.json"),
            "selected_model_or_models": [parts(model, "plans_identifier") for model in selection.best.models],
        },
    }
    write_json(dataset.results / "inference_information.json", information)
    write_text(dataset.results / "inference_instructions.txt", "".join(f"{line}\n" for line in selection.commands))
