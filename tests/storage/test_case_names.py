"""nnU-Net copies `dataset.json` into models and prediction folders, so that file names no case."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

from nnunet_ramp import OpenDataset, RampError, annotate, configure, evaluate
from nnunet_ramp.annotation.table import identity_in, reading_in
from nnunet_ramp.storage.model.trained_model import Model
from tests.support import stock
from tests.support.phantoms import ONE_EACH, edit_json, write_dataset
from tests.support.scan_files import HEART, contents, noise, save

WRITTEN_BY_021 = Path(__file__).with_name("dataset_0.2.1.json")
ITS_IDENTITY = "31cfe697a1a48dcc6a8b91fbb598ac600ff0bcdb3c5035d4b4e42c5741729df9"
CPU = torch.device("cpu")


def test_a_stock_trainer_copies_no_case_name(manual, tmp_path):
    trainer = get_trainer_from_args("501", "2d", 0, "nnUNetTrainer", device=CPU)
    trainer.num_epochs = trainer.num_iterations_per_epoch = trainer.num_val_iterations_per_epoch = 1
    with stock.serial_pools():
        trainer.run_training()
    model = Model(Path(trainer.output_folder_base))
    (tmp_path / "masks").mkdir()
    stock.predict(model.folder, [0], "prepared", tmp_path / "masks")
    files = contents(model.folder) | {Path("masks", path): data for path, data in contents(tmp_path / "masks").items()}
    assert {Path("fold_0/checkpoint_final.pth"), Path("fold_0/debug.json"), Path("masks/dataset.json")} <= files.keys()
    assert [path for path, data in files.items() if b"clinic_" in data] == []
    assert model.was_trained_on(manual.dataset_json())
    assert not model.heeded_table


@pytest.mark.parametrize("stale_label_copy", [False, True])
def test_a_cluster_with_only_the_preprocessed_data_has_the_whole_table(manual, stale_label_copy):
    table, scores = OpenDataset.find(501).table, evaluate(501, "nnUNetTrainerRAMP__nnUNetPlans__2d").scores
    shutil.rmtree(manual.raw)
    if stale_label_copy:
        save(manual.preprocessed / "gt_segmentations/a_case_that_was_removed.nii.gz", HEART)
    assert OpenDataset.find(501).table == table
    assert repr(evaluate(501, "nnUNetTrainerRAMP__nnUNetPlans__2d").scores) == repr(scores)
    trainer = get_trainer_from_args("501", "2d", 0, "nnUNetTrainerRAMP", device=CPU)
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    assert trainer.current_epoch > 0


def test_records_are_never_given_to_other_cases(manual):
    shutil.rmtree(manual.raw)
    for path in list(manual.preprocessed.glob("*/clinic_0*")):
        path.rename(path.with_name(path.name.replace("clinic_0", "clinic_9")))
    with pytest.raises(RampError, match="is for other cases"):
        _ = OpenDataset.find(501).table


def test_a_table_of_0_2_1_keeps_its_identity_when_the_names_move_out(workspace):
    folder, content = workspace / "raw/Dataset001_Old", json.loads(WRITTEN_BY_021.read_text())
    for case in content["ramp"]["cases"]:
        save(folder / f"imagesTr/{case}_0000.nii.gz", noise())
    shutil.copy(WRITTEN_BY_021, folder / "dataset.json")
    before = OpenDataset.find(1)
    assert before.table.identity() == identity_in(content) == ITS_IDENTITY
    annotate(1)
    after = OpenDataset.find(1)
    assert "Meier" not in (folder / "dataset.json").read_text()
    assert after.table.to_json() == content["ramp"]
    assert (identity_in(after.dataset_json), reading_in(after.dataset_json)) == (ITS_IDENTITY, before.table.reading)
    (folder / "annotation_table.json").unlink()
    assert OpenDataset.find(1).table.identity() == ITS_IDENTITY


def test_a_run_goes_on_after_the_names_have_moved_out(workspace):
    write_dataset(1, ONE_EACH)
    stock.plan_and_preprocess(1)
    configure(1, "brief", small=True, epochs=1, steps_per_epoch=1, validation_steps=1)
    stock.train(1, "brief", 0, "nnUNetTrainerRAMP_Marginal")
    dataset = annotate(1).dataset
    assert "case_000" not in (dataset.preprocessed / "dataset.json").read_text()
    stock.train(1, "brief", 0, "nnUNetTrainerRAMP_Marginal", continue_training=True)
    assert evaluate(1, "nnUNetTrainerRAMP_Marginal__nnUNetPlans__brief").overall.cases == 2


def test_an_edited_table_counts_once_it_is_confirmed(manual):
    edit_json(manual.raw / "annotation_table.json", lambda table: table["cases"]["clinic_1"].update(source="other"))
    with pytest.raises(RampError, match=r"was edited.*nnunet-ramp annotate 501$"):
        _ = OpenDataset.find(501).table
    annotate(501)
    assert OpenDataset.find(501).table.cases["clinic_1"].source == "other"
    with pytest.raises(RampError, match="out of date"):
        stock.train(501, "2d", 1)


def test_a_change_of_reader_makes_the_preprocessed_data_stale(manual):
    edit_json(manual.raw / "dataset.json", lambda content: content.update(overwrite_image_reader_writer="NibabelIO"))
    annotate(501, overwrite=True)
    with pytest.raises(RampError, match=r"'overwrite_image_reader_writer' in dataset\.json has changed"):
        stock.train(501, "2d", 1)
