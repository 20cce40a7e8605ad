"""The one way in which a raw dataset comes to be: built out of nnU-Net's sight, described, and published whole."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nnunet_ramp.annotation.table import TABLE_KEY, AnnotationTable
from nnunet_ramp.atomic import scratch_folder, write_json
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.dataset.ct_window import (
    FINGERPRINT_FILE,
    QUARTILES_KEY,
    CaseIntensity,
    ct_channels,
    fingerprint,
    quartiles,
)
from nnunet_ramp.storage.dataset.freshness import changed_key
from nnunet_ramp.storage.dataset.profile import PROFILE_KEY, CaseProfile, Profile
from nnunet_ramp.storage.dataset.raw_dataset import TABLE_FILE, OpenDataset, channel_names
from nnunet_ramp.storage.dataset.splits import SPLITS_FILE, Splits
from nnunet_ramp.storage.folders import (
    PREPROCESSED,
    RAW,
    ROOTS,
    TRAINING_LOCK,
    Dataset,
    folders_with_id,
    read_json,
    root,
)

REPLACED = "replaced"
"""The folder, in each of nnU-Net's three, that receives what `--overwrite` replaces."""


@dataclass(frozen=True)
class Description:
    """All that a dataset holds besides its images and labels."""

    dataset_json: Mapping[str, Any]
    """nnU-Net's keys, and any that a user added."""
    table: AnnotationTable
    splits: Splits
    intensities: Sequence[CaseIntensity] = ()
    """Of every case if a channel is CT, for its window."""
    profiles: Sequence[CaseProfile] = ()
    """Of every case. Without them, the profile in `dataset_json` stays."""

    def files(self) -> dict[str, Any]:
        """Each JSON file's content. `dataset.json` comes last, so that an interrupted writing can be repeated."""
        content = {**self.dataset_json, "numTraining": len(self.table.cases), TABLE_KEY: self.table.nameless()}
        files: dict[str, Any] = {SPLITS_FILE: self.splits}
        if self.profiles:
            content[PROFILE_KEY] = Profile.of(channel_names(content), self.profiles).replacing(content.get(PROFILE_KEY))
        if self.intensities:
            content[QUARTILES_KEY] = quartiles(self.intensities, ct_channels(content))
            files[FINGERPRINT_FILE] = fingerprint(self.intensities)
        return files | {TABLE_FILE: self.table.to_json(), "dataset.json": content}

    def write(self, staging: Path) -> None:
        """Into the folder of `staged_dataset`."""
        for name, content in self.files().items():
            write_json(staging / name, content)


def case_digest(files: Iterable[Path]) -> str:
    """A hash of a case's image files and its label file."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def dataset_digest(case_digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(case_digests).encode()).hexdigest()


def check_destination(dataset_id: int, name: str, *, overwrite: bool = False, ct: bool = False) -> Dataset:
    """The folders that a new dataset would get, or the `RampError` that publishing it would end in.

    A script can call this before long work of its own. It writes nothing. `ct` says that a channel is CT.
    """
    if not 1 <= dataset_id <= 999:
        raise RampError(f"The dataset id is {dataset_id}, and nnU-Net's ids have three digits. Choose 1 to 999.")
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise RampError(f"'{name}' cannot name a dataset. Use up to 100 letters, digits, hyphens and underscores.")
    for variable in (RAW, PREPROCESSED) if ct else (RAW,):  # The CT window goes to the preprocessed folder.
        root(variable)
    folders = folders_with_id(dataset_id)
    # nnU-Net looks an id up by prefix, so it takes Dataset5010_Other for 501 as well.
    for variable in filter(os.environ.get, ROOTS):
        for path in root(variable).glob(f"Dataset{dataset_id:03d}*"):
            if path.is_dir() and path not in folders:
                raise RampError(f"nnU-Net would mistake {path} for dataset {dataset_id}. Choose another id.")
    if (taken := [folder for folder in folders if not _is_leftover(folder)]) and not overwrite:
        raise RampError(
            f"The dataset id {dataset_id} is taken by {taken[0]}. Pass --update to add to that dataset. "
            "Else choose another, or pass --overwrite, which moves "
            f"that dataset's raw data, preprocessed data and results to folders named '{REPLACED}'."
        )
    check_not_training(dataset_id)
    return Dataset(f"Dataset{dataset_id:03d}_{name}")


def check_not_training(dataset_id: int) -> None:
    """Stop if a training runs on the dataset: it would lose its folder, or go on with other data."""
    for lock in (path for folder in folders_with_id(dataset_id) for path in folder.glob(f"*/fold_*/{TRAINING_LOCK}")):
        try:
            with FileLock(lock, timeout=0):
                pass
        except Timeout:
            raise RampError(
                f"Dataset {dataset_id} is being trained on, in {lock.parent}. Wait for that to end, or stop it."
            ) from None


@contextmanager
def staged_dataset(dataset_id: int, name: str, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a folder with an empty `imagesTr` and `labelsTr`, which becomes the raw dataset if the block succeeds.

    Until then an older dataset with this id stays as it is; afterwards its three folders lie under `replaced/<time>/`.
    A `dataset_fingerprint.json` in the folder goes to the preprocessed folder, where planning looks for it.
    """
    dataset = check_destination(dataset_id, name, overwrite=overwrite)
    try:
        with scratch_folder(root(RAW) / f"Dataset{dataset_id:03d}") as folder:
            for part in ("imagesTr", "labelsTr"):
                (folder / part).mkdir()
            yield folder
            # Someone may have taken the id, or begun a training, in the meantime.
            check_destination(dataset_id, name, overwrite=overwrite)
            _publish(folder, dataset)
    except OSError as error:
        raise RampError(f"Cannot write {dataset.raw}: {error}. Nothing was changed. Check space and rights.") from error


def redescribe(opened: OpenDataset, files: Mapping[str, Any]) -> None:
    """Write `Description.files`, or some of them, into a dataset that exists. The old ones are kept in `replaced/`."""
    dataset, paths = opened.dataset, {}
    check_not_training(dataset.id)
    for name, content in files.items():
        if name == FINGERPRINT_FILE or _must_follow(opened, name, content):
            paths[dataset.preprocessed / name] = content
        if name != FINGERPRINT_FILE:
            paths[opened.folder / name] = content
    stamp = time_stamp()
    for path in filter(Path.is_file, paths):
        copy = path.parent.parent / REPLACED / stamp / dataset.name / path.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy)
    for path, content in paths.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, content)


def _must_follow(opened: OpenDataset, name: str, content: Any) -> bool:
    """Whether the preprocessed copy of a file is renewed too. One that describes other data stays, and is stale."""
    if not (os.environ.get(PREPROCESSED) and (copy := opened.dataset.preprocessed / name).is_file()):
        return False
    # Planning stops at preprocessed splits that differ from the raw ones.
    return name == SPLITS_FILE or (name == "dataset.json" and not changed_key(content, read_json(copy)))


def _is_leftover(folder: Path) -> bool:
    """Whether this is all that a command left which was killed while it published."""
    preprocessed = bool(os.environ.get(PREPROCESSED)) and folder.parent == root(PREPROCESSED)
    return preprocessed and set(os.listdir(folder)) <= {FINGERPRINT_FILE}


def time_stamp() -> str:
    return datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")


def _publish(folder: Path, dataset: Dataset) -> None:
    stamp = time_stamp()
    with ExitStack() as undo:
        # The raw data goes last, so that no kill leaves results or preprocessed data without it.
        for old in reversed(dict.fromkeys(folders_with_id(dataset.id))):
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
