"""A model for stock nnU-Net, with nothing in it but what prediction needs."""

import hashlib
import json
import re
import shlex
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from nnunet_ramp.annotation.table import MODEL_KEY
from nnunet_ramp.arguments import as_list
from nnunet_ramp.atomic import replacing, scratch_folder
from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.formats.readers import PICTURES
from nnunet_ramp.prediction.intake import Intake
from nnunet_ramp.storage.dataset.profile import PROFILE_KEY
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.storage.model.choice import Choice, choose_models
from nnunet_ramp.storage.model.exported import INSTRUCTIONS_FILE, POSTPROCESSING_FILE, SETTINGS_FILE
from nnunet_ramp.storage.model.instructions import postprocessing_command, prediction_commands
from nnunet_ramp.storage.model.trained_model import EXPORT_PREFIX, FINAL_CHECKPOINT, Fold, Model

STOCK_TRAINER = "nnUNetTrainer"
_OUR_IMPORT = re.compile(r"^from nnunet_ramp\.([\w.]+) import ([\w, ]*)", re.MULTILINE)
_COPIES = "scan_reading"
_STOCK_NOTE = "Files that are like the training images may also go, unchecked, to nnU-Net's own commands:"
# Lists of what goes in, because any other key may hold a case name, a path or free text.
DATASET_KEYS = (
    *("channel_names", "modality", "labels", "regions_class_order"),
    *("numTraining", "file_ending", "overwrite_image_reader_writer", PROFILE_KEY),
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


@dataclass(frozen=True, repr=False)
class Export:
    """What `export` wrote. Printing it gives the commands for its recipient."""

    file: Path
    choice: Choice
    folders: tuple[str, ...]
    """Where the models will lie below `nnUNet_results`."""
    commands: tuple[str, ...]
    """Those that predict once the zip is installed."""
    stock_commands: tuple[str, ...]
    """nnU-Net's own, if its reader does all that the model's scans need. They check nothing."""

    def __repr__(self) -> str:
        return f"<Export {self.file.name}: {self.choice}>"

    def __str__(self) -> str:
        install = shlex.join(["nnUNetv2_install_pretrained_model_from_zip", str(self.file)])
        lines = [f"Wrote {self.file}: {self.choice}.", "Where only nnU-Net is, install it and predict with:"]
        lines += [f"  {command}" for command in (install, *self.commands)]
        if self.stock_commands:
            lines += [_STOCK_NOTE, *(f"  {command}" for command in self.stock_commands)]
        return "\n".join(lines)


def export(
    dataset: int | str,
    output: Path | str,
    configurations: str | Sequence[str] = (),
    *,
    trainer: str | None = None,
    plans: str | None = None,
    folds: Fold | Sequence[Fold] = (),
    checkpoint: str = FINAL_CHECKPOINT,
    overwrite: bool = False,
) -> Export:
    """Write a zip for `nnUNetv2_install_pretrained_model_from_zip`, which then predicts without this package.

    Without configurations, this exports what `find_best` chose, or the only trained model. A cascade brings its first
    stage, and the choice of `find_best` its postprocessing. The plans are named after a hash of the checkpoints,
    because installing replaces a model of the same name without asking.

    Example:
        print(export(501, "model.zip"))
    """
    output = Path(output)
    if output.suffix.lower() != ".zip" or output.is_dir():
        raise RampError(f"The output is {output}. Expected the name of a file that ends in .zip.")
    if output.exists() and not overwrite:
        raise RampError(f"{output} exists. Choose another name, or pass --overwrite.")
    found = Dataset.find(dataset)
    choice = choose_models(found, as_list(configurations), trainer, plans, as_list(folds), checkpoint)
    stages, first, intake = choice.stages(), choice.models[0], Intake.of(choice)
    for model in stages:
        _check_stock_network(model)
    names = {model: _exported_name(model, choice) for model in stages}
    home = '"$nnUNet_results"/' + shlex.quote(f"{found.name}/{names[first].name}")
    command = f"python {home}/predict.py INPUT_FOLDER OUTPUT_FOLDER" + " --orientation CODE" * intake.lacks_orientation
    stock = []
    if intake.layout.reorients or (intake.layout.reading.sides and intake.layout.ending in PICTURES):
        stock = prediction_commands(found.name, choice.models, choice.folds, names)
        if choice.postprocessing is not None:
            stock.append(postprocessing_command(f"{home}/{POSTPROCESSING_FILE}", f"{home}/plans.json"))
    with (
        scratch_folder(output) as folder,
        zipfile.ZipFile(folder / output.name, "w") as archive,
    ):

        def entry(model: Model, name: str) -> IO[bytes]:
            details = zipfile.ZipInfo(f"{found.name}/{names[model].name}/{name}")
            details.compress_type, details.external_attr = zipfile.ZIP_DEFLATED, 0o644 << 16
            return archive.open(details, "w", force_zip64=True)

        def add(model: Model, name: str, content: bytes) -> None:
            with entry(model, name) as file:
                file.write(content)

        for model in stages:
            exported_plans = _plans(model, names[model].plans_name) | {"dataset_name": found.name}
            dataset_json = _dataset_json(model, intake)
            add(model, "plans.json", json.dumps(exported_plans, indent=2).encode())
            add(model, "dataset.json", json.dumps(dataset_json, indent=2).encode())
            for fold in tqdm(choice.folds, f"Exporting {model.configuration}", unit="fold", delay=1):
                with entry(model, f"fold_{fold}/{FINAL_CHECKPOINT}") as file:
                    _write_checkpoint(model, fold, checkpoint, exported_plans, dataset_json, file)
        if choice.postprocessing is not None:
            add(first, POSTPROCESSING_FILE, choice.postprocessing.read_bytes())
        for name, source in _script().items():
            add(first, name, source.encode())
        add(first, SETTINGS_FILE, json.dumps(_settings(choice, names, intake), indent=2).encode())
        lines = [command, *(f"# {line}" for line in ([_STOCK_NOTE, *stock] if stock else ()))]
        add(first, INSTRUCTIONS_FILE, "".join(f"{line}\n" for line in lines).encode())
        archive.close()
        with replacing(output) as scratch:
            (folder / output.name).rename(scratch)
    folders = tuple(f"{found.name}/{name.name}" for name in names.values())
    return Export(output, choice, folders, (command,), tuple(stock))


def _script() -> dict[str, str]:
    """The source of `standalone`, and of the modules that it imports, under a package name of their own."""
    package = Path(__file__).parents[1]
    sources, waiting = {}, {"predict.py": package / "prediction/standalone.py"}
    while waiting:
        name, path = waiting.popitem()
        source = path.read_text(encoding="utf-8")
        sources[name] = source.replace("from nnunet_ramp.", f"from {_COPIES}.")
        for module, imported in _OUR_IMPORT.findall(source):
            place = module.replace(".", "/")
            for own in (f"{place}.py", *(f"{place}/{part.strip()}.py" for part in imported.split(","))):
                if (package / own).is_file() and own.islower() and f"{_COPIES}/{own}" not in sources:
                    waiting[f"{_COPIES}/{own}"] = package / own
    return dict(sorted(sources.items()))


def _settings(choice: Choice, names: Mapping[Model, Model], intake: Intake) -> dict[str, Any]:
    return {
        "models": [[names[stage].name for stage in model.stages()] for model in choice.models],
        "folds": choice.folds,
        "reading": intake.layout.reading.model_dump(mode="json"),
        "reader": intake.layout.reader,
        "reorients": intake.layout.reorients,
        "by_spacing": intake.layout.needs_spacing,
        "lacks_orientation": intake.lacks_orientation,
        "profile": intake.profile.model_dump(mode="json"),
    }


def _check_stock_network(model: Model) -> None:
    """Weights that merely fit the stock network would load there, and could predict something else."""
    from nnunet_ramp.prediction.inference.networks import own_network_builder

    if own_network_builder(model.trainer) is not None:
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


def _dataset_json(model: Model, intake: Intake) -> dict[str, Any]:
    reading = {"format": 1, "reading": intake.layout.reading.model_dump(mode="json")}
    return _only(DATASET_KEYS, model.dataset_json()) | {MODEL_KEY: reading}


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
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    from nnunet_ramp.prediction.inference.networks import planned_network

    stored, manager = model.load_checkpoint(fold, name), PlansManager(plans)
    network = planned_network(manager, manager.get_configuration(model.configuration), dataset_json)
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
