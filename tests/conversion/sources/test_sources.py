"""The sources file, pairing, and what counts as annotated."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.conversion.convert import convert
from nnunet_ramp.errors import RampError
from tests.support.scan_files import (
    HEART,
    LUNG,
    box,
    converted,
    dataset_json,
    labels,
    noise,
    pixels,
    refusal,
    same,
    save,
    stored_records,
    volume,
    write_sources,
)

pytestmark = pytest.mark.usefixtures("user_folder")

PER_ORGAN = 'images = "{case}/ct.nii.gz"\nmasks = "{case}/{structure}.nii.gz"\n'
BOTH = ["heart", "lung"]


def save_case(case, seed, **masks):
    save(f"{case}/ct.nii.gz", noise(seed))
    for name, mask in masks.items():
        save(f"{case}/{name}.nii.gz", mask)


def test_what_is_annotated_is_a_fact_about_a_case():
    save_case("1", 1, heart=HEART, Lung=LUNG)
    save_case("2", 2, heart=HEART)
    save_case("3", 3)
    result = converted(PER_ORGAN, BOTH)
    assert stored_records(result) == {
        "a_1": {"source": "a", "annotated": BOTH},
        "a_2": {"source": "a", "annotated": ["heart"]},
        "a_3": {"source": "a", "annotated": []},
    }
    assert "used as unlabelled: a_3" in result.summary
    assert result.splits == [{"train": ["a_1", "a_3"], "val": ["a_2"]}]
    assert "Not validated, as no patient can be spared from training: lung" in result.summary


@pytest.mark.parametrize(
    ("setting", "annotated"),
    [('"absent"', ("heart", "lung")), ('"Unknown"', ()), ('{ heart = "absent", lung = "unknown" }', ("heart",))],
)
@pytest.mark.parametrize("label_map", [False, True])
def test_an_empty_outline_must_be_explained(setting, annotated, label_map):
    save_case("1", 1, heart=HEART, lung=LUNG, both=HEART + 2 * LUNG)
    save_case("2", 2, heart=HEART * 0, lung=LUNG * 0, both=HEART * 0)
    by_map = 'images = "{case}/ct.nii.gz"\nlabels = "{case}/both.nii.gz"\nmap = { heart = 1, lung = 2 }\n'
    body = by_map if label_map else PER_ORGAN
    message = refusal(body, BOTH)
    assert all(part in message for part in ("heart: a_2", "lung: a_2", 'empty = "absent"', 'empty = "unknown"'))
    cases = converted(f"{body}empty = {setting}", BOTH).table.cases
    assert cases["a_1"].marked == ("heart", "lung")
    assert (cases["a_2"].annotated, cases["a_2"].marked) == (annotated, ())


def test_a_structure_of_several_files_needs_them_all():
    save_case("1", 1, upper=HEART, lower=LUNG)
    save_case("2", 2, upper=HEART)
    body = 'images = "{case}/ct.nii.gz"\nmasks = { lung = ["{case}/upper.nii.gz", "{case}/lower.nii.gz"] }\n'
    assert "lung: a_2" in refusal(body, ["lung"])
    assert "lung: a_2" in refusal(body + 'empty = "absent"', ["lung"])
    result = converted(body + 'empty = { lung = "absent" }', ["lung"])
    same(labels(result), HEART + LUNG)
    same(labels(result, "a_2"), HEART)


def test_odd_names_are_handled_clutter_is_ignored_and_strays_are_listed():
    # macOS spells an accent as a character of its own.
    image, mask = "Zoë M. v1.2", unicodedata.normalize("NFD", "Zoë M. v1.2")
    save("i [new]/x.nii.gz", noise()).rename(f"i [new]/{image}.NII.GZ")
    save("m/x.nrrd", HEART).rename(f"m/{mask}.NRRD")
    save("m/orphan.nrrd", HEART)
    for clutter in (f"i [new]/._{image}.nii.gz", "m/.DS_Store", "m/Thumbs.db", "m/._x.nrrd"):
        Path(clutter).write_text("clutter")
    result = converted("images = 'i [new]\\{case}.nii.gz'\nmasks = { heart = \"m/{case}.nrrd\" }")
    assert list(result.table.cases) == ["a_Zoe_M__v1_2"]
    same(labels(result, "a_Zoe_M__v1_2"), HEART)
    assert "orphan.nrrd" in result.summary
    assert "._" not in result.summary


@pytest.mark.parametrize(("image", "mask"), [("{case}", "{case}_gt"), ("{case}_ct", "{case}")])
def test_images_and_masks_may_share_a_folder(image, mask):
    save(image.format(case=1) + ".nii.gz", noise())
    save(mask.format(case=1) + ".nii.gz", HEART)
    result = converted(f'images = "{image}.nii.gz"\nmasks = {{ heart = "{mask}.nii.gz" }}')
    assert list(result.table.cases) == ["a_1"]
    same(pixels(result), noise())


def test_paths_are_relative_to_the_sources_file(monkeypatch, tmp_path):
    save_case("1", 1, heart=HEART)
    path = write_sources(PER_ORGAN).absolute()
    monkeypatch.chdir(tmp_path)
    same(labels(convert(path, 7)), HEART)


@pytest.mark.parametrize("names", [("x y", "x_y"), ("X", "x")])
def test_two_cases_with_one_name_are_an_error(names):
    for seed, name in enumerate(names):
        save_case(name, seed, heart=HEART)
    assert "would both be named" in refusal(PER_ORGAN)


def test_a_structure_that_no_case_annotates_is_an_error():
    save_case("1", 1, heart=HEART)
    assert "No case annotates lung" in refusal(PER_ORGAN, BOTH)


def test_a_patient_and_a_copied_scan_stay_in_one_fold_across_sources():
    for seed, case in enumerate(["p1_ed", "p1_es", "p2_ed", "p3_ed", "p4_ed"]):
        save_case(f"a/{case}", seed, heart=HEART)
    save("b/p2/late.nii.gz", noise(9))
    save("b/p9/copy.nrrd", sitk.DICOMOrient(volume(noise(3, dtype=np.float32)), "ASL"))
    body = PER_ORGAN.replace("{case}", "a/{patient}_{case}") + '[sources.b]\nimages = "b/{patient}/{case}.*"'
    result = converted(body)
    held_out = sorted(sorted(set(result.table.cases) - set(split["train"])) for split in result.splits)
    assert held_out == [["a_p1_ed", "a_p1_es"], ["a_p2_ed", "b_late"], ["a_p3_ed", "b_copy"], ["a_p4_ed"]]
    assert not any(case.startswith("b_") for split in result.splits for case in split["val"])


def test_regions_put_a_liver_source_beside_a_liver_and_tumour_source():
    tumour = box((4, 5), (13, 15), (15, 18))
    save_case("a/1", 1, liver=LUNG)
    save_case("a/2", 2, tumour=tumour)
    save_case("b/1", 3, map=LUNG + tumour)
    save_case("b/2", 4, map=LUNG)
    body = PER_ORGAN.replace("{case}", "a/{case}") + (
        '[sources.b]\nimages = "b/{case}/ct.nii.gz"\nlabels = "b/{case}/map.nii.gz"\n'
        'map = { liver = [1, 2], tumour = 2 }\nempty = { tumour = "absent" }'
    )
    result = converted(body, ["tumour", "liver"], 'regions = { liver = "tumour" }')
    content = dataset_json(result)
    assert list(content["labels"].items()) == [("background", 0), ("liver", [1, 2]), ("tumour", 1)]
    assert content["regions_class_order"] == [2, 1]
    same(labels(result, "a_1"), 2 * LUNG)
    same(labels(result, "a_2"), tumour)
    same(labels(result, "b_1"), 2 * LUNG - tumour)
    annotated = {case: record.annotated for case, record in result.table.cases.items()}
    assert annotated == {"a_1": ("liver",), "a_2": ("tumour",), "b_1": ("liver", "tumour"), "b_2": ("liver", "tumour")}
    # A voxel stored as liver, by a source that outlines no tumour, may be either.
    assert LabelScheme.from_dataset_json(content).possible_values(annotated["a_1"])[2].tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("body", "top", "cause"),
    [
        ('images\xa0= "{case}.png"', "", "non-breaking spaces"),
        ('image = "{case}.png"', "", "Did you mean 'images'?"),
        ('images = "{case}.png"\nsize = [64, 64]', "", "Move it above"),
        ('images = "{case}.png"\nmasks = { haert = "{case}.gif" }', "", "Did you mean 'heart'?"),
        ('images = "{case}.png"\nmap = { heart = 1 }', "", "no `labels`"),
        ('images = "{case}.png"\nempty = "none"', "", "'absent' or 'unknown'"),
        ('images = "scans/1.png"', "", "has no {case}"),
        ('images = "{case}/{visit}.png"', "", "has {visit}"),
        ('images = "nowhere/{case}.png"', "", "No file matches 'nowhere/{case}.png'"),
        ('images = "C:\\Users\\{case}.png"', "", "write paths with /"),
        ('images = "data\\new/{case}.png"', "", "Write paths with /"),
        ('images = ["{case}.a", "{case}.b"]', "", "2 image patterns for 1 channels"),
        ("nnunet = 77", "", "no dataset 77"),
        (PER_ORGAN, 'regions = { heart = "heart" }', "inside itself"),
        (PER_ORGAN, "size = [64, 64]", "these are volumes"),
        (PER_ORGAN, "size = 64", "`size` is '64'"),
        (PER_ORGAN, 'presence = "gone.csv"', "no file"),
        (PER_ORGAN.replace("{structure}", "ct"), "", "needs {structure}"),
        ('images = "{case}/ct.nii.gz"\nlabels = "{case}/ct.nii.gz"', "", "both an image and its labels"),
        ('images = "{case}/ct.nii.gz"\nmasks = { heart = "1/{case}art.nii.gz" }', "", "pairs with an image"),
        ('images = "{case}/*.nii.gz"', "", "Narrow the pattern"),
    ],
)
def test_a_faulty_sources_file_says_what_to_do(body, top, cause):
    save_case("1", 1, heart=HEART)
    assert cause in refusal(body, top=top)


@pytest.mark.parametrize("structures", [["heart", "Heart"], ["heart", "background"], ["ignore"]])
def test_structures_need_names_of_their_own(structures):
    assert structures[-1].lower() in refusal(PER_ORGAN, structures).lower()


@pytest.mark.parametrize(
    ("encoding", "folder"), [("utf-8-sig", "Köln"), ("utf-16", "Köln"), ("cp1252", "Köln"), ("utf-8", "堪底壕栋")]
)
def test_the_sources_file_may_come_from_windows(encoding, folder):
    save_case(f"{folder}/1", 1, heart=HEART)
    path = write_sources(PER_ORGAN.replace("{case}", folder + "/{case}"))
    path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    same(labels(convert(path, 501)), HEART)


def test_names_cannot_lead_out_of_the_dataset(workspace):
    save_case("1", 1, heart=HEART)
    path = write_sources(PER_ORGAN)
    path.write_text(path.read_text().replace('"Test"', '"../x"').replace("sources.a", 'sources."../../b"'))
    assert (convert(path, 501).dataset.raw / "labelsTr/______b_1.nii.gz").parents[2] == workspace / "raw"
    with pytest.raises(RampError, match="1 to 999"):
        convert(path, 5010)


def test_an_inner_region_that_is_dropped_as_incomplete_leaves_no_hole_in_its_parent():
    solid, cystic = box((4, 5), (13, 15), (15, 18)), box((5, 6), (13, 15), (15, 18))
    save_case("1", 1, map=LUNG + solid + 2 * cystic)
    save_case("2", 2, map=LUNG + solid)
    body = 'images = "{case}/ct.nii.gz"\nlabels = "{case}/map.nii.gz"\nmap = { liver = 1, tumour = [2, 3] }\n'
    result = converted(body + 'empty = "unknown"', ["liver", "tumour"], 'regions = { liver = "tumour" }')
    assert result.table.cases["a_2"].annotated == ("liver",)
    same(labels(result, "a_2"), LUNG)


@pytest.mark.parametrize(
    ("meaning", "kept", "remark"), [("absent", 1, "taken for the whole"), ("unknown", 0, "dropped")]
)
def test_an_outline_that_lacks_a_value_is_kept_or_dropped_as_told_and_listed(meaning, kept, remark):
    save_case("1", 1, map=HEART + 2 * LUNG)
    save_case("2", 2, map=HEART)
    body = 'images = "{case}/ct.nii.gz"\nlabels = "{case}/map.nii.gz"\nmap = { heart = [1, 2] }\n'
    assert "heart: a_2" in refusal(body)
    result = converted(f'{body}empty = "{meaning}"')
    same(labels(result, "a_2"), HEART * kept)
    assert result.table.cases["a_2"].annotated == ("heart",) * kept
    assert f"Outlines of heart that lack a part, {remark}: a_2" in result.summary


def test_a_structure_whose_files_are_named_otherwise_in_a_source_is_listed():
    save_case("a/1", 1, heart=HEART, lungs=LUNG)
    save_case("b/1", 2, heart=HEART, lung=LUNG)
    first, second = (PER_ORGAN.replace("{case}", source + "/{case}") for source in "ab")
    assert "a has no mask file for: lung" in converted(f"{first}[sources.b]\n{second}", BOTH).summary
