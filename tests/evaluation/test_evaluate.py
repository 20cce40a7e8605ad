import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from medpy.metric import binary
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder, load_summary_json
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from nnunet_ramp.errors import RampError
from nnunet_ramp.evaluation.evaluate import evaluate
from nnunet_ramp.evaluation.nnunet_summary import write_summary
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.folders import Dataset
from tests.support.phantoms import ONE_EACH, STRUCTURES, edit_json, write_dataset, write_image
from tests.support.results import as_regions, edit_record, maps_in, plan, read, rewrite, without, write_results
from tests.support.stock import serial_pools
from tests.support.workspace import run_command

VOLUME, SPACING = (10, 24, 24), (3.0, 1.0, 0.5)


def shifted(labels, case):
    return np.roll(labels, 1 + int(case[-1]) % 3, axis=-1)


@pytest.fixture
def raw(workspace):
    return write_dataset(1)


@pytest.mark.parametrize("shape", [(32, 32), VOLUME])
@pytest.mark.parametrize("kind", ["labels", "regions", "ignore"])
def test_a_perfect_model_is_perfect(workspace, shape, kind):
    raw = write_dataset(1, [*ONE_EACH, ()], shape)
    if kind != "labels":
        as_regions(raw, ignore=kind == "ignore")
    found = evaluate(1, raw / "labelsFull")
    assert len(found.scores) == 9
    for group in (found.overall, *found.structures.values()):
        assert (group.dice.low, group.iou.mean, group.hd95.high, group.asd.mean, group.surface_dice.mean) == (
            1,
            1,
            0,
            0,
            1,
        )
    assert [group.cases for group in found.structures.values()] == [3, 3, 3]


@pytest.mark.parametrize("voxels", [False, True])
def test_each_case_equals_medpy_on_its_files(workspace, tmp_path, voxels):
    raw = write_dataset(1, shape=VOLUME, spacing=SPACING)
    predictions = rewrite(raw / "labelsFull", shifted, tmp_path / "out", SPACING)
    found = evaluate(1, predictions, voxels=voxels)
    assert found.overall.unit == ("voxels" if voxels else "mm")
    for score in found.scores:
        value, spacing = STRUCTURES.index(score.structure) + 1, None if voxels else SPACING
        masks = [read(folder / f"{score.case}.nii.gz") == value for folder in (predictions, raw / "labelsTr")]
        assert (score.dice, score.iou) == pytest.approx((binary.dc(*masks), binary.jc(*masks)))
        assert score.value("hd95") == pytest.approx(binary.hd95(*masks, spacing))
        assert score.value("asd") == pytest.approx(binary.asd(*masks, spacing))
    bars = [score.value("asd") for score in found.scores if score.structure == "bar"]
    assert found.sources["bar"]["bar"].asd.mean == pytest.approx(np.mean(bars))


@pytest.mark.real_data
def test_real_atria_equal_medpy(workspace, real_data, tmp_path):
    raw = write_dataset(1, [()], VOLUME)
    for folder in ("references", "predictions"):
        (tmp_path / folder).mkdir()
    for path in sorted((real_data / "atrium/labels").iterdir())[:3]:
        atrium = sitk.Cast(sitk.ReadImage(path) > 0, sitk.sitkUInt8)
        sitk.WriteImage(atrium, tmp_path / "references" / path.name)
        sitk.WriteImage(sitk.BinaryMorphologicalOpening(atrium, (4, 4, 4)), tmp_path / "predictions" / path.name)
    found = evaluate(raw.name, tmp_path / "predictions", references=tmp_path / "references", missing="unknown")
    assert len(found.scores) == 3
    for score in found.scores:
        masks = [read(files[score.case]) for files in (found.predictions, found.references)]
        spacing = sitk.ReadImage(found.references[score.case]).GetSpacing()[::-1]
        assert 0 < score.value("hd95") == pytest.approx(binary.hd95(*masks, spacing))
        assert 0 < score.value("asd") == pytest.approx(binary.asd(*masks, spacing))


def test_pictures_are_in_mm_only_where_the_spacing_is_known(raw, tmp_path):
    predictions = rewrite(raw / "labelsFull", shifted, tmp_path / "out")
    in_pixels = evaluate(1, predictions)
    for case in ("case_000", "case_003", "case_006", "case_001"):
        edit_record(raw, case, spacing=[0.5, 0.25])
    found = evaluate(1, predictions)
    assert [group.unit for group in found.structures.values()] == ["mm", "pixels", "pixels"]
    masks = [read(folder / "case_000.png") == 1 for folder in (predictions, raw / "labelsTr")]
    assert found.scores[0].value("asd") == pytest.approx(binary.asd(*masks, (0.5, 0.25)))
    assert found.overall == in_pixels.overall


def test_a_missed_structure_counts_with_the_diagonal(workspace, tmp_path):
    raw = write_dataset(1, shape=VOLUME, spacing=SPACING)
    found = evaluate(1, rewrite(raw / "labelsFull", without(3), tmp_path / "out", SPACING)).structures["bar"]
    assert (found.missed, found.dice.mean, found.hd95.cases) == (3, 0, 3)
    assert found.hd95.mean == found.asd.mean == pytest.approx(math.hypot(30, 24, 12))


def test_an_absent_structure_is_scored_and_a_model_labelled_one_is_not(raw):
    edit_record(raw, "case_000", annotated=["left_ball", "bar"], presence={"bar": False})
    edit_record(raw, "case_001", annotated=["right_ball", "left_ball"], model_labelled=["left_ball"])
    for references in (None, raw / "labelsTr"):
        found = evaluate(1, raw / "labelsFull", references=references).structures
        assert (found["bar"].spurious, found["bar"].dice.mean) == (1, 0.75)
        assert (found["left_ball"].cases, found["left_ball"].dice.mean) == (3, 1)


@pytest.mark.parametrize("regions", [False, True])
def test_on_full_labels_the_summary_is_nnunets_own(workspace, tmp_path, regions):
    raw = write_dataset(1, [STRUCTURES] * 3, VOLUME)
    if regions:
        as_regions(raw, ignore=True)
    folder, dataset = rewrite(raw / "labelsFull", shifted, tmp_path / "out"), Dataset.find(1)
    keys, ignore = ([(1, 2), 2, 3], 4) if regions else ([1, 2, 3], None)
    with serial_pools():
        stock = compute_metrics_on_folder(
            str(raw / "labelsTr"), str(folder), None, SimpleITKIO(), ".nii.gz", keys, ignore
        )
    references = OpenDataset.find(dataset).label_files
    predictions = {case: folder / path.name for case, path in references.items()}
    ours = write_summary(
        predictions, references, OpenDataset.find(dataset).table, dataset.dataset_json(), tmp_path / "s.json"
    )
    assert ours == load_summary_json(tmp_path / "s.json")
    assert ours["metric_per_case"] == stock["metric_per_case"]
    assert ours["foreground_mean"] == pytest.approx(stock["foreground_mean"])


def test_a_structure_that_no_case_scores_is_left_out_of_the_mean(raw, tmp_path):
    predictions, dataset = {"case_000": raw / "labelsFull/case_000.png"}, Dataset.find(1)
    arguments = (
        OpenDataset.find(dataset).label_files,
        OpenDataset.find(dataset).table,
        dataset.dataset_json(),
        tmp_path / "s.json",
    )
    summary = write_summary(predictions, *arguments)
    assert summary["foreground_mean"]["Dice"] == 1
    assert math.isnan(summary["mean"][3]["Dice"])
    found = evaluate(1, predictions)
    assert (found.overall.dice.mean, found.structures["bar"].cases) == (1, 0)
    assert "right_ball, bar" in " ".join(found.notes)
    assert "left out: 8" in " ".join(found.notes)


def test_a_model_folder_gives_its_whole_cross_validation(workspace):
    write_dataset(1, [*ONE_EACH, STRUCTURES, STRUCTURES])
    plan(1)
    model = write_results(1, "a")
    shutil.copytree(model / "fold_0", model / "fold_all")
    assert evaluate(1, model).overall.cases == evaluate(1, model.name).overall.cases == 11
    by_fold = [evaluate(1, model / f"fold_{fold}" / "validation").overall.cases for fold in range(5)]
    assert sum(by_fold) == 11
    assert "too good" in evaluate(1, model / "fold_all").notes[0]
    next(model.glob("fold_2/validation_partial/*.png")).unlink()
    with pytest.raises(RampError, match=r"(?s)lost the predictions.*--val"):
        evaluate(1, model)


def test_other_references_score_every_structure_and_gaps_must_be_explained(raw, tmp_path):
    assert evaluate(1, raw / "labelsTr", references=raw / "labelsFull").overall.dice.mean == pytest.approx(1 / 3)
    partial = shutil.copytree(raw / "labelsTr", tmp_path / "references")
    with pytest.raises(RampError, match=r"(?s)bar: case_000.*--missing unknown"):
        evaluate(1, raw / "labelsFull", references=partial)
    assert evaluate(1, raw / "labelsFull", references=partial, missing="unknown").overall.dice.mean == 1
    assert evaluate(1, raw / "labelsFull", references=partial, missing="absent").overall.spurious == 18
    with pytest.raises(RampError, match="Leave out --missing"):
        evaluate(1, raw / "labelsFull", missing="absent")


def test_a_test_case_without_prediction_stops(raw, tmp_path):
    references = shutil.copytree(raw / "labelsFull", tmp_path / "references")
    shutil.copy(references / "case_000.png", references / "hard.png")
    (references / "._hard.png").write_bytes(b"resource fork")
    with pytest.raises(RampError, match=r"no prediction: hard\."):
        evaluate(1, raw / "labelsFull", references=references)
    assert evaluate(1, raw / "labelsFull", references=references, subset=True).overall.cases == 9


def store_flipped(path):
    sitk.WriteImage(sitk.Flip(sitk.ReadImage(path), (True, False, False)), path)


def test_a_cross_validation_is_not_scored_against_other_references_that_lie_elsewhere(workspace):
    raw = write_dataset(1, ONE_EACH, VOLUME)
    plan(1)
    model = write_results(1, "a")
    assert evaluate(1, model, references=raw / "labelsFull").overall.dice.mean == 1
    store_flipped(raw / "labelsFull/case_000.nii.gz")
    with pytest.raises(RampError, match=r"case_000.*origin, spacing or direction"):
        evaluate(1, model, references=raw / "labelsFull")
    # Training pairs the dataset's own labels with its images voxel by voxel, whatever their headers say.
    rewrite(raw / "labelsTr", lambda labels, case: labels, spacing=SPACING)
    assert evaluate(1, model).overall.dice.mean == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: write_image(path, read(path)[1:]), "shape"),
        (lambda path: write_image(path, (read(path) > 0).astype(np.uint8) * 255), "values 255"),
        (lambda path: write_image(path, read(path) / np.float32(2)), "values 0.5, 1.5"),
        (lambda path: write_image(path, read(path), (2, 1, 1)), "origin, spacing or direction"),
        (store_flipped, "origin, spacing or direction"),
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "Cannot read .*case_000"),
        (lambda path: path.rename(path.with_name("new.nii.gz")), "new have no reference.*--references"),
        (lambda path: shutil.rmtree(path.parent), "no folder"),
        (
            lambda path: path.with_name("dataset.json").write_text(
                json.dumps({"file_ending": ".nii.gz", "labels": {"right_ball": 1, "left_ball": 2, "bar": 3}})
            ),
            "numbers its structures",
        ),
    ],
)
def test_predictions_that_do_not_fit_are_named(workspace, damage, message):
    folder = write_dataset(1, ONE_EACH[:3], VOLUME) / "labelsFull"
    damage(folder / "case_000.nii.gz")
    with pytest.raises(RampError, match=message):
        evaluate(1, folder)


def test_a_damaged_first_reference_is_named(raw):
    (raw / "labelsTr/case_000.png").write_bytes(b"")
    with pytest.raises(RampError, match=r"labelsTr.case_000"):
        evaluate(1, raw / "labelsFull")


def test_two_models_are_compared_case_by_case(raw, tmp_path):
    worse = rewrite(raw / "labelsFull", shifted, tmp_path / "worse")
    found = evaluate(1, raw / "labelsFull", compare=worse).comparison
    assert (found.overall.better, found.overall.equal, found.overall.worse) == (9, 0, 0)
    assert found.overall.metrics["dice"].mean == pytest.approx(1 - evaluate(1, worse).overall.dice.mean)
    assert found.overall.metrics["dice"].low > 0 > found.overall.metrics["hd95"].high
    same = evaluate(1, worse, compare=worse).comparison.overall
    assert (same.equal, same.metrics["dice"].low, same.metrics["dice"].high) == (9, 0, 0)
    (worse / "case_004.png").unlink()
    with pytest.raises(RampError, match=r"Only one .* case_004"):
        evaluate(1, raw / "labelsFull", compare=worse)
    assert evaluate(1, raw / "labelsFull", compare=worse, subset=True).overall.cases == 8


def test_a_rightly_empty_prediction_beats_a_spurious_one(raw):
    edit_record(raw, "case_000", annotated=["left_ball", "bar"])
    found = evaluate(1, raw / "labelsTr", compare=raw / "labelsFull").comparison.structures["bar"]
    assert (found.better, found.equal, found.metrics["dice"].mean) == (1, 3, 0.25)


def test_the_output_replaces_only_an_earlier_evaluation(raw, tmp_path):
    evaluate(1, raw / "labelsFull", compare=raw / "labelsTr", output=tmp_path / "out/scores.json")
    evaluate(1, raw / "labelsFull", output=tmp_path / "out/scores.json")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"scores.json", "scores.csv", "scores_summary.csv"}
    (tmp_path / "presence.csv").write_text("case,bar\n")
    for output in (raw / "dataset.json", tmp_path / "presence.json", tmp_path / "scores.txt"):
        with pytest.raises(RampError, match=r"no earlier evaluation|ends in \.json"):
            evaluate(1, raw / "labelsFull", output=output)
    assert (tmp_path / "presence.csv").read_text() == "case,bar\n"


@pytest.mark.commands
def test_the_command_writes_what_nnunet_and_spreadsheets_read(raw, tmp_path):
    edit_record(raw, "case_000", source="=1+1 Zürich")
    edit_json(raw / "dataset.json", lambda content: content["ramp"]["cases"].pop("case_008"))
    assert "case_008" in run_command("nnunet-ramp", "evaluate", 1, raw / "labelsFull", status=2)
    (raw / "labelsFull/case_008.png").unlink()
    worse, output = rewrite(raw / "labelsFull", shifted, tmp_path / "worse"), tmp_path / "scores.json"
    printed = run_command("nnunet-ramp", "evaluate", 1, worse, "--compare", raw / "labelsFull", "-o", output)
    expected = evaluate(1, worse)
    assert f"{expected.overall.dice.mean:.3f}" in printed
    assert "0/0/8" in printed
    summary = load_summary_json(output)
    assert summary["foreground_mean"]["HD95"] == pytest.approx(expected.overall.hd95.mean)
    assert summary["ramp"]["structures"]["left_ball"]["dice"]["low"] == expected.structures["left_ball"].dice.low
    cases = pd.read_csv(tmp_path / "scores.csv")
    assert list(cases["case"]) == list(maps_in(worse))
    assert list(cases["Dice"]) == pytest.approx([score.dice for score in expected.scores])
    assert cases["source"][0] == "'=1+1 Zürich"
    assert pd.read_csv(tmp_path / "scores_summary.csv")["cases"][0] == 8
    assert (pd.read_csv(tmp_path / "scores_comparison.csv")["Dice_difference"] < 0).all()
