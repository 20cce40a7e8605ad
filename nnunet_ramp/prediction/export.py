"""A model for stock nnU-Net, with nothing in it but what prediction needs."""

import contextlib
import hashlib
import io
import json
import shlex
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from nnunet_ramp.annotation.table import MODEL_KEY, without_case_names
from nnunet_ramp.atomic import replacing
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.storage.model.choice import Choice, choose_models
from nnunet_ramp.storage.model.instructions import postprocessing_command, prediction_commands
from nnunet_ramp.storage.model.trained_model import EXPORT_PREFIX, FINAL_CHECKPOINT, Fold, Model

STOCK_TRAINER = "nnUNetTrainer"
# Lists of what goes in, because any other key may hold a case name, a path or free text.
DATASET_KEYS = (
    *("channel_names", "modality", "labels", "regions_class_order"),
    *("numTraining", "file_ending", "overwrite_image_reader_writer"),
)
PLANS_KEYS = (
    *("dataset_name", "original_median_spacing_after_transp", "original_median_shape_after_transp"),
    *("image_reader_writer", "transpose_forward", "transpose_backward", "experiment_planner_used", "label_manager"),
    "foreground_intensity_properties_per_channel",
)
CONFIGURATION_KEYS = (
    *("data_identifier", "preprocessor_name", "batch_size", "batch_dice", "patch_size", "spacing", "architecture"),
    *("median_image_size_in_voxels", "normalization_schemes", "use_mask_for_norm", "previous_stage"),
    *(f"resampling_fn_{kind}{part}" for kind in ("data", "seg", "probabilities") for part in ("", "_kwargs")),
)


@dataclass(frozen=True)
class Export:
    file: Path
    choice: Choice
    folders: tuple[str, ...]
    """Where the models will lie below `nnUNet_results`."""
    commands: tuple[str, ...]
    """Those that predict once the zip is installed."""


def export(
    dataset: int | str,
    output: Path | str,
    configurations: str | Sequence[str] = (),
    *,
    trainer: str | None = None,
    plans: str | None = None,
    folds: Sequence[Fold] = (),
    checkpoint: str = FINAL_CHECKPOINT,
    overwrite: bool = False,
) -> Export:
    """Write a zip for `nnUNetv2_install_pretrained_model_from_zip`, which then predicts without this package.

    Without configurations, this exports what `find_best` chose, or the only trained model. A cascade brings its first
    stage, and the choice of `find_best` its postprocessing. The plans are named after a hash of the checkpoints,
    because installing replaces a model of the same name without asking.
    """
    output = Path(output)
    if output.suffix.lower() != ".zip" or output.is_dir():
        raise RampError(f"The output is {output}. Expected the name of a file that ends in .zip.")
    if output.exists() and not overwrite:
        raise RampError(f"{output} exists. Choose another name, or pass --overwrite.")
    found = Dataset.find(dataset)
    configurations = [configurations] if isinstance(configurations, str) else configurations
    choice = choose_models(found, configurations, trainer, plans, folds, checkpoint)
    stages = choice.stages()
    for model in stages:
        _check_stock_network(model)
    output.parent.mkdir(parents=True, exist_ok=True)
    names = {model: _exported_name(model, choice) for model in stages}
    commands = prediction_commands(found.name, choice.models, choice.folds, names)
    with replacing(output) as scratch, zipfile.ZipFile(scratch, "w") as archive:

        def entry(model: Model, name: str) -> IO[bytes]:
            details = zipfile.ZipInfo(f"{found.name}/{names[model].name}/{name}")
            details.compress_type, details.external_attr = zipfile.ZIP_DEFLATED, 0o644 << 16
            return archive.open(details, "w", force_zip64=True)

        def add(model: Model, name: str, content: bytes) -> None:
            with entry(model, name) as file:
                file.write(content)

        for model in stages:
            exported_plans = _plans(model, names[model].plans_name) | {"dataset_name": found.name}
            dataset_json = _dataset_json(model)
            add(model, "plans.json", json.dumps(exported_plans, indent=2).encode())
            add(model, "dataset.json", json.dumps(dataset_json, indent=2).encode())
            for fold in tqdm(choice.folds, f"Exporting {model.configuration}", unit="fold", delay=1):
                with entry(model, f"fold_{fold}/{FINAL_CHECKPOINT}") as file:
                    _write_checkpoint(model, fold, checkpoint, exported_plans, dataset_json, file)
        first = choice.models[0]
        if choice.postprocessing is not None:
            add(first, "postprocessing.pkl", choice.postprocessing.read_bytes())
            folder = '"$nnUNet_results"/' + shlex.quote(f"{found.name}/{names[first].name}")
            commands.append(postprocessing_command(f"{folder}/postprocessing.pkl", f"{folder}/plans.json"))
        add(first, "inference_instructions.txt", "".join(f"{command}\n" for command in commands).encode())
    return Export(output, choice, tuple(f"{found.name}/{name.name}" for name in names.values()), tuple(commands))


def _check_stock_network(model: Model) -> None:
    """Weights that merely fit the stock network would load there, and could predict something else."""
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    try:
        with contextlib.redirect_stdout(io.StringIO()):
            trainer = recursive_find_trainer_class_by_name(model.trainer)
    except RuntimeError:
        raise RampError(f"nnU-Net finds no trainer {model.trainer}. Export where that is installed.") from None
    if trainer.build_network_architecture is not nnUNetTrainer.build_network_architecture:
        raise RampError(
            f"{model.trainer} builds a network of its own, which cannot run without it. Name another model."
        )


def _exported_name(model: Model, choice: Choice) -> Model:
    """Models of one trainer and plans share a plans name, as the stages of a cascade must."""
    digest = hashlib.sha256(f"{model.trainer}__{model.plans_name}".encode())
    for stage in choice.stages():
        if (stage.trainer, stage.plans_name) == (model.trainer, model.plans_name):
            for fold in choice.folds:
                with (stage.fold(fold) / choice.checkpoint).open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    return Model(Path(f"{STOCK_TRAINER}__{EXPORT_PREFIX}{digest.hexdigest()[:8]}__{model.configuration}"))


def _only(keys: Sequence[str], content: Mapping[str, Any]) -> dict[str, Any]:
    return {key: content[key] for key in keys if key in content}


def _dataset_json(model: Model) -> dict[str, Any]:
    content = without_case_names(model.dataset_json())
    # `prepare` reads new scans by this block.
    reading = {MODEL_KEY: _only(("format", "reading"), content[MODEL_KEY])} if MODEL_KEY in content else {}
    return _only(DATASET_KEYS, content) | reading


def _plans(model: Model, name: str) -> dict[str, Any]:
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    configurations = {
        stage.configuration: _only(
            CONFIGURATION_KEYS, PlansManager(stage.plans()).get_configuration(stage.configuration).configuration
        )
        for stage in model.stages()
    }
    return _only(PLANS_KEYS, model.plans()) | {"plans_name": name, "configurations": configurations}


def _write_checkpoint(
    model: Model, fold: Fold, name: str, plans: dict[str, Any], dataset_json: dict[str, Any], file: IO[bytes]
) -> None:
    import torch
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    stored = model.load_checkpoint(fold, name)
    manager = PlansManager(plans)
    configuration = manager.get_configuration(model.configuration)
    inputs = determine_num_input_channels(manager, configuration, dataset_json)
    outputs = manager.get_label_manager(dataset_json).num_segmentation_heads
    network = nnUNetTrainer.build_network_architecture(manager, configuration, inputs, outputs, True)
    try:
        network.load_state_dict(stored["network_weights"])
    except RuntimeError:
        raise RampError(
            f"The weights in {model.fold(fold) / name} do not fit the network that stock nnU-Net builds from the "
            "model's plans.json, so the configuration has changed since. Train this fold again."
        ) from None
    arguments = {"plans": plans, "configuration": model.configuration, "fold": fold, "dataset_json": dataset_json}
    checkpoint = {
        "network_weights": network.state_dict(),
        "trainer_name": STOCK_TRAINER,
        "init_args": arguments,
        "inference_allowed_mirroring_axes": stored.get("inference_allowed_mirroring_axes"),
    }
    torch.save(checkpoint, file)
