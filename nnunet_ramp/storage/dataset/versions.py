"""Putting a raw dataset's next version in its place. At any moment, one of the two is whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnunet_ramp.atomic import scratch_folder, write_json
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.dataset.ct_window import FINGERPRINT_FILE
from nnunet_ramp.storage.dataset.history import History
from nnunet_ramp.storage.dataset.publish import REPLACED, check_not_training, time_stamp
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.dataset.splits import SPLITS_FILE
from nnunet_ramp.storage.folders import PREPROCESSED, RAW, RESULTS, Dataset, read_json, root
from nnunet_ramp.storage.inheritance import resolved
from nnunet_ramp.storage.model.succession import keep_under_lasting_name
from nnunet_ramp.storage.model.trained_model import Model

_OUTGOING = ".outgoing-"


def link_or_copy(source: Path | str, destination: Path | str) -> None:
    try:
        os.link(os.path.realpath(source), destination)
    except OSError:
        shutil.copy2(source, destination)


@contextmanager
def staged_update(dataset_id: int) -> Iterator[tuple[OpenDataset, Path]]:
    """Yield the dataset, and a folder with an empty `imagesTr` and `labelsTr` that `publish_update` may take."""
    try:
        with scratch_folder(root(RAW) / f"Dataset{dataset_id:03d}") as folder:
            for outgoing in root(RAW).glob(f"{_OUTGOING}Dataset{dataset_id:03d}_*"):
                _settle(outgoing, time_stamp())
            opened = OpenDataset.find_raw(dataset_id)
            for part in ("imagesTr", "labelsTr"):
                (folder / part).mkdir()
            yield opened, folder
    except OSError as error:
        raise RampError(
            f"Cannot update dataset {dataset_id}: {error}. Check space and rights, and try again."
        ) from error


def publish_update(old: OpenDataset, staging: Path, history: History, dropped: tuple[str, ...] = ()) -> Path:
    """Make the staged folder the raw dataset, and return where the old one lies now.

    Whatever else the old folder holds comes along, but for the `dropped` files. Plans stay, and preprocessed cases go.
    """
    dataset, stamp = old.dataset, time_stamp()
    check_not_training(dataset.id)
    ours = {*os.listdir(staging), FINGERPRINT_FILE, *dropped}
    shutil.copytree(
        old.folder,
        staging,
        symlinks=True,
        ignore=lambda folder, _: ours if Path(folder) == old.folder else (),
        copy_function=link_or_copy,
        dirs_exist_ok=True,
    )
    prepared = bool(os.environ.get(PREPROCESSED))
    if prepared and root(PREPROCESSED) != root(RAW) and (splits := dataset.preprocessed / SPLITS_FILE).is_file():
        # These would outrank the new raw splits. Once the old dataset holds them itself, it loses nothing with them.
        write_json(old.folder / SPLITS_FILE, old.splits)
        splits.unlink()
    outgoing = old.folder.with_name(_OUTGOING + dataset.name)
    try:
        old.folder.rename(outgoing)
        staging.rename(old.folder)
    finally:
        aside = _settle(outgoing, stamp)
    if os.environ.get(RESULTS):
        # Our trainers make way for a successor when it starts. Others would resume the model, or overwrite it.
        for model in Model.all_of(dataset):
            if not (model.heeded_table or model.is_export):
                keep_under_lasting_name(model)
    if prepared:
        _clear_preprocessed(dataset, history)
    return aside


def _settle(outgoing: Path, stamp: str) -> Path:
    """Put the outgoing version back if no other has taken its place, and else aside."""
    place = outgoing.with_name(outgoing.name.removeprefix(_OUTGOING))
    if outgoing.exists():
        place = place.parent / REPLACED / stamp / place.name if place.exists() else place
        place.parent.mkdir(parents=True, exist_ok=True)
        outgoing.rename(place)
    return place


def _clear_preprocessed(dataset: Dataset, history: History) -> None:
    """The old `dataset.json` stays there, by which training knows that planning is due."""
    folder = dataset.preprocessed
    folder.mkdir(parents=True, exist_ok=True)
    if root(PREPROCESSED) != root(RAW):
        (folder / FINGERPRINT_FILE).unlink(missing_ok=True)
        if (dataset.raw / FINGERPRINT_FILE).is_file():
            shutil.move(dataset.raw / FINGERPRINT_FILE, folder)
        shutil.copyfile(dataset.raw / SPLITS_FILE, folder / SPLITS_FILE)
        history.write(folder, with_ties=False)
    derived = {"gt_segmentations"}
    for path in folder.glob("*.json"):
        if isinstance(plans := read_json(path), dict) and "configurations" in plans:
            derived |= {own.get("data_identifier") for own in plans["configurations"].values()}
            write_json(path, _with_patches_pinned(plans))
    for path in folder.iterdir():
        if path.name in derived and not path.is_symlink():
            shutil.rmtree(path)


def _with_patches_pinned(plans: dict[str, Any]) -> dict[str, Any]:
    """A configuration with a network of its own keeps the patch that fits it, whatever planning makes of its parent."""
    configurations = plans["configurations"]
    for name, own in configurations.items():
        if "architecture" in own and (patch := resolved(configurations, name).get("patch_size")):
            own["patch_size"] = patch
    return plans
