"""Models that the real trainer has trained, once each. Every test gets its own copy.

Every test run loads this module, so what imports torch is imported late.
"""

import shutil

import numpy as np
import pytest

from nnunet_ramp.storage.folders import Dataset
from tests.support.phantoms import ONE_EACH, STRUCTURES, edit_json, phantom, write_dataset, write_image
from tests.support.stock import plan_and_preprocess, serial_pools, train
from tests.support.workspace import use_workspace

CHEST = ("left_lung", "right_lung", "heart")
# Tests need one model that is decent and one that leaves stray pieces, after few steps.
PLAIN = ["prior=off", "rotation_limit=off", "distortion=off", "vicinal=on", "teacher.completion.min_dice=0"]
PLAIN += ["rescue.after=0"]  # These runs end before it would start.


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory):
    from nnunet_ramp.training.configure import configure
    from tests.support.results import budget

    with use_workspace(tmp_path_factory.mktemp("trained")) as folder:
        raw = write_dataset(1, [*ONE_EACH, STRUCTURES, STRUCTURES, ()])
        edit_json(raw / "dataset.json", lambda content: content.update(description=f"From {raw}, but for case_099"))
        plan_and_preprocess(1)
        for name, steps in (("long", 90), ("short", 15)):
            configure(1, name, small=True, settings=[*budget(steps), *PLAIN])
            for fold in (0, 1):
                train(1, name, fold, export_validation_probabilities=True)
    return folder


@pytest.fixture(scope="session")
def cascade_once(tmp_path_factory):
    from nnunetv2.experiment_planning.plan_and_preprocess_api import preprocess_dataset

    from nnunet_ramp.training.configure import configure
    from tests.support.results import as_regions, budget

    def add_cascade(plans):
        # nnU-Net plans a cascade only for large images.
        configurations = plans["configurations"]
        coarse = {"spacing": [2.0, 1.25, 1.25], "data_identifier": "coarse", "next_stage": "3d_cascade_fullres"}
        configurations["3d_lowres"] = configurations["3d_fullres"] | coarse
        configurations["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}

    with use_workspace(tmp_path_factory.mktemp("cascade")) as folder:
        spacing = (2.0, 1.0, 1.0)
        raw = write_dataset(1, [*ONE_EACH[:6], ()], (8, 24, 24), spacing=spacing)
        as_regions(raw, ignore=True, spacing=spacing)
        reader = {"overwrite_image_reader_writer": "SimpleITKIOWithReorient"}
        edit_json(raw / "dataset.json", lambda content: content.update(reader))
        plan_and_preprocess(1, ("3d_fullres",))
        edit_json(Dataset.find(1).preprocessed / "nnUNetPlans.json", add_cascade)
        with serial_pools():
            preprocess_dataset(1, "nnUNetPlans", ["3d_lowres"], [1], show_progress_bar=False)
        for name in configure(1, "coarse", base="3d_lowres", small=True, settings=budget(25)):
            folds = range(5) if name == "coarse" else [0]
            for fold in folds:
                train(1, name, fold, export_validation_probabilities=True)
    return folder


def _copy_of(folder, tmp_path):
    with use_workspace(shutil.copytree(folder, tmp_path / "nnunet")):
        yield Dataset.find(1)


@pytest.fixture
def trained(trained_once, tmp_path):
    """2D, with the configurations `long` and `short` in folds 0 and 1. Cases 9 and 10 are complete, 11 unlabelled."""
    yield from _copy_of(trained_once, tmp_path)


@pytest.fixture
def cascade(cascade_once, tmp_path):
    """3D and reoriented, with regions and the ignore label: `coarse`, and fold 0 of `coarse_cascade`."""
    yield from _copy_of(cascade_once, tmp_path)


@pytest.fixture(scope="session")
def manual_once(tmp_path_factory):
    from nnunet_ramp import convert, find_best, prepare

    rng, user = np.random.default_rng(0), tmp_path_factory.mktemp("manual") / "user"
    for number in range(7):
        image, labels = phantom(rng, (8, 16, 16))
        if number == 6:
            write_image(user / "new_patients/new.nii.gz", image)
            write_image(user / "my_test_labels/new.nii.gz", labels)
            write_image(user / "predictions/new.nii.gz", np.roll(labels, 1, axis=-1))
            continue
        write_image(user / f"scans/{number}.nii.gz", image)
        for value, name in enumerate(CHEST, 1):
            if number % 3 in (0, value % 2 + 1):
                write_image(user / f"masks/{number}_{name}.nii.gz", np.uint8(labels == value))
    with use_workspace(user.parent):
        clinic = {"images": user / "scans/{case}.nii.gz", "masks": user / "masks/{case}_{structure}.nii.gz"}
        chest = convert({"name": "Chest", "channels": "MR", "structures": CHEST, "sources": {"clinic": clinic}}, 501)
        prepare(501, [user / "new_patients"], user / "prepared")
        for name in ("2d", "3d_fullres"):
            plan_and_preprocess(501, [name])
        brief = {"ramp": {"epochs": 1, "steps_per_epoch": 1, "validation_steps": 1, "seed": 0}}
        for name in ("2d", "3d_fullres"):
            path = chest.dataset.preprocessed / "nnUNetPlans.json"
            edit_json(path, lambda plans, name=name: plans["configurations"][name].update(brief))
            train(501, name, 0)
        find_best(501, ["2d", "3d_fullres"])
    return user.parent


@pytest.fixture
def manual(manual_once, tmp_path, monkeypatch):
    """What the manual's reader has: dataset 501, barely trained in 2D and 3D, and a working folder with their files."""
    with use_workspace(shutil.copytree(manual_once, tmp_path / "manual")) as folder:
        monkeypatch.chdir(folder / "user")
        yield Dataset.find(501)
