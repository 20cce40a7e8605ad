"""Regions, the ignore label and a cascade, each trained for real."""

import numpy as np
import SimpleITK as sitk

from nnunet_ramp import configure, inspect, write_report
from nnunet_ramp.display.overlays import outlines
from nnunet_ramp.report.scans import Scans
from nnunet_ramp.storage.folders import Dataset
from tests.support import stock
from tests.support.phantoms import ONE_EACH, edit_json, write_dataset

BRIEF = ["epochs=1", "steps_per_epoch=2", "validation_steps=1", "seed=0"]


def edit_labels(folder, change):
    for path in (folder / "labelsTr").iterdir():
        image = sitk.ReadImage(path)
        changed = sitk.GetImageFromArray(change(sitk.GetArrayFromImage(image)))
        changed.CopyInformation(image)
        sitk.WriteImage(changed, path)


def test_regions_with_an_ignore_label(workspace):
    # The balls are a region, and the right ball a region inside it, which one source does not annotate.
    folder = write_dataset(8, [("left_ball", "right_ball")] * 6)

    def declare(content):
        content["labels"] = {"background": 0, "balls": [1, 2], "inner": [2], "ignore": 3}
        content["regions_class_order"] = [1, 2]
        for number, record in enumerate(content["ramp"]["cases"].values()):
            record.update(source=("both", "outer")[number % 2], annotated=["balls", "inner"][: 2 - number % 2])

    edit_json(folder / "dataset.json", declare)
    edit_labels(folder, lambda labels: np.where(np.arange(32)[:, None] > 26, 3, labels).astype(np.uint8))
    for path in sorted((folder / "labelsTr").iterdir())[1::2]:
        sitk.WriteImage(sitk.ChangeLabel(sitk.ReadImage(path), {2: 1}), path)
    inspection = inspect(8)
    assert (inspection.problems, inspection.mixes) == ([], [])

    stock.plan_and_preprocess(8)
    configure(8, "brief", small=True, settings=BRIEF)
    stock.train(8, "brief", "all")
    report = write_report(8, examples=1)
    (section,) = report.sections
    assert {name: own.cases for name, own in section.evaluation.structures.items()} == {"balls": 6, "inner": 3}
    assert [(each.structure, each.source) for each in section.findings] == [("inner", "outer")]
    assert [each.has_uncertainty for each in section.examples] == [True, True]
    assert "ignore label" in report.path.read_text()
    assert section.term_curves

    scans = Scans.find_raw(Dataset.find(8))
    labels = scans.labels("case_000").values[0]
    (_, outer), (_, inner) = outlines(scans.scheme, labels)
    assert (outer.sum(), inner.sum()) == (np.isin(labels, (1, 2)).sum(), (labels == 2).sum())


def test_a_cascade_is_predicted_through_its_first_stage(workspace):
    write_dataset(9, [*ONE_EACH[:3], ()], (16, 16, 16), spacing=(2.0, 2.0, 2.0))
    stock.plan_and_preprocess(9, ["3d_fullres"])

    def add_cascade(plans):
        plans["configurations"]["3d_lowres"] = {"inherits_from": "3d_fullres", "next_stage": "3d_cascade_fullres"}
        plans["configurations"]["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}

    edit_json(Dataset.find(9).preprocessed / "nnUNetPlans.json", add_cascade)
    for stage in configure(9, "brief", "3d_lowres", small=True, settings=BRIEF):
        stock.train(9, stage, "all")
    (section,) = write_report(9, configuration="brief_cascade", examples=1).sections
    assert [each.has_uncertainty for each in section.examples] == [True, True]
    assert {each.structure for each in section.findings if each.source == "archive"} == {name for (name,) in ONE_EACH}
    assert section.evaluation.overall.unit == "mm"
