"""nnU-Net datasets as sources, `merge` and `annotate`."""

import json
from pathlib import Path

import pytest
import SimpleITK as sitk

from nnunet_ramp.annotation.table import SliceRange
from nnunet_ramp.conversion.annotate import annotate
from nnunet_ramp.conversion.merge import merge
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from tests.support import phantoms, stock
from tests.support.scan_files import (
    HEART,
    LUNG,
    box,
    contents,
    converted,
    dataset_json,
    labels,
    noise,
    pixels,
    same,
    save,
    stored_records,
    write_raw,
)

pytestmark = pytest.mark.usefixtures("user_folder")

TUMOUR = box((4, 5), (13, 15), (15, 18))


def held_out(result):
    return sorted(split["val"] for split in result.splits)


def test_merge_matches_structures_by_name_and_alters_nothing():
    first = write_raw("Dataset001_Heart", {"Heart": 1}, {"x": HEART})
    second = write_raw("Dataset002_Chest", {"left lung": 1, "heart": 2}, {"x": LUNG + 2 * HEART}, channel="MRI")
    before = contents(first), contents(second)
    result = merge([1, "Dataset002_Chest"], 3)
    assert dataset_json(result)["labels"] == {"background": 0, "Heart": 1, "left lung": 2}
    same(labels(result, "Chest_x"), HEART + 2 * LUNG)
    same(pixels(result, "Heart_x"), noise(100))
    assert result.table.cases["Heart_x"].annotated == ("Heart",)
    assert (contents(first), contents(second)) == before


def test_a_label_that_a_case_lacks_must_be_explained():
    write_raw("Dataset001_Chest", {"heart": 1, "lung": 2}, {"x": HEART + 2 * LUNG, "y": HEART})
    with pytest.raises(RampError, match="lung: Chest_y"):
        merge([1], 3)
    assert merge([1], 3, empty="unknown").table.cases["Chest_y"].annotated == ("heart",)
    assert merge([1], 4, empty={"lung": "absent"}).table.cases["Chest_y"].annotated == ("heart", "lung")


def test_a_source_maps_by_name_or_value_and_lists_the_rest():
    write_raw("Dataset001_Chest", {"cor": 1, "lung": 2, "spot": 3}, {"1": HEART + 2 * LUNG + TUMOUR})
    result = converted('nnunet = "Dataset001_Chest"\nmap = { heart = "Cor" }', ["lung", "heart"])
    same(labels(result), 2 * HEART + LUNG - TUMOUR)
    assert "left as background: spot" in result.summary
    same(labels(converted("nnunet = 1\nmap = { heart = [2, 3] }", dataset_id=502)), LUNG)
    with pytest.raises(RampError, match=r"no label 'Herz'.* cor = \[1\]"):
        converted('nnunet = 1\nmap = { heart = "Herz" }', dataset_id=503)


def test_regions_and_the_ignore_label_carry_over():
    write_raw("Dataset001_Liver", {"liver": 1, "ignore": 2}, {"x": LUNG + 2 * HEART})
    regions = {"liver": [1, 2], "tumour": 2}
    write_raw("Dataset002_Tumour", regions, {"x": LUNG + TUMOUR}, regions_class_order=[1, 2])
    result = merge([1, 2], 3)
    assert dataset_json(result)["labels"] == {"background": 0, **regions, "ignore": 3}
    assert dataset_json(result)["regions_class_order"] == [1, 2]
    same(labels(result, "Liver_x"), LUNG + 3 * HEART)
    same(labels(result, "Tumour_x"), LUNG + TUMOUR)
    assert result.table.cases["Liver_x"].annotated == ("liver",)
    stock.plan_and_preprocess(3, verify=True)


def test_a_sources_own_table_is_believed():
    cases = {
        "x": {"source": "s", "annotated": ["heart", "lung"], "model_labelled": ["lung"], "patient": 4},
        "y": {"source": "s", "annotated": ["heart"], "patient": 4, "presence": {"lung": True}},
        "z": {"source": "s", "annotated": ["lung"], "presence": {"lung": False}},
    }
    values = {"x": HEART + 2 * LUNG, "y": HEART * 0, "z": HEART * 0}
    write_raw("Dataset001_A", {"heart": 1, "lung": 2}, values, ramp={"format": 1, "cases": cases})
    assert stored_records(merge([1], 2)) == {
        "A_x": cases["x"] | {"source": "A", "patient": 1},
        "A_y": cases["y"] | {"source": "A", "patient": 1, "empty": ["heart"]},
        "A_z": cases["z"] | {"source": "A"},
    }


def test_merge_refuses_other_channels_and_its_own_sources_id():
    write_raw("Dataset001_A", {"heart": 1}, {"x": HEART})
    write_raw("Dataset002_B", {"heart": 1}, {"x": HEART}, channel="CT")
    with pytest.raises(RampError, match="has the channels CT"):
        merge([1, 2], 3)
    with pytest.raises(RampError, match="one of those to merge"):
        merge([1], 1, overwrite=True)


@pytest.mark.parametrize(
    "command", [lambda **options: merge([1], 2, **options), lambda **options: annotate(1, **options)]
)
@pytest.mark.parametrize("by_pattern", [False, True])
def test_patients_are_not_parted_that_a_pattern_or_the_users_splits_keep_together(command, by_pattern):
    names = [f"p{patient}_{frame}" for patient in range(3) for frame in ("ed", "es")]
    folder = write_raw("Dataset001_A", {"heart": 1}, dict.fromkeys(names, HEART))
    if not by_pattern:
        splits = [{"train": names[:at] + names[at + 2 :], "val": names[at : at + 2]} for at in (0, 2, 4)]
        (folder / "splits_final.json").write_text(json.dumps(splits))
    result = command(patient="{patient}_*" if by_pattern else None)
    assert [[case.removeprefix("A_") for case in fold] for fold in held_out(result)] == [
        names[:2],
        names[2:4],
        names[4:],
    ]


def test_annotate_asks_what_a_missing_label_means():
    folder = write_raw("Dataset001_A", {"heart": 1, "lung": 2}, {"x": HEART + 2 * LUNG, "y": HEART, "z": HEART * 0})
    before = contents(folder)
    with pytest.raises(RampError, match=r"(?s)lung: y, z.*--missing unknown"):
        annotate(1)
    assert annotate(1, missing="absent", dry_run=True).table.cases["z"].annotated == ("heart", "lung")
    assert contents(folder) == before

    result = annotate(1, missing={"": "unknown", "heart": "absent"})
    assert [record.annotated for record in OpenDataset.find(result.dataset).table.cases.values()] == [
        ("heart", "lung"),
        ("heart",),
        ("heart",),
    ]
    changed = {path.name for path, content in contents(folder).items() if before.get(path) != content}
    assert changed == {"dataset.json", "splits_final.json", "annotation_table.json"}
    with pytest.raises(RampError, match="--overwrite"):
        annotate(1, missing="absent")
    assert annotate(1, overwrite=True).table == result.table
    save(folder / "labelsTr/y.nrrd", HEART + 2 * LUNG)
    renewed = annotate(1, overwrite=True).table
    assert renewed.cases["y"].annotated == ("heart", "lung")
    assert renewed.digest != result.table.digest


def test_annotate_takes_each_case_from_a_table():
    values = {"1": HEART + 2 * LUNG, "2": HEART, "3": HEART, "4": HEART}
    folder = write_raw(
        "Dataset001_A", {"heart": 1, "lung": 2}, values, overwrite_image_reader_writer="SimpleITKIOWithReorient"
    )
    for path in (folder / "imagesTr/3_0000.nrrd", folder / "labelsTr/3.nrrd"):
        save(path, sitk.DICOMOrient(sitk.ReadImage(path), "LPI"))
    Path("t.csv").write_text("case;lung\n1;no\n2;no\n3;1..2\n4;\n")
    with pytest.raises(RampError, match="lung in 1 says absent"):
        annotate(1, table="t.csv")
    Path("t.csv").write_text("case;lung\n2;no\n3;1..2\n4;\n")
    cases = annotate(1, table="t.csv").table.cases
    assert [cases[case].annotated for case in "234"] == [("heart", "lung"), ("heart",), ("heart",)]
    assert cases["3"].presence == {"lung": SliceRange(axis=0, start=6, stop=8, from_end=True)}


def test_planning_works_after_annotate_although_a_random_split_was_there(workspace):
    from nnunetv2.utilities.crossval_split import generate_crossval_split

    folder = phantoms.write_dataset(1, [*phantoms.ONE_EACH, ()], table=False)
    old = json.dumps(generate_crossval_split([f"case_{number:03d}" for number in range(10)]))
    preprocessed = workspace / "preprocessed" / folder.name
    preprocessed.mkdir()
    (preprocessed / "splits_final.json").write_text(old)
    result = annotate(1, missing="unknown")
    stock.plan_and_preprocess(1, verify=True)
    assert json.loads((preprocessed / "splits_final.json").read_text()) == result.splits
    assert sorted(map(len, held_out(result))) == [1, 2, 2, 2, 2]
    assert [path.read_text() for path in workspace.glob("preprocessed/replaced/*/*/splits_final.json")] == [old]


def test_a_value_that_the_dataset_does_not_declare_is_listed():
    write_raw("Dataset001_A", {"heart": 1, "ignore": 2}, {"x": HEART + 7 * LUNG, "y": HEART + 2 * LUNG})
    result = merge([1], 2)
    same(labels(result, "A_x"), HEART)
    assert "left as background: 7 (in 1)." in result.summary
