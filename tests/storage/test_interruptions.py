"""Signals, full disks and running trainings cost nothing, and leave nothing."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from nnunetv2.run.run_training import get_trainer_from_args

from nnunet_ramp import OpenDataset, RampError, annotate, check_destination, complete, export, find_best, merge
from nnunet_ramp.atomic import scratch_folder
from nnunet_ramp.imaging.grid import Grid
from nnunet_ramp.imaging.layout import write_file
from nnunet_ramp.storage.dataset.reader import CaseReader
from tests.support.scan_files import HEART, contents, converted, noise, save

BODY = 'images = "{case}/ct.nii.gz"\nmasks = "{case}/{structure}.nii.gz"\n'
KILLED_AT_A_RENAME = """
import os, signal, sys
from nnunet_ramp.storage.dataset.publish import staged_dataset

def watch(event, arguments, left=[int(sys.argv[1])]):
    if event == "os.rename":
        left[0] -= 1
        if left[0] < 0:
            os.kill(os.getpid(), signal.SIGKILL)

with staged_dataset(501, "Test") as folder:
    (folder / "dataset_fingerprint.json").write_text("{}")
    sys.addaudithook(watch)
"""


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def hidden_in(folder):
    return list(folder.rglob(".unfinished*"))


@pytest.fixture
def ct(user_folder):
    save("1/ct.nii.gz", np.where(HEART, noise(), noise() - 1000))
    save("1/heart.nii.gz", HEART)


@pytest.mark.parametrize("renames", [0, 1])
def test_convert_works_after_a_kill_while_publishing(ct, workspace, renames):
    assert subprocess.run([sys.executable, "-c", KILLED_AT_A_RENAME, str(renames)]).returncode == -signal.SIGKILL
    assert hidden_in(workspace)
    assert os.listdir(workspace / "preprocessed") == ["Dataset501_Test"]
    dataset = converted(BODY, channels=["CT"]).dataset
    assert "spacings" in (dataset.preprocessed / "dataset_fingerprint.json").read_text()
    assert hidden_in(workspace) == []


@pytest.mark.parametrize(
    "command", [lambda: complete(501, 502), lambda: find_best(501, "2d"), lambda: export(501, "m.zip")]
)
def test_sigterm_leaves_everything_as_it_was(manual, monkeypatch, command):
    def stopped(*_, **__):
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL, "this would end the test run"
        signal.raise_signal(signal.SIGTERM)

    workspace = manual.raw.parents[1]
    before, handler = contents(workspace), signal.signal(signal.SIGTERM, signal.SIG_DFL)
    monkeypatch.setattr(CaseReader, "write", stopped)
    monkeypatch.setattr("torch.save", stopped)
    try:
        with pytest.raises(SystemExit, match="143"):
            command()
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert (contents(workspace), hidden_in(workspace)) == (before, [])


def test_two_commands_never_share_a_scratch_folder(tmp_path):
    with scratch_folder(tmp_path / "out") as first:
        (first / "work").write_text("hours")
        with pytest.raises(RampError, match="Another command is writing"), scratch_folder(tmp_path / "out"):
            pass
        assert (first / "work").read_text() == "hours"


@pytest.mark.parametrize("ending", [".nii.gz", ".nii", ".nrrd", ".mha", ".png", ".tif"])
@pytest.mark.parametrize("through_nnunet", [False, True])
def test_no_writer_takes_a_file_that_was_cut_short_for_whole(tmp_path, ending, through_nnunet):
    # Label maps end in zeros, which is what ITK makes up for the missing part of a file.
    labels = np.zeros((1 if ending in (".png", ".tif") else 4, 60, 60), np.uint8)
    labels[0, :30] = np.random.default_rng(0).integers(0, 2, (30, 60))
    whole, cut = tmp_path / f"whole{ending}", tmp_path / f"cut{ending}"
    write_file(whole, labels, Grid(labels.shape))
    reader = CaseReader({"labels": {"background": 0, "a": 1}, "file_ending": ending}, whole)
    properties = reader.reference(whole).properties

    def write(path):
        return (
            reader.write(path, labels, properties) if through_nnunet else write_file(path, labels, Grid(labels.shape))
        )

    write(whole)
    for lost in (whole.stat().st_size // 2, 12):
        with pytest.raises(OSError, match=r"."), files_of_at_most(whole.stat().st_size - lost):
            write(cut)


def test_complete_publishes_nothing_when_the_disk_is_briefly_full(manual, monkeypatch):
    nnunet = type(OpenDataset.find(501).reader.nnunet)
    write = nnunet.write_seg

    def write_to_a_full_disk(*arguments):
        with files_of_at_most(80):
            write(*arguments)

    monkeypatch.setattr(nnunet, "write_seg", write_to_a_full_disk)
    with pytest.raises(RampError, match="Nothing was changed"):
        complete(501, 502)
    assert os.listdir(manual.raw.parent) == [manual.name]


def test_a_real_training_keeps_its_dataset(manual):
    trainer = get_trainer_from_args("501", "2d", 1, "nnUNetTrainerRAMP", device=torch.device("cpu"))

    def replace_the_dataset():
        check_destination(501, "Other", overwrite=True)

    trainer.on_epoch_start = replace_the_dataset
    with pytest.raises(RampError, match=r"being trained on, in .*fold_1"):
        trainer.run_training()
    replace_the_dataset()


def test_a_dataset_is_not_replaced_or_annotated_during_a_training(ct, workspace):
    dataset = converted(BODY).dataset
    converted(BODY, dataset_id=1)
    fold = Path(dataset.results, "nnUNetTrainerRAMP__nnUNetPlans__2d", "fold_0")
    fold.mkdir(parents=True)
    with FileLock(fold / ".training.lock"):
        before = contents(workspace)
        for command in (
            lambda: converted(BODY, overwrite=True),
            lambda: merge(1, 501, overwrite=True),
            lambda: annotate(501, overwrite=True),
        ):
            with pytest.raises(RampError, match=r"being trained on, in .*fold_0"):
                command()
        assert contents(workspace) == before
    assert converted(BODY, overwrite=True).dataset == dataset
