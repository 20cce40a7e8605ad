"""Drafts, from `suggest` through a user's editor and back through `convert`. The network marks what is bright."""

import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy import ndimage

from nnunet_ramp import RampError, convert, suggest
from nnunet_ramp.imaging.dicom.rtstruct import write_rtstruct
from nnunet_ramp.imaging.dicom.series import open_series
from nnunet_ramp.imaging.formats.readers import read_header
from nnunet_ramp.imaging.formats.slicer import write_segments
from tests.support import dicoms
from tests.support.made_models import configuration, write_model
from tests.support.scan_files import (
    HEART,
    LUNG,
    box,
    converted,
    dataset_json,
    labels,
    laid_on,
    noise,
    same,
    save,
    tilted,
    volume,
)
from tests.support.workspace import ramp

pytestmark = pytest.mark.usefixtures("user_folder")

FILES = 'images = "i/{case}.*"\nmasks = "m/{case}_{structure}.*"'
CORRECTED = HEART | box((1, 4), (2, 9), (12, 16))
DRAFT = Path("drafts/a_2/heart.nii.gz")


def ct(seed, bright=HEART):
    scan = (noise(seed) // 20 + 400 * bright.astype(np.int16)).astype(np.int16)
    scan[:, 0] = -1000
    return scan


def with_model(body, structures=("heart", "lung"), top="", flat=False):
    result = converted(body, structures, top, channels=["XR" if flat else "CT"])
    shape = ((16, 16), (1, 1)) if flat else ((8, 16, 16), (3, 1.1, 0.8))
    normalisation = ["ZScoreNormalization" if flat else "CTNormalization"]
    made = configuration(*shape, bright=True, normalization_schemes=normalisation)
    write_model(result.dataset.results, dataset_json(result), made=made)
    return result


def files(body=FILES, direction=None, **options):
    """Case 1 has both structures, and case 2 lacks the heart."""
    for case in (1, 2):
        save(f"i/{case}.nii.gz", volume(ct(case), direction))
        save(f"m/{case}_lung.nii.gz", volume(LUNG, direction))
    save("m/1_heart.nii.gz", volume(HEART, direction))
    return with_model(body, **options)


def again():
    return convert("sources.toml", 502, overwrite=True)


def state(result, case="a_2", name="heart"):
    record = result.table.cases[case]
    return "real" if name in record.scored else "model" if name in record.annotated else "unlabelled"


def test_a_draft_lies_on_the_original_and_is_a_real_label_once_it_is_corrected():
    direction = tilted([90, 180], "zx").round()
    files(direction=direction)
    printed = ramp("suggest", 501, "--drafts", "-o", "next.csv")
    assert str(DRAFT.absolute()) in printed
    assert "score 0." in printed
    assert str(DRAFT.absolute()) in Path("next.csv").read_text()
    same(laid_on(sitk.ReadImage(DRAFT), sitk.ReadImage("i/2.nii.gz")), HEART)

    untouched = again()
    assert state(untouched) == "model"
    assert "kept as model-labelled: a_2" in untouched.summary
    same(labels(untouched, "a_2"), HEART + 2 * LUNG)
    assert suggest(502).pairs[0].reason.endswith("only model-labelled")

    save(DRAFT, volume(CORRECTED, direction))
    assert suggest(501, drafts=True).pairs[0].drafts == (DRAFT.absolute(),)
    corrected = again()
    assert (state(corrected), state(corrected, "a_1"), state(corrected, name="lung")) == ("real",) * 3
    same(labels(corrected, "a_2"), CORRECTED + 2 * LUNG)
    assert suggest(502).pairs == ()


def test_an_update_follows_each_draft_and_the_earlier_model_drafts_on():
    files()
    suggest(501, drafts=True)
    assert state(convert("sources.toml", 501, update=True)) == "model"
    save(DRAFT, CORRECTED)
    save("i/3.nii.gz", ct(3))
    result = convert("sources.toml", 501, update=True)
    assert sorted(result.changes.converted) == ["a_2", "a_3"]
    assert state(result) == "real"
    same(labels(result, "a_2"), CORRECTED + 2 * LUNG)

    (pair,) = suggest(501, structures="heart", drafts=True).pairs
    assert state(convert("sources.toml", 501, update=True), "a_3") == "model"
    pair.drafts[0].unlink()
    assert state(convert("sources.toml", 501, update=True), "a_3") == "unlabelled"

    save("m/3_liver.nii.gz", LUNG)
    converted(FILES, ["heart", "lung", "liver"], channels=["CT"], update=True)
    with pytest.raises(RampError, match="trained for other structures"):
        suggest(501, drafts=True)


def test_a_draft_that_an_editor_only_saved_again_stays_model_labelled():
    files()
    suggest(501, formats=["nifti", "slicer"])
    cropped = sitk.DICOMOrient(sitk.ReadImage(DRAFT)[1:15, 1:13, :6], "SAR")
    save(DRAFT.with_name("Heart.mha"), sitk.Cast(cropped, sitk.sitkFloat32) * 255)
    redrawn = ndimage.binary_dilation(HEART, np.ones((1, 3, 3))).astype(np.uint8)
    grid = read_header(DRAFT).grid
    write_segments(DRAFT.with_name("heart.seg.nrrd"), redrawn, grid, {"Segment_1": [1]})
    DRAFT.with_name("scene.mrml").write_text("<MRML/>")
    assert state(again()) == "model"

    save(DRAFT.with_name("my heart.nii.gz"), CORRECTED)
    assert "named after no structure" in again().summary
    write_segments(DRAFT.with_name("Segmentation.seg.nrrd"), CORRECTED, grid, {"Heart": [1], "scribble": [2]})
    same(labels(result := again(), "a_2"), CORRECTED + 2 * LUNG)
    assert state(result) == "real"
    save(DRAFT, box((1, 4), (2, 9), (3, 7)))
    with pytest.raises(RampError, match="different corrections of heart"):
        again()


@pytest.mark.parametrize("lost", ["drafts", "nnunet"])
def test_a_draft_is_known_among_the_sources_own_masks(lost, workspace):
    files()
    suggest(501, drafts=True)
    shutil.move(DRAFT, "m/2_heart.nii.gz")
    shutil.rmtree("drafts" if lost == "drafts" else workspace / "raw/.draft_records")
    Path("sources.toml").write_text(Path("sources.toml").read_text().replace("sources.a", "sources.b"))
    result = again()
    assert (state(result, "b_1"), state(result, "b_2")) == ("real", "model")
    save("m/2_heart.nii.gz", CORRECTED)
    assert state(again(), "b_2") == "real"


def test_a_draft_takes_nothing_from_a_persons_outline():
    files()
    suggest(501, drafts=True)
    larger = box((0, 7), (7, 18), (3, 22))
    save("m/2_lung.nii.gz", larger)
    same(labels(again(), "a_2"), np.where(larger, 2, HEART))

    save("m/2_lung.nii.gz", LUNG)
    save("m/2_heart.nii.gz", CORRECTED)
    same(labels(result := again(), "a_2"), CORRECTED + 2 * LUNG)
    assert state(result) == "real"
    save(DRAFT, box((1, 4), (2, 9), (3, 7)))
    same(labels(result := again(), "a_2"), CORRECTED + 2 * LUNG)
    assert "that the source has an outline for, left out: a_2" in result.summary


def test_a_draft_changes_no_region_around_it_or_inside_it():
    files()
    suggest(501, drafts=True)
    sources = Path("sources.toml").read_text()
    save("m/1_lung.nii.gz", CORRECTED)
    save("m/2_lung.nii.gz", outer := box((0, 8), (1, 6), (1, 20)))
    Path("sources.toml").write_text('regions = { lung = ["heart"] }\n' + sources)
    same(labels(again(), "a_2"), outer * (2 - HEART))

    for case in (1, 2):
        save(f"m/{case}_lung.nii.gz", inner := box((2, 3), (3, 6), (4, 8)))
    Path("sources.toml").write_text('regions = { heart = ["lung"] }\n' + sources)
    same(labels(result := again(), "a_2"), HEART + inner)
    assert (state(result), state(result, name="lung")) == ("model", "real")


def test_the_drafts_of_a_unions_parts_divide_it_and_leave_it_as_it_was_drawn():
    for case in (1, 2):
        save(f"i/{case}.nii.gz", ct(case))
    save("m/1_heart.nii.gz", HEART)
    save("m/1_lung.nii.gz", LUNG)
    save("m/2_both.nii.gz", CORRECTED | LUNG)
    with_model(FILES, top='unions = { both = ["lung", "heart"] }')
    pairs = suggest(501, drafts=True).pairs
    assert [pair.reason.endswith("only as a part of both") for pair in pairs] == [True, True]
    same(sum(sitk.GetArrayFromImage(sitk.ReadImage(pair.drafts[0])) for pair in pairs), CORRECTED | LUNG)
    untouched = again()
    assert untouched.table.cases["a_2"].annotated == untouched.table.cases["a_2"].scored == ("both",)
    same(labels(untouched, "a_2") > 0, CORRECTED | LUNG)

    save(DRAFT, CORRECTED)
    same(labels(corrected := again(), "a_2"), CORRECTED + 2 * LUNG)
    assert corrected.table.cases["a_2"].scored == ("heart", "both")


def test_a_draft_that_cannot_be_told_from_a_correction_is_refused(workspace):
    files()
    suggest(501, drafts=True)
    shutil.copy(DRAFT, "m/2_lung.nii.gz")
    with pytest.raises(RampError, match="is read as lung, but holds the model's draft of heart"):
        again()
    for folder in (Path("drafts"), workspace / "raw"):
        shutil.rmtree(folder / ".draft_records")
    with pytest.raises(RampError, match="no record of a draft"):
        again()


def test_an_empty_draft_says_nothing_and_an_erased_one_follows_the_source():
    save("i/3.nii.gz", ct(3))
    files(FILES + '\nempty = "absent"')
    pairs = {(pair.case, pair.structure): pair for pair in suggest(501, drafts=True).pairs}
    assert pairs["a_3", "lung"].findings == ("missing",)
    shutil.copy("drafts/a_3/lung.nii.gz", "m/3_lung.nii.gz")
    save(DRAFT, 0 * HEART)
    result = again()
    assert (state(result, "a_3"), state(result, "a_3", "lung")) == ("model", "unlabelled")
    assert (state(result), result.table.cases["a_2"].empty) == ("real", ("heart",))


def test_a_draft_keeps_to_its_weak_label():
    Path("presence.csv").write_text("case,heart\na_2,3..4\n")
    files(top='presence = "presence.csv"')
    (pair,) = suggest(501, drafts=True).pairs
    assert pair.reason.endswith("only a weak label")
    same(labels(again(), "a_2") == 1, HEART & box((2, 4)))
    for cell in ("4..4", "no"):
        Path("presence.csv").write_text(f"case,heart\na_2,{cell}\n")
        assert not (labels(result := again(), "a_2") == 1).any()
        assert not result.table.cases["a_2"].model_labelled


def test_a_scan_that_has_changed_or_gone_gets_no_draft():
    files()
    with pytest.raises(RampError, match="no PNG can hold"):
        suggest(501, formats="png")
    save("i/2.nii.gz", ct(2)[:, ::-1].copy())
    with pytest.raises(RampError, match="has changed since"):
        suggest(501, drafts=True)
    Path("i/2.nii.gz").unlink()
    with pytest.raises(RampError, match="no longer at"):
        suggest(501, drafts=True)
    assert not DRAFT.exists()


def test_the_draft_of_a_scaled_picture_has_the_originals_size():
    heart = np.kron(HEART[1], np.ones((4, 4), np.uint8))
    for case in (1, 2):
        save(f"i/{case}.png", heart * 200 + noise(case, heart.shape, np.uint8) // 10)
    save("m/1_heart.png", heart)
    with_model(FILES, ["heart"], 'size = [20, 24]\ndrafts = "to_do"', flat=True)
    (path,) = suggest(501, drafts=True).pairs[0].drafts
    assert path == Path("to_do/a_2/heart.png").absolute()
    drawn = np.array(Image.open(path))
    assert drawn.max() == 255
    assert ((drawn > 0) != heart).sum() < 0.05 * heart.sum()
    Image.open(path).convert("RGB").save("m/2_heart.jpg")
    assert state(again()) == "model"
    drawn[50:60, 60:70] = 255
    save(path, drawn)
    assert state(again()) == "real"


@pytest.fixture
def export():
    """The scan of patient 2, who lacks the heart. The clinic's `map` has a name of its own for that."""
    dicoms.write_patient("export/1", ct(1), HEART + 2 * LUNG, {"Herz": 1, "Lunge": 2}, patient="p1")
    dicoms.write_patient("export/2", ct(2), LUNG, {"Lunge": 1}, patient="p2")
    with_model('dicom = "export"\nmap = { heart = "Herz", lung = "Lunge" }')
    slices = [path for path in Path("export/2").iterdir() if pydicom.dcmread(path).Modality == "CT"]
    return open_series(Path("export/2"), slices)


def planned(path, scan, mask, name, **attributes):
    """A structure set as a planning system exports it."""
    write_rtstruct(Path(path), mask, {name: [1]}, scan)
    content = pydicom.dcmread(path)
    content.update({"Manufacturer": "Planner", "StructureSetLabel": "Plan 2"} | attributes)
    content.save_as(path)


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_a_dicom_draft_comes_back_from_its_folder_or_from_the_export(export, kind):
    (pair,) = suggest(501, formats=kind).pairs
    same(labels(result := again(), pair.case), HEART + 2 * LUNG)
    assert state(result, pair.case) == "model"

    content = pydicom.dcmread(pair.drafts[0])
    content.update({"Manufacturer": "Planner", "ApprovalStatus": "APPROVED"})
    content.save_as("export/approved")
    shutil.rmtree("drafts")
    assert state(again(), pair.case) == "model"

    planned("export/prediction", export, box((1, 4), (2, 9), (3, 7)), "heart", StructureSetLabel="AUTO_RESEARCH")
    planned("export/corrected", export, CORRECTED, "heart", StructureSetLabel="AUTO_DRAFT")
    same(labels(result := again(), pair.case), CORRECTED + 2 * LUNG)
    assert (state(result, pair.case), state(result, pair.case, "lung")) == ("real", "real")


@pytest.mark.parametrize("rule", ["", "outlines = { newest = true }", 'doubled = "join"'])
def test_a_newer_set_with_an_untouched_draft_is_no_rival_to_a_persons(export, rule):
    (pair,) = suggest(501, drafts=True).pairs
    Path("sources.toml").write_text(Path("sources.toml").read_text() + rule)
    planned("export/renamed", export, HEART, "Herz", StructureSetDate="20990101")
    assert state(again(), pair.case) == "model"
    smaller = box((1, 4), (2, 9), (3, 7))
    planned("export/drawn", export, smaller, "Herz", StructureSetDate="20200101")
    same(labels(result := again(), pair.case), smaller + 2 * LUNG)
    assert state(result, pair.case) == "real"


def test_a_draft_on_tilted_and_uneven_slices_is_known_again():
    dicoms.write_patient("export/1", ct(1), HEART, {"heart": 1}, patient="p1")
    dicoms.write_series("export/2", dicoms.moved(dicoms.series(ct(2)), dicoms.UNEVEN, (0, 0.3)))
    with_model('dicom = "export"', ["heart"])
    (pair,) = suggest(501, formats=["rtstruct", "seg", "nifti", "slicer"]).pairs
    assert len(pair.drafts) == 4
    assert state(again(), pair.case) == "model"
