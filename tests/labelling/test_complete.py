import json
import shutil

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args
from scipy import ndimage

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import CaseRecord, SliceRange, without_case_names
from nnunet_ramp.errors import RampError
from nnunet_ramp.evaluation.evaluate import evaluate
from nnunet_ramp.labelling.complete import complete
from nnunet_ramp.labelling.filling import OpenLabels
from nnunet_ramp.prediction.predictor import Piece
from nnunet_ramp.selection.find_best import find_best
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.folders import folders_with_id
from nnunet_ramp.storage.model.trained_model import Model
from nnunet_ramp.training.configure import configure
from tests.support.made_models import configuration, write_model
from tests.support.phantoms import STRUCTURES, write_dataset
from tests.support.results import TRAINER, budget, edit_record, maps_in, snapshot
from tests.support.scan_files import LUNG, box, converted, noise, save
from tests.support.stock import plan_and_preprocess, predict, serial_pools, train

LABELS = LabelScheme({"a": (1,), "b": (2,), "c": (3,)}, ignore=4)
REGIONS = LabelScheme({"a": (1, 2, 3), "b": (2, 3), "c": (3,)}, ignore=4)


def record(annotated, **fields):
    return CaseRecord(source="site", annotated=tuple(annotated), **fields)


def fill(labels, probabilities):
    """In two pieces, each without the outputs that have no chance in it."""
    filled = np.zeros_like(labels.given)
    for part in (np.s_[:, :2, :], np.s_[:, 2:, :]):
        rows = probabilities[:, *part]
        outputs = np.union1d([0], np.flatnonzero(rows.any(axis=(1, 2, 3))))
        filled[part] = labels.decide(Piece(part, outputs, rows[outputs]))[0]
    return filled


def seen_through(full, scheme, annotated):
    labels = np.zeros_like(full)
    for value, name in enumerate(scheme.structures, 1):
        labels[np.isin(full, scheme.values[name]) & (name in annotated)] = value
    return labels


@given(st.integers(0, 2**32 - 1), st.sampled_from([LABELS, REGIONS]), st.sets(st.sampled_from("abc")))
def test_given_labels_stay_and_a_perfect_model_restores_the_rest(seed, scheme, annotated):
    rng = np.random.default_rng(seed)
    full = rng.integers(0, 4, (3, 6, 5), np.uint8)
    given_labels = np.where(rng.random(full.shape) < 0.1, 4, seen_through(full, scheme, annotated)).astype(np.uint8)
    labels = OpenLabels(given_labels, record(annotated), scheme, (1, 2, 3))
    outputs = ([] if scheme.has_regions else [(0,)]) + list(scheme.values.values())
    perfect = np.stack([np.isin(full, members) for members in outputs]).astype("f4")
    assert np.array_equal(fill(labels, perfect), np.where(given_labels == 4, 4, full))
    filled = fill(labels, rng.random(perfect.shape, "f4"))
    for result in (filled, labels.accept(filled, rng.integers(0, 4, full.shape, np.uint8))):
        for members in ((4,), *(scheme.values[name] for name in annotated)):
            assert np.array_equal(np.isin(result, members), np.isin(given_labels, members))


def test_an_annotated_structure_is_ruled_out_where_it_was_not_marked():
    labels = OpenLabels(np.array([[[0, 0, 1]]], np.uint8), record("a"), LABELS)
    probabilities = np.array([[0.1, 0.6, 0.3, 0], [0.3, 0.6, 0.1, 0], [0, 0, 1, 0]], "f4").T[:, None, None]
    assert fill(labels, probabilities).tolist() == [[[2, 0, 1]]]
    _, beliefs = labels.decide(Piece(np.s_[:, :, :], np.arange(4), probabilities))
    assert beliefs.probabilities[2].ravel() == pytest.approx([0.75, 0.25, 0])


@pytest.mark.parametrize("scheme", [LABELS, REGIONS])
def test_a_structure_stays_within_its_slice_range(scheme):
    presence = {"a": SliceRange(axis=1, start=1, stop=3)}
    labels = OpenLabels(np.zeros((2, 4, 2), np.uint8), record((), presence=presence), scheme, (1, 2, 3))
    everywhere = np.array([1, 1, 0] if scheme.has_regions else [0.1, 0.9, 0, 0], "f4")
    filled = fill(labels, np.tile(everywhere[:, None, None, None], (1, 2, 4, 2)))
    assert filled.any(axis=(0, 2)).tolist() == [False, True, True, False]


def test_missing_structures_come_from_the_model_and_are_never_scored(trained, tmp_path):
    before = snapshot(trained.raw)
    completion = complete(1, 2, "long")
    new = completion.dataset.raw
    assert snapshot(trained.raw) == before
    assert snapshot(new / "imagesTr") == snapshot(trained.raw / "imagesTr")
    predict(completion.choice.models[0].folder, [0, 1], trained.raw / "imagesTr", tmp_path)
    old_labels, new_labels, predicted = maps_in(trained.raw / "labelsTr"), maps_in(new / "labelsTr"), maps_in(tmp_path)
    old_table, new_table = OpenDataset.find(trained).table, OpenDataset.find(completion.dataset).table
    for case, old in old_table.cases.items():
        now = new_table.cases[case]
        assert (now.annotated, set(now.scored)) == (STRUCTURES, set(old.annotated))
        for value, name in enumerate(STRUCTURES, 1):
            if name in old.annotated:
                assert np.array_equal(new_labels[case] == value, old_labels[case] == value)
            else:
                assert (new_labels[case][(predicted[case] == value) & (old_labels[case] == 0)] == value).all()
    assert np.array_equal(new_labels["case_011"], predicted["case_011"])
    assert evaluate(1, new / "labelsTr", references=trained.raw / "labelsFull").overall.dice.mean > 0.7
    for found in (
        evaluate(2, trained.raw / "labelsFull"),
        evaluate(1, trained.raw / "labelsFull", references=new / "labelsTr"),
    ):
        assert (len(found.scores), found.overall.dice.mean) == (15, 1)
    review = pd.read_csv(completion.review_file)
    assert sorted(review["case"]) == sorted(old_table.cases.keys() - {"case_009", "case_010"})
    assert review["uncertainty"].is_monotonic_decreasing
    assert 0 < review["uncertainty"].min() < review["uncertainty"].max() <= 1


def test_a_spoilt_scan_moves_up_the_review_list(trained):
    surest = complete(1, 2, "long").review[-1]
    path = trained.raw / f"imagesTr/{surest.case}_0000.png"
    sitk.WriteImage(sitk.GetImageFromArray(np.random.default_rng(0).integers(1, 255, (32, 32), np.uint8)), path)
    *earlier, _ = complete(1, 3, "long").review
    (spoilt,) = (each for each in earlier if each.case == surest.case)
    assert spoilt.uncertainty > 2 * surest.uncertainty


def test_stock_nnunet_trains_on_it_and_validates_only_on_cases_that_were_complete(trained):

    completion = complete(1, 2, "short", folds=[0])
    splits = json.loads((completion.dataset.raw / "splits_final.json").read_text())
    assert sorted(split["val"] for split in splits) == [["case_009"], ["case_010"]]
    assert completion.stock_command == "nnUNetv2_train 2 2d 0 -tr nnUNetTrainerNoMirroring"
    assert "no independent estimate" in str(completion)
    plan_and_preprocess(2, verify=True)
    trainer = get_trainer_from_args("2", "2d", 0, "nnUNetTrainerNoMirroring", device=torch.device("cpu"))
    trainer.num_epochs = trainer.num_iterations_per_epoch = trainer.num_val_iterations_per_epoch = 1
    with serial_pools():
        trainer.run_training()
        trainer.perform_actual_validation()
    assert list(maps_in(next(completion.dataset.results.glob("*/fold_0/validation")))) == splits[0]["val"]


def test_the_printed_training_leaves_no_case_name_in_a_prediction_folder(trained, tmp_path):
    completion = complete(1, 2, "short", folds=[0])
    _, dataset, base, fold, _, trainer = completion.commands[-1].split()
    plan_and_preprocess(2)
    configure(dataset, "brief", base, small=True, settings=budget(1))
    train(dataset, "brief", fold, trainer)
    model = Model(completion.dataset.model_folder(trainer, "nnUNetPlans", "brief"))
    assert model.load_checkpoint(fold)["inference_allowed_mirroring_axes"] is None
    scans, output = tmp_path / "scans", tmp_path / "predictions"
    scans.mkdir()
    output.mkdir()
    shutil.copy(trained.raw / "imagesTr/case_000_0000.png", scans / "new_0000.png")
    predict(model.folder, [0], scans, output)
    assert {"new.png", "dataset.json", "plans.json"} <= {path.name for path in output.iterdir()}
    written = b"".join(path.read_bytes() for path in output.iterdir())
    assert [case for case in OpenDataset.find(trained).table.cases if case.encode() in written] == []


def test_by_default_it_uses_the_choice_of_find_best_with_its_postprocessing(trained):

    with pytest.raises(RampError, match=r"(?s)Several models.*-c long"):
        complete(1, 2)
    selection = find_best(1, ["short"])
    assert selection.steps, "this barely trained model should leave stray pieces"
    (value,) = selection.steps[-1].values

    def pieces(completion):
        return ndimage.label(maps_in(completion.dataset.raw / "labelsTr")["case_011"] == value, np.ones((3, 3)))[1]

    assert pieces(complete(1, 2)) == 1
    (selection.folder / "choice.json").unlink()
    assert pieces(complete(1, 3, "short")) > 1


def test_a_cascade_with_regions_and_the_ignore_label(cascade, tmp_path):

    completion = complete(1, 2, "coarse_cascade")
    assert not (completion.dataset.raw / "splits_final.json").exists()
    assert completion.commands[-1].startswith("nnUNetv2_train 2 3d_fullres all")
    old, new = maps_in(cascade.raw / "labelsTr"), maps_in(completion.dataset.raw / "labelsTr")
    scheme = LabelScheme.from_dataset_json(cascade.dataset_json())
    for case, was in OpenDataset.find(cascade).table.cases.items():
        for members in ((4,), *(scheme.values[name] for name in was.annotated)):
            assert np.array_equal(np.isin(new[case], members), np.isin(old[case], members))
    first, second = completion.choice.stages()
    (tmp_path / "first").mkdir()
    predict(first.folder, [0], cascade.raw / "imagesTr", tmp_path / "first")
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(second.folder), [0])
    scan = [[str(cascade.raw / "imagesTr/case_006_0000.nii.gz")]]
    predictor.predict_from_files_sequential(scan, str(tmp_path), False, True, str(tmp_path / "first"))
    expected = maps_in(tmp_path)["case_006"]
    assert expected[..., 8:].any()
    assert np.array_equal(new["case_006"][..., 8:], expected[..., 8:])
    assert sitk.ReadImage(completion.dataset.raw / "labelsTr/case_006.nii.gz").GetSpacing() == (1, 1, 2)
    plan_and_preprocess(2, (), verify=True)


def as_stock_model(dataset):
    model = dataset.model_folder(TRAINER, "nnUNetPlans", "long")
    shutil.copy(dataset.raw / "dataset.json", model)


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (as_stock_model, {}, "learnt that unannotated structures are background"),
        (lambda dataset: edit_record(dataset.raw, "case_000", source="other"), {}, "other data"),
        (lambda dataset: (dataset.raw / "imagesTr/case_007_0000.png").write_bytes(b""), {}, "case_007_0000"),
        (lambda dataset: (dataset.raw / "imagesTr/case_007_0000.png").unlink(), {}, "differ in these cases: case_007"),
        (lambda dataset: next(dataset.results.glob("*long/fold_1/*final.pth")).write_bytes(b"PK"), {}, "fold_1"),
        (None, {"folds": [3]}, "no checkpoint_final.pth in fold 3"),
        (None, {"device": "gpu"}, "no device 'gpu'"),
        (None, {"new_id": 1, "overwrite": True}, "id of its own"),
    ],
)
def test_bad_input_leaves_nothing_behind(trained, damage, options, message):
    if damage:
        damage(trained)
    with pytest.raises(RampError, match=message):
        complete(**{"dataset": 1, "new_id": 2, "configurations": "long"} | options)
    assert list(trained.raw.parent.iterdir()) == [trained.raw]


def test_a_taken_id_needs_overwrite_and_a_complete_dataset_has_nothing_to_fill(trained):
    other = write_dataset(2, [STRUCTURES] * 2)
    with pytest.raises(RampError, match="taken"):
        complete(1, 2, "short")
    with pytest.raises(RampError, match="nothing to fill"):
        complete(2, 3)
    assert folders_with_id(2) == [other]
    assert [complete(1, 2, "short", overwrite=True).dataset.raw] == folders_with_id(2)
    assert len(list(other.parent.glob("replaced/*/Dataset002_Phantom/labelsTr/*"))) == 2


def test_a_completed_ct_dataset_gets_the_wide_window(user_folder):
    airway = box((0, 1), (0, 2), (0, 3))
    for case in range(12):
        save(f"{case}/ct.nii.gz", np.where(LUNG, noise(case), noise(case) - 1000))
        save(f"{case}/liver.nii.gz", LUNG)
    save("0/airway.nii.gz", airway)
    body = 'images = "{case}/ct.nii.gz"\nmasks = "{case}/{structure}.nii.gz"'
    old = converted(body, ["liver", "airway"], channels=["CT"]).dataset
    made = configuration((8, 20, 24), (3, 1.1, 0.8), bright=True)
    write_model(old.results, without_case_names(old.dataset_json()), made=made)
    new = complete(501, 502).dataset
    plan_and_preprocess(502, ())
    plans = json.loads((new.preprocessed / "nnUNetPlans.json").read_text())
    lowest = plans["foreground_intensity_properties_per_channel"]["0"]["percentile_00_5"]
    assert lowest == pytest.approx((noise(0) - 1000)[airway > 0].min(), abs=2)
