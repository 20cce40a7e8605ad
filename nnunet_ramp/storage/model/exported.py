"""Exported models, in their zip or installed, as a choice to predict with."""

import hashlib
import shlex
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.storage.folders import Dataset, read_json
from nnunet_ramp.storage.model.choice import Choice, choose_models, parse_fold
from nnunet_ramp.storage.model.trained_model import FINAL_CHECKPOINT, Fold, Model

INSTRUCTIONS_FILE = "inference_instructions.txt"
SETTINGS_FILE = "predict.json"
POSTPROCESSING_FILE = "postprocessing.pkl"
_LARGEST = 100 * 2**30


@contextmanager
def opened_choice(
    model: int | str | Path,
    configurations: Sequence[str],
    trainer: str | None,
    plans: str | None,
    folds: Sequence[Fold],
    checkpoint: str,
) -> Iterator[Choice]:
    """The models of a zip, which is unpacked for the block; of a dataset; or else its one installed export."""
    if str(model).lower().endswith(".zip"):
        if configurations or trainer or plans or checkpoint != FINAL_CHECKPOINT:
            raise RampError("An exported model has made its choice. Leave out -c, -tr, -p and -chk.")
        with tempfile.TemporaryDirectory(prefix="nnunet-ramp-") as folder:
            _unpack(Path(str(model)).expanduser(), Path(folder))
            if len(found := list(Path(folder).glob(f"*/*/{INSTRUCTIONS_FILE}"))) != 1:
                raise RampError(
                    f"{model} is not from `nnunet-ramp export`. Install it with "
                    "nnUNetv2_install_pretrained_model_from_zip, and name its dataset's id."
                )
            yield _exported_choice(found[0].parent, folds)
        return
    dataset = Dataset.find(str(model))
    models = Model.all_of(dataset)
    exports = [own for own in models if own.is_export and (own.folder / INSTRUCTIONS_FILE).is_file()]
    if (named := [own for own in exports if own.plans_name == plans]) or (exports and all(m.is_export for m in models)):
        if len(exports := named or exports) > 1:
            listing = some_of(f"-p {own.plans_name}" for own in exports)
            raise RampError(f"Several exports of {dataset.name} are installed. Name the zip, or one of: {listing}.")
        yield _exported_choice(exports[0].folder, folds)
    else:
        yield choose_models(dataset, configurations, trainer, plans, folds, checkpoint)


def weights_digest(choice: Choice) -> str:
    """Changes with the weights or the postprocessing. A checkpoint is a zip, whose own checksums spare reading it."""
    digest = hashlib.sha256(choice.postprocessing.read_bytes() if choice.postprocessing else b"")
    for path in (model.fold(fold) / choice.checkpoint for model in choice.stages() for fold in choice.folds):
        try:
            with zipfile.ZipFile(path) as archive:
                digest.update(repr([entry.CRC for entry in archive.infolist()]).encode())
        except zipfile.BadZipFile:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _unpack(path: Path, folder: Path) -> None:
    if not path.is_file():
        raise RampError(f"There is no file {path}. Check the path.")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _LARGEST:
                raise RampError(f"{path} holds more than the limit of {_LARGEST // 2**30} GB, and is no model.")
            archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise RampError(f"Cannot unpack {path}: {error}. Copy it again.") from None


def _exported_choice(first: Path, folds: Sequence[Fold]) -> Choice:
    """`first` is the folder of the export's first model."""
    if (first / SETTINGS_FILE).is_file():
        settings = read_json(first / SETTINGS_FILE)
        names, held = [stages[-1] for stages in settings["models"]], settings["folds"]
    else:
        names, held = _from_commands((first / INSTRUCTIONS_FILE).read_text(encoding="utf-8"))
    steps = first / POSTPROCESSING_FILE
    models = tuple(Model(first.with_name(name)) for name in names)
    choice = Choice(models, tuple(map(parse_fold, held)), steps if steps.is_file() else None)
    folds = tuple(dict.fromkeys(map(parse_fold, folds)))
    if lacking := [fold for fold in folds if fold not in choice.folds]:
        raise RampError(f"The export has no fold {some_of(lacking)}. It has {some_of(choice.folds)}.")
    return choice if set(folds) in (set(), set(choice.folds)) else replace(choice, folds=folds, postprocessing=None)


def _from_commands(instructions: str) -> tuple[list[str], list[str]]:
    """The models and folds of an export of version 0.2.1, which only its commands tell."""
    commands = [shlex.split(line) for line in instructions.splitlines() if line.startswith("nnUNetv2_predict ")]
    if not commands:
        raise RampError("The model's instructions hold no command to predict with. Export it again.")
    members = [words for words in commands if "--save_probabilities" in words] or commands[-1:]
    names = ["__".join(words[words.index(option) + 1] for option in ("-tr", "-p", "-c")) for words in members]
    return names, members[0][members[0].index("-f") + 1 : members[0].index("-tr")]
