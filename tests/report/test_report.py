"""The report on a real, briefly trained model. Where a test needs known predictions, it replaces the saved ones."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from nnunet_ramp import RampError, write_report
from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.display.overlays import view_around
from nnunet_ramp.report.models.runs import runs_of
from nnunet_ramp.report.models.uncertainty import UncertaintyMap
from nnunet_ramp.report.scans import Scans
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.storage.model.trained_model import Model
from tests.support import stock
from tests.support.phantoms import STRUCTURES, edit_json
from tests.support.workspace import run_command


def validate_as(model, predict, fold="0", cases=None):
    """Save `predict(case, full labels)` as the fold's predictions of all annotated cases."""
    raw, folder = Dataset.find(7).raw, model / f"fold_{fold}"
    if not folder.exists():
        shutil.copytree(model / "fold_0", folder)
    entries = []
    for case in cases or [f"case_{number:03d}" for number in range(9)]:
        path = folder / "validation_partial" / f"{case}.png"
        full = np.array(Image.open(raw / "labelsFull" / path.name))
        Image.fromarray(predict(case, full).astype(np.uint8)).save(path)
        entries.append({"prediction_file": str(path)})
    (folder / "validation" / "summary.json").write_text(json.dumps({"metric_per_case": entries}))


def perfect(_, full):
    return full


def without_bar_at_left_ball(case, full):
    return np.where((full == 3) & (int(case[-3:]) % 3 == 0), 0, full)


def flags(report, fault="lost"):
    """At the annotated sources, whose predictions the tests control."""
    findings = report.sections[0].findings
    return {(each.structure, each.source) for each in findings if getattr(each, fault) and each.source != "archive"}


def shift_output(model, value, by, checkpoint="checkpoint_final.pth"):
    path = model / "fold_0" / checkpoint
    content = torch.load(path, weights_only=False)
    for name, weights in content["network_weights"].items():
        if "seg_layers" in name and name.endswith("bias"):
            weights[value] += by
    torch.save(content, path)


def only_run(model):
    (run,) = runs_of(Scans.find_raw(Dataset.find(7)), Model(model))
    return run


def test_perfect_predictions_score_one_and_raise_no_flag(model):
    validate_as(model, perfect)
    report = write_report(7, examples=0)
    assert report.path == model.parent / "report.html"
    section = report.sections[0]
    assert {name: (own.cases, own.dice.mean) for name, own in section.evaluation.structures.items()} == dict.fromkeys(
        STRUCTURES, (3, 1.0)
    )
    assert len(section.findings) == 3 * 2 + 3
    assert flags(report, "flagged") == set()
    assert "training cases" not in report.path.read_text()


def test_a_lost_structure_is_flagged_although_every_score_is_perfect(model, browse):
    validate_as(model, without_bar_at_left_ball)
    report = write_report(7, examples=1)
    assert report.sections[0].evaluation.overall.dice.mean == 1
    assert flags(report) == {("bar", "left_ball")}
    assert "finds bar in 0 of 3 cases from left_ball" in str(report)

    page = browse(report.path)
    assert "bar, in scans from left_ball" in page["alerts"][0]
    assert [row.split()[:6] for row in page["scores"]] == [
        [name, cases, "1.00", "(1.00", "to", "1.00)"] for name, cases in zip((*STRUCTURES, "Mean"), "3339", strict=True)
    ]
    for heading in ("Who annotated what", "Worst cases", "Best cases", "How did training go?"):
        assert heading in page["text"]
    assert len(page["widths"]) >= 7
    assert min(page["widths"]) > 200
    assert all(address.startswith(("data:", "#")) for address in page["addresses"])
    assert page["overflow"] == 0
    assert browse(report.path, width=390)["overflow"] == 0


def test_a_few_stray_pixels_do_not_hide_a_lost_structure(model):
    def remnant(case, full):
        predicted = without_bar_at_left_ball(case, full)
        predicted[24, 14:18] = 3
        return predicted

    validate_as(model, remnant)
    assert flags(write_report(7, examples=0)) == {("bar", "left_ball")}


def test_a_structure_that_floods_the_background_is_flagged(model):
    validate_as(model, lambda case, full: np.where((full == 0) & (int(case[-3:]) % 3 == 1), 3, full))
    report = write_report(7, examples=0)
    assert flags(report, "oversized") == {("bar", "right_ball")}
    assert "far too large" in report.path.read_text()


def relabel(model, change):
    """Edit the table as if the model had been trained with it."""
    edit_json(Dataset.find(7).raw / "dataset.json", lambda content: change(content["ramp"]["cases"]))
    shutil.copy(Dataset.find(7).raw / "dataset.json", model)
    edit_json(model / "fold_0" / "validation" / "summary.json", lambda summary: summary.pop("ramp_model"))


def test_a_structure_known_to_be_absent_is_not_missed(model):
    def bar_absent(cases):
        for record in cases.values():
            if record["source"] == "left_ball":
                record.update(annotated=["left_ball", "bar"], presence={"bar": False})

    relabel(model, bar_absent)
    validate_as(model, without_bar_at_left_ball)
    report = write_report(7, examples=0)
    assert flags(report) == set()
    assert "3 known absent" in report.path.read_text()


def test_cases_pooled_into_one_source_are_checked_too(model):
    relabel(model, lambda cases: [record.update(source="pool") for record in cases.values()])
    validate_as(model, lambda case, full: full * ((full != 3) | (int(case[-3:]) % 3 == 2)))
    assert flags(write_report(7, examples=0)) == {("bar", "pool")}


def test_a_source_without_validated_cases_is_predicted(model):
    def bar_at_archive():
        findings = write_report(7, examples=0).sections[0].findings
        return next(each for each in findings if (each.structure, each.source) == ("bar", "archive"))

    found = bar_at_archive()
    assert (sorted(found.sizes), found.trained_on, found.flagged) == (["case_009", "case_010"], 2, False)
    shift_output(model, 3, -1000)
    assert bar_at_archive().lost


def test_fold_all_is_kept_apart_and_called_training_cases(model):
    validate_as(model, perfect, "all")
    held_out, seen = (report := write_report(7, examples=0)).sections
    assert (held_out.on_training_cases, held_out.evaluation.overall.cases) == (False, 2)
    assert (seen.on_training_cases, seen.evaluation.overall.cases) == (True, 9)
    assert report.path.read_text().count("These scores are on training cases") == 1
    assert "Not validated" in report.path.read_text()


def test_folds_that_share_a_patient_are_not_called_held_out(model):
    assert "held out from training" in write_report(7, examples=0).path.read_text()
    relabel(model, lambda cases: [record.update(patient=1) for record in cases.values()])
    page = write_report(7, examples=0).path.read_text()
    assert "held out from training" not in page
    assert "These scores are too optimistic" in page


def test_worst_and_best_cases_take_turns_among_structures(model):
    def eroded(case, full):
        # Of each structure's three cases, the first loses most. The bar suffers more than any ball.
        number = int(case[-3:])
        marked = np.flatnonzero(full == number % 3 + 1)
        full.flat[marked[: int(len(marked) * (0.1 * (2 - number // 3) + (0.01, 0.04, 0.5)[number % 3]))]] = 0
        return full

    validate_as(model, eroded)
    shown = [(each.score.case, each.is_best) for each in write_report(7, examples=2).sections[0].examples]
    assert shown == [("case_002", False), ("case_001", False), ("case_006", True), ("case_007", True)]


def test_uncertainty_is_that_of_nnunets_own_probabilities_with_or_without_npz(model, tmp_path):
    run = only_run(model)
    case, saved = next(iter(run.predictions.items()))
    (tmp_path / "out").mkdir()
    stock.predict(model, [0], Dataset.find(7).raw / "imagesTr", tmp_path / "out", save_probabilities=True)
    probabilities = np.load(tmp_path / "out" / f"{case}.npz")["probabilities"].astype(float)
    expected = np.minimum(-(probabilities * np.log2(probabilities + 1e-12)).sum(0), 1)
    assert expected.max() > 0.5
    np.testing.assert_allclose(run.uncertainty(case), expected, atol=0.01)

    np.savez(saved.with_suffix(".npz"), probabilities=np.roll(probabilities, 8, axis=-1))
    np.testing.assert_allclose(run.uncertainty(case), expected, atol=0.01, err_msg="stale probabilities were used")
    saved.with_suffix(".npz").write_bytes(saved.with_suffix(".npz").read_bytes()[:100])
    np.testing.assert_allclose(run.uncertainty(case), expected, atol=0.01)

    shutil.copy(tmp_path / "out" / f"{case}.npz", saved.parent)
    for checkpoint in model.glob("fold_0/*.pth"):
        checkpoint.unlink()
    np.testing.assert_allclose(only_run(model).uncertainty(case), expected, atol=0.01)
    assert "not checked: the checkpoints are gone" in write_report(7, examples=0).path.read_text()


def test_uncertainty_comes_only_from_the_weights_that_made_the_prediction(model):
    case = next(iter(only_run(model).predictions))
    expected = only_run(model).uncertainty(case)
    shutil.copy(model / "fold_0" / "checkpoint_final.pth", model / "fold_0" / "checkpoint_best.pth")
    shift_output(model, 0, 1000)
    np.testing.assert_allclose(only_run(model).uncertainty(case), expected, atol=1e-4)
    shift_output(model, 0, 1000, "checkpoint_best.pth")
    assert only_run(model).uncertainty(case) is None


def test_the_view_enlarges_a_small_structure_and_cuts_nothing_off():
    focus = np.zeros((100, 200), bool)
    assert view_around(focus).tolist() == [[0, 100], [0, 200]]
    focus[2:4, 100:102] = True
    assert view_around(focus).tolist() == [[0, 40], [61, 141]]
    focus[90, 5] = True
    assert view_around(focus).tolist() == [[0, 100], [0, 200]]


def uncertainty(values, labels, probabilities):
    found = UncertaintyMap(LabelScheme(values), np.array(labels))
    for output, probability in enumerate(np.array(probabilities, "f4")):
        found.add(output, probability)
    return found.finished()


def test_uncertainty_of_labels_and_of_regions():
    expected = pytest.approx([0, 1, -0.9 * math.log2(0.9) - 0.1 * math.log2(0.1)], abs=1e-6)
    assert uncertainty({"a": (1,)}, [0, 0, 0], [[1, 0.5, 0.9], [0, 0.5, 0.1]]) == expected
    assert uncertainty({"a": (1, 2), "b": (2,)}, [2, 1, 0], [[1, 1, 0], [1, 0.5, 0.1]]) == expected


def test_regions_that_are_sure_and_contradict_each_other_are_uncertain():
    values = {"kidney": (1, 2, 3), "cyst": (2,), "tumour": (3,)}
    # A cyst, a tumour, both at once, and a tumour outside any kidney.
    assert uncertainty(values, [2, 3, 3, 3], [[1, 1, 1, 0], [1, 0, 1, 0], [0, 1, 1, 1]]).tolist() == [0, 0, 1, 1]


def test_names_stay_text(model, browse):
    name = '<u id="x">St. Zoë $a_b$ & "Co"</u>'
    relabel(model, lambda cases: cases["case_000"].update(source=name))
    for folder in (Dataset.find(7).raw, model):
        path = folder / "dataset.json"
        path.write_text(path.read_text().replace('"bar"', '"<u>肝 $\\\\oops$</u>"'))
    page = browse(write_report(7, examples=1).path)
    assert name in page["text"]
    assert "<u>肝 $\\oops$</u>" in page["text"]
    assert "u" not in page["tags"]


def test_a_model_of_other_data_is_left_out(model):
    other = shutil.copytree(model, model.with_name("Other__nnUNetPlans__tiny"))
    edit_json(other / "dataset.json", lambda content: content["ramp_model"].update(table="older"))
    report = write_report(7, examples=0)
    assert ([section.model.folder for section in report.sections], list(report.left_out)) == ([model], [other.name])
    with pytest.raises(RampError, match="trained on other data"):
        write_report(7, trainer="Other")
    edit_json(model / "fold_0/validation/summary.json", lambda summary: summary["ramp_model"].update(table="older"))
    with pytest.raises(RampError, match="trained on other data"):
        write_report(7)


def test_an_unvalidated_model_gets_the_command_that_validates_it(model):
    shutil.rmtree(model / "fold_0" / "validation")
    with pytest.raises(RampError, match=r"nnUNetv2_train Dataset007_Phantom tiny 0 .* --val"):
        write_report(7)


def test_bad_requests_are_refused_and_overwrite_nothing(model, tmp_path):
    (mine := tmp_path / "notes.html").write_text("mine")
    with pytest.raises(RampError, match="is no page of nnunet-ramp"):
        write_report(7, mine)
    assert mine.read_text() == "mine"
    with pytest.raises(RampError, match=r"ends in \.html"):
        write_report(7, model / "plans.json")
    with pytest.raises(RampError, match=r"no such model with the configuration '3d_fullres'. The choices are: tiny\."):
        write_report(7, configuration="3d_fullres")
    with pytest.raises(RampError, match="Expected 0 to 50"):
        write_report(7, examples=-1)


@pytest.mark.commands
def test_the_command_says_what_to_do_before_training(model):
    shutil.rmtree(model)
    printed = run_command("nnunet-ramp", "report", 7, status=2)
    assert "nnunet-ramp train 7" in printed
    assert "Traceback" not in printed
