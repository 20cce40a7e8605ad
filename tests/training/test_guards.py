"""What stops a training, and what keeps a running one from harm."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from nnunetv2.utilities.crossval_split import generate_crossval_split
from PIL import Image

from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.folders import Dataset
from tests.support import phantoms, stock
from tests.training.trainers import FLAT, FULL, checkpoint_in, fold_folder, short, trainer_for


def test_a_complete_dataset_without_a_table_trains_as_fully_labelled_on_stock_folds(planned):
    trainer = trainer_for(FULL, fold=2)
    assert {record.annotated for record in trainer.run.table.cases.values()} == {phantoms.STRUCTURES}
    assert (trainer.run.recipe.distortion, trainer.run.recipe.teacher) == (None, None)
    assert trainer.do_split()[1] == generate_crossval_split([f"case_00{n}" for n in range(5)])[2]["val"]


def test_missing_labels_without_a_table_are_ambiguous(workspace):
    phantoms.write_dataset(7, table=False)
    stock.plan_and_preprocess(7)
    with pytest.raises(
        RampError, match=r"(?s)bar: case_000.*annotate 7 --missing unknown.*annotate 7 --missing absent"
    ):
        trainer_for(7)


def test_a_changed_table_stops_training_until_planning_is_repeated(planned):
    def add(content):
        content["ramp"]["cases"]["case_000"]["annotated"].append("bar")

    phantoms.edit_json(Dataset.find(FLAT).raw / "dataset.json", add)
    with pytest.raises(RampError, match=r"annotation table has changed\. Run nnUNetv2_plan_and_preprocess -d 1"):
        trainer_for(FLAT)
    stock.plan_and_preprocess(FLAT)
    assert "bar" in trainer_for(FLAT).run.table.cases["case_000"].annotated


@pytest.mark.parametrize("file", ["labelsTr/case_001.png", "imagesTr/case_001_0000.png"])
def test_a_changed_file_stops_training_and_a_copied_one_does_not(planned, file):
    path = Dataset.find(FLAT).raw / file
    path.write_bytes(path.read_bytes())
    trainer_for(FLAT)
    Image.fromarray(np.array(Image.open(path))[::-1]).save(path)
    os.utime(Dataset.find(FLAT).preprocessed / "nnUNetPlans_2d" / "case_001.pkl", (1e9, 1e9))
    with pytest.raises(RampError, match="the files of case_001 have changed"):
        trainer_for(FLAT)


def test_a_case_that_the_table_does_not_list_stops_training(planned):
    images = Dataset.find(FLAT).raw / "imagesTr"
    shutil.copy(images / "case_000_0000.png", images / "extra_0000.png")
    with pytest.raises(RampError, match="differ in these cases: extra"):
        trainer_for(FLAT)


def test_a_mask_that_the_table_does_not_list_stops_training(planned):
    raw = Dataset.find(FLAT).raw
    shutil.copy(raw / "labelsFull" / "case_000.png", raw / "labelsTr")
    stock.plan_and_preprocess(FLAT)
    with pytest.raises(RampError, match="case_000 hold right_ball"):
        trainer_for(FLAT)


def test_training_needs_no_raw_data(planned, monkeypatch):
    monkeypatch.delenv("nnUNet_raw")
    assert len(trainer_for(FLAT).do_split()[0]) == 12
    assert len(trainer_for(FULL).do_split()[0]) == 5


def test_a_fold_that_does_not_exist_is_not_invented(planned):
    with pytest.raises(RampError, match="no fold 5"):
        trainer_for(FLAT, fold=5)


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        ([0, 1], [2], "No training case of fold 0 annotates bar"),
        ([0, 1, 2], [2], "also trains on: case_002"),
        ([0, 1, 2], [10], "no validation case with labels"),
        ([0, 1, 2], [99], "does not have: case_099"),
    ],
)
def test_a_users_own_split_is_checked(planned, train, val, message):
    split = {"train": [f"case_{n:03d}" for n in train], "val": [f"case_{n:03d}" for n in val]}
    (Dataset.find(FLAT).preprocessed / "splits_final.json").write_text(json.dumps([split]))
    with pytest.raises(RampError, match=message):
        trainer_for(FLAT, fold=0)


@pytest.mark.parametrize("options", [{}, {"continue_training": True}])
def test_a_fold_that_is_being_trained_cannot_be_started_again(planned, options):
    live = trainer_for(FLAT, "_Marginal")
    live.draws, end = False, live.on_train_end

    def meet_a_second_start():
        with pytest.raises(RampError, match="Another process is training"):
            stock.train(FLAT, live.configuration_name, "all", "nnUNetTrainerRAMP_Marginal", **options)
        end()

    live.on_train_end = meet_a_second_start
    live.run_training()
    folder = Path(live.output_folder)
    assert {path.name for path in folder.glob("**/*.pth")} == {"checkpoint_best.pth", "checkpoint_final.pth"}
    assert not (folder / "earlier").exists()


def test_a_full_disk_is_named_and_leaves_a_run_that_resumes(planned, monkeypatch):
    name, write = short(FLAT, "epochs=3"), Path.write_bytes
    folder = fold_folder(FLAT, name, 0)

    def until_full(path, content):
        if (folder / "checkpoint_latest.pth").exists():
            write(path, content[:1000])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", until_full)
        with pytest.raises(RampError, match="is full"):
            stock.train(FLAT, name)
    assert [path.name for path in folder.glob("*.pth")] == ["checkpoint_latest.pth"]
    stock.train(FLAT, name, continue_training=True)
    assert checkpoint_in(folder)["ramp"]["kit"]["steps_done"] == 6


def test_a_diverged_run_stops_before_it_saves_a_model(planned):
    trainer = trainer_for(FLAT)
    trainer.initialize()
    next(trainer.network.parameters()).data[0] = float("nan")
    with pytest.raises(RampError, match="diverged"):
        trainer.run_training()
    assert not list(Path(trainer.output_folder).glob("*.pth"))
