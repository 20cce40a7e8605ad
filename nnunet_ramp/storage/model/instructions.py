"""The stock commands that predict with a model, a cascade or an ensemble."""

import shlex
from collections.abc import Mapping, Sequence

from nnunet_ramp.storage.model.trained_model import Fold, Model


def prediction_commands(
    dataset_name: str,
    models: Sequence[Model],
    folds: Sequence[Fold],
    renamed: Mapping[Model, Model] | None = None,
) -> list[str]:
    """From INPUT_FOLDER to OUTPUT_FOLDER. `renamed` gives the names that the models have where the commands run."""
    ensemble = len(models) > 1
    outputs = {
        model: f"OUTPUT_FOLDER_MODEL_{number}" if ensemble else "OUTPUT_FOLDER"
        for number, model in enumerate(models, 1)
    }
    commands: dict[Model, str] = {}
    for model in models:
        earlier: list[str] = []
        for stage in model.stages():
            output = outputs.setdefault(stage, f"OUTPUT_FOLDER_STAGE_{len(commands) + 1}")
            name = renamed[stage] if renamed else stage
            words = ["nnUNetv2_predict", "-d", dataset_name, "-i", "INPUT_FOLDER", "-o", output]
            words += ["-f", *map(str, folds), "-tr", name.trainer, "-c", name.configuration, "-p", name.plans_name]
            words += ["--save_probabilities"] if ensemble and stage in models else []
            commands[stage] = shlex.join(words + earlier)
            earlier = ["-prev_stage_predictions", output]
    joining = shlex.join(["nnUNetv2_ensemble", "-i", *(outputs[model] for model in models), "-o", "OUTPUT_FOLDER"])
    return [*commands.values(), *([joining] if ensemble else [])]


def postprocessing_command(steps: str, plans: str) -> str:
    """Both paths are already quoted for the shell."""
    return (
        f"nnUNetv2_apply_postprocessing -i OUTPUT_FOLDER -o OUTPUT_FOLDER_PP -pp_pkl_file {steps} -plans_json {plans}"
    )
