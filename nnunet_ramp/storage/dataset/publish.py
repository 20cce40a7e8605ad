"""New raw datasets, built out of nnU-Net's sight and published whole."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.folders import PREPROCESSED, RAW, ROOTS, Dataset, folders_with_id, root

REPLACED = "replaced"
"""The folder, in each of nnU-Net's three, that receives what `--overwrite` replaces."""
FINGERPRINT_FILE = "dataset_fingerprint.json"


def check_destination(dataset_id: int, name: str, *, overwrite: bool = False) -> Dataset:
    """The dataset that `staged_dataset` would publish. Raises what that would raise, and writes nothing."""
    if not 1 <= dataset_id <= 999:
        raise RampError(f"The dataset id is {dataset_id}, and nnU-Net's ids have three digits. Choose 1 to 999.")
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise RampError(f"'{name}' cannot name a dataset. Use up to 100 letters, digits, hyphens and underscores.")
    root(RAW)
    taken = folders_with_id(dataset_id)
    # nnU-Net looks an id up by prefix, so it takes Dataset5010_Other for 501 as well.
    for variable in filter(os.environ.get, ROOTS):
        for path in root(variable).glob(f"Dataset{dataset_id:03d}*"):
            if path.is_dir() and path not in taken:
                raise RampError(f"nnU-Net would mistake {path} for dataset {dataset_id}. Choose another id.")
    if taken and not overwrite:
        raise RampError(
            f"The dataset id {dataset_id} is taken by {taken[0]}. Choose another, or pass --overwrite, which moves "
            f"that dataset's raw data, preprocessed data and results to folders named '{REPLACED}'."
        )
    return Dataset(f"Dataset{dataset_id:03d}_{name}")


@contextmanager
def staged_dataset(dataset_id: int, name: str, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty folder, which becomes `$nnUNet_raw/Dataset<id>_<name>` once the block has succeeded.

    Until then an older dataset with this id stays as it is; afterwards its three folders lie under `replaced/<time>/`.
    A `dataset_fingerprint.json` in the folder goes to the preprocessed folder, where planning looks for it.
    """
    dataset = check_destination(dataset_id, name, overwrite=overwrite)
    folder = root(RAW).absolute() / f".unfinished-{dataset.name}-{uuid.uuid4().hex[:8]}"
    folder.mkdir(parents=True)
    try:
        yield folder
        # Someone else may have taken the id in the meantime.
        check_destination(dataset_id, name, overwrite=overwrite)
        _publish(folder, dataset)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def time_stamp() -> str:
    return datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")


def _publish(folder: Path, dataset: Dataset) -> None:
    stamp = time_stamp()
    with ExitStack() as undo:
        for old in dict.fromkeys(folders_with_id(dataset.id)):
            aside = old.parent / REPLACED / stamp / old.name
            aside.parent.mkdir(parents=True, exist_ok=True)
            old.rename(aside)
            undo.callback(aside.rename, old)
        if (folder / FINGERPRINT_FILE).is_file() and root(PREPROCESSED) != root(RAW):
            dataset.preprocessed.mkdir(parents=True)
            undo.callback(shutil.rmtree, dataset.preprocessed)
            shutil.move(folder / FINGERPRINT_FILE, dataset.preprocessed)
        folder.rename(dataset.raw)
        undo.pop_all()
