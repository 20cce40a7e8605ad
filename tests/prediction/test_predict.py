"""`nnunet-ramp predict`, with a network that marks what is bright."""

import csv
import json
import os
import shutil
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from nnunet_ramp import RampError, evaluate, export, predict, prepare, restore
from nnunet_ramp.imaging.formats.readers import open_segments, read_header
from nnunet_ramp.imaging.formats.slicer import write_segments
from nnunet_ramp.imaging.mask_placement import place
from nnunet_ramp.prediction.predictor import Predictor
from tests.support import dicoms, stock
from tests.support.made_models import configuration, write_model
from tests.support.scan_files import HEART, contents, converted, dataset_json, noise, same, save, volume
from tests.support.workspace import ramp

pytestmark = pytest.mark.usefixtures("user_folder")

BODY = 'images = "i/{case}.*"\nmasks = { heart = "m/{case}.*" }'


def ct(mask=HEART):
    scan = (noise() // 20 + 400 * mask.astype(np.int16)).astype(np.int16)
    scan[:, 0] = -1000
    return scan


def bright_model(scan, mask, ending=".nii.gz", channel="CT"):
    for case in range(2):
        save(f"i/{case}{ending}", scan + case)
        save(f"m/{case}{ending}", mask)
    result = converted(BODY, channels=[channel])
    normalisation = ["CTNormalization" if channel == "CT" else "ZScoreNormalization"]
    patch, spacing = ((8, 16, 16), (3, 1.1, 0.8)) if scan.ndim == 3 else ((16, 16), (1, 1))
    made = configuration(patch, spacing, bright=True, normalization_schemes=normalisation)
    return write_model(result.dataset.results, dataset_json(result), made=made)


@pytest.fixture
def model():
    return bright_model(ct(), HEART)


def array(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def drawn(outlines, image):
    """The heart in a file of named outlines, on the image's grid."""
    segments = open_segments(Path(outlines))
    assert segments.names == ["heart"]
    return segments.draw(0, read_header(Path(image)))


def review_rows(folder="out"):
    with open(f"{folder}/review.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_raw_export_gets_contours_and_only_they_name_the_patient(model):
    for name in ("Smith4711", "Jones0815"):
        dicoms.write_patient(f"export/{name}", ct(), patient=name, PatientName=name)
        dicoms.write_patient(f"export/{name}", ct()[:2], patient=name, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
        dicoms.write_patient(f"export/{name}", noise(), patient=name, modality="MR")
    printed = ramp("predict", 501, "export", "-o", "out")
    files = sorted(Path("out").glob("*.rtstruct.dcm"))
    assert sorted(pydicom.dcmread(path).PatientID for path in files) == ["Jones0815", "Smith4711"]
    assert all(path.name in printed for path in files)
    others = {name: data for name, data in contents("out").items() if name.suffix != ".dcm"}
    assert {"review.csv", "review.html", "predictions.json"} < set(map(str, others))
    assert not [word for word in ("Smith", "Jones", "export") if word in repr((others, os.listdir("out")))]
    # As a source, the export and these contours give back the very voxels.
    for path in files:
        shutil.copy(path, "export")
        content = pydicom.dcmread(Path("export", path.name))
        content.ApprovalStatus = "APPROVED"
        content.save_as(Path("export", path.name))
    again = converted('dicom = "export"', channels=["CT"], dataset_id=502)
    assert [array(path).tolist() for path in (again.dataset.raw / "labelsTr").iterdir()] == [HEART.tolist()] * 2


@pytest.mark.parametrize("heights", [3 * np.arange(8), [0, 3, 6, 9, 15, 21, 27, 33]], ids=["even", "uneven"])
@pytest.mark.parametrize("shift", [(0, 0), (0, 1.1 / 3)], ids=["straight", "tilted"])
def test_every_format_holds_the_mask_on_the_original_slices(model, heights, shift):
    dicoms.write_series("scan", dicoms.moved(dicoms.series(ct()), heights, shift), "")
    formats = ["nifti", "slicer", "rtstruct", "seg"]
    result = predict(501, "scan", "out", formats=formats)
    (files,) = result.files.values()
    assert ("tilted gantry" in str(result)) == any(shift)
    prepare(501, "scan", "scans")
    os.mkdir("raw")
    stock.predict(model.folder, [0], "scans", "raw")
    restored = restore("scans", "raw", "restored", formats=formats)
    header = read_header(Path("scan"))
    for path in (*files, *restored):
        if path.suffix == ".dcm":
            patch, whole = place(drawn(path, "scan"), header.grid, set()), np.zeros(header.grid.shape, bool)
            whole[patch.box] = patch.voxels
            same(header.slices.from_grid(whole), HEART)
        else:
            same(array(path), HEART)
    assert len(restored) == 4
    same(drawn(files[1], "scan").voxels, HEART)


def test_other_files_get_their_mask_in_their_own_shape(model):
    affine = np.diag([0.8, 1.1, 3, 1])
    nibabel.save(nibabel.Nifti1Image(np.stack([ct().T, ct(HEART[::-1]).T], -1), affine), "beats.nii")
    affine[1, 2] = 1.1
    nibabel.save(nibabel.Nifti1Image(ct().T, affine), "sheared.nii")
    predict(501, ["beats.nii", "sheared.nii"], "out")
    prepare(501, ["beats.nii", "sheared.nii"], "scans")
    os.mkdir("raw")
    stock.predict(model.folder, [0], "scans", "raw")
    restore("scans", "raw", "restored")
    for folder in ("out", "restored"):
        for name, expected in (("beats_t0", HEART), ("beats_t1", HEART[::-1]), ("sheared", HEART)):
            same(nibabel.load(f"{folder}/{name}.nii.gz").get_fdata().T, expected)
        np.testing.assert_allclose(nibabel.load(f"{folder}/sheared.nii.gz").affine, affine, atol=1e-5)


def test_the_default_format_suits_a_2d_scan():
    picture = (200 * HEART[1] + 9).astype(np.uint8)
    bright_model(picture, HEART[1], ".png", "X-ray")
    save("new/picture.png", picture)
    tifffile.imwrite("new/deep.tif", picture / np.float32(7))
    dicoms.write("new/unnamed", dicoms.radiograph(picture.astype(np.uint16)))
    nibabel.save(nibabel.Nifti1Image(picture[None], np.diag([2, 0.5, 0.5, 1])), "new/slab.nii")
    files = {case: own[0] for case, own in predict(501, "new", "out").files.items()}
    for name in ("picture", "deep"):
        same(np.asarray(Image.open(files.pop(name))), HEART[1])
    same(nibabel.load(files.pop("slab")).get_fdata(), HEART[1:2])
    (radiograph,) = files.values()
    assert pydicom.dcmread(radiograph).Modality == "SEG"
    assert drawn(radiograph, "new/unnamed").voxels.sum() == HEART[1].sum()


def test_a_bad_scan_stops_no_other_and_a_rerun_adds_only_what_lacks(model, monkeypatch):
    for name in "abc":
        save(f"new/{name}.nii.gz", ct())
    Path("new/a.nii.gz").write_bytes(Path("new/a.nii.gz").read_bytes()[:-99])
    save("new/b.nii.gz", ct() + 1024)
    dicoms.write_patient("new", noise(), modality="MR")
    printed = ramp("predict", 501, "new", "-o", "out", status=2)
    assert all(cause in printed for cause in ("a.nii.gz cannot be read", "offset by 1024", "no volume that fits CT"))
    assert [(row["case"], row["findings"]) for row in review_rows()] == [
        *zip("ab", ["not predicted"] * 2, strict=True),
        ("c", ""),
    ]

    edited = save("out/c.nii.gz", 1 - HEART).read_bytes()
    for name in "ab":
        save(f"new/{name}.nii.gz", ct())
    calls, real = [], Predictor.predict
    monkeypatch.setattr(Predictor, "predict", lambda *given: calls.append(1) or real(*given))
    assert predict(501, "new/{case}.nii.gz", "out").kept == ("c",)
    assert (len(calls), [row["findings"] for row in review_rows()]) == (2, [""] * 3)
    predict(501, "new/c.nii.gz", "out", formats=["nifti", "slicer"])
    assert Path("out/c.nii.gz").read_bytes() == edited
    same(array("out/c.seg.nrrd"), HEART)

    save("new/c.nii.gz", ct(HEART[::-1]))
    assert "another scan" in predict(501, "new/c.nii.gz", "out").failures[0]
    predict(501, "new/c.nii.gz", "out", overwrite=True)
    same(array("out/c.nii.gz"), HEART[::-1])
    assert not Path("out/c.seg.nrrd").exists()
    assert [path.read_bytes() for path in Path("out/replaced").glob("*/c.nii.gz")] == [edited]

    save("new/c.nii.gz", ct() + 1024)
    assert predict(501, "new/c.nii.gz", "out", overwrite=True).failures
    assert not Path("out/c.nii.gz").exists()
    assert [row["findings"] for row in review_rows() if row["case"] == "c"] == ["not predicted"]

    shutil.rmtree("out/.review")
    for _ in range(2):
        assert "no record of" in predict(501, "new/a.nii.gz", "out").failures[0]


def test_masks_are_not_scored_against_a_dataset_that_numbers_its_structures_otherwise(model):
    predict(501, "i/{case}.nii.gz", "out")
    Path("out/predictions.json").write_text(json.dumps({"labels": {"lung": [1], "heart": [2]}}))
    with pytest.raises(RampError, match="numbers its structures"):
        evaluate(501, "out", references="m")


def test_the_parts_of_a_job_array_share_the_scans_and_the_review(model):
    for name in "abcde":
        save(f"new/{name}.nii.gz", ct())
    parts = [set(predict(501, "new", "new/out", part=(number, 3)).files) for number in (2, 3, 1)]
    assert parts == [{"b", "e"}, {"c"}, {"a", "d"}]
    assert sorted(row["case"] for row in review_rows("new/out")) == list("abcde")
    assert "such as 3/10" in ramp("predict", 501, "new", "-o", "out", "--part", "3", status=2)
    assert "from 1 to 3" in ramp("predict", 501, "new", "-o", "out", "--part", "0/3", status=2)


def test_masks_of_two_models_never_mix(model):
    other = write_model(model.folder.parent, model.dataset_json(), "other", other=configuration((8, 16, 16)))
    predict(501, "i", "out", "made")
    for scans, options in (("i", {}), ("i/0.nii.gz", {"overwrite": True})):
        with pytest.raises(RampError, match="another model"):
            predict(501, scans, "out", "other", **options)
    predict(501, "i", "out", "other", overwrite=True)
    assert other.name in json.loads(Path("out/predictions.json").read_text())["model"]
    assert not np.array_equal(array("out/0.nii.gz"), HEART)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ((501, "i", "-o", "m"), "holds other files"),
        ((501, "nowhere", "-o", "out"), "no file or folder"),
        ((501, "i", "-o", "out", "--format", "nifty"), "Did you mean 'nifti'"),
        ((501, "i", "-o", "out", "--format", "rtstruct"), "not known as DICOM"),
        ((501, "i", "-o", "out", "--format", "nifti", "png"), "no PNG can hold"),
        (("missing.zip", "i", "-o", "out"), "no file missing.zip"),
    ],
)
def test_what_cannot_work_is_refused_before_any_mask(model, given, cause):
    assert cause in ramp("predict", *given, status=2)
    assert not list(Path().glob("out/*.nii.gz"))


def test_an_export_predicts_from_its_zip_or_installed_with_no_dataset(model):
    from nnunetv2.model_sharing.model_import import install_model_from_zip_file

    export(501, "model.zip")
    shutil.rmtree(os.environ.pop("nnUNet_raw"))
    shutil.rmtree(model.folder.parent)
    save("new/turned.nrrd", sitk.DICOMOrient(volume(ct()), "RAS"))
    save("new/mr.nrrd", noise())
    from_zip = predict("model.zip", "new", "out")
    install_model_from_zip_file("model.zip")
    for result in (from_zip, predict(501, "new", "installed")):
        same(array(result.files["turned"][0]), HEART[:, ::-1, ::-1])
        assert "not in the Hounsfield units" in result.failures[0]
        assert result.review[0].masks[0].usual_size == pytest.approx([HEART.sum() * 2.64 / 1000] * 2, rel=1e-3)
    Path("model.zip").write_bytes(Path("model.zip").read_bytes()[:-99])
    with pytest.raises(RampError, match="Cannot unpack"):
        predict("model.zip", "new", "more")


def test_an_export_and_a_prepared_folder_of_version_0_2_1(model):
    """They had no predict.json and no profile, and recorded only each scan's path and grid."""
    exported = export(501, "new.zip")
    with zipfile.ZipFile("new.zip") as new, zipfile.ZipFile("old.zip", "w") as old:
        for name in new.namelist():
            if name.endswith("inference_instructions.txt"):
                old.writestr(name, exported.stock_commands[0])
            elif name.endswith("dataset.json"):
                old.writestr(
                    name, json.dumps({k: v for k, v in json.loads(new.read(name)).items() if k != "ramp_profile"})
                )
            elif not name.endswith((".py", "predict.json")):
                old.writestr(name, new.read(name))
    save("new/x.nrrd", sitk.DICOMOrient(volume(ct()), "RAS"))
    prepare(501, "new", "scans")
    save("new/offset.nrrd", ct() + 1024)
    assert "offset by 1024" in predict("old.zip", "new", "out").failures[0]

    record = json.loads(Path("scans/originals.json").read_text())
    case = {key: record["cases"]["x"][key] for key in ("path", "shape", "affine", "located")}
    Path("scans/originals.json").write_text(json.dumps({"ending": ".nii.gz", "channels": 1, "cases": {"x": case}}))
    os.mkdir("raw")
    stock.predict(model.folder, [0], "scans", "raw")
    assert "prepare` again" in ramp("restore", "scans", "raw", "-o", "restored", "--format", "slicer", status=2)
    ramp("restore", "scans", "raw", "-o", "restored")
    for folder in ("out", "restored"):
        same(array(f"{folder}/x.nii.gz"), HEART[:, ::-1, ::-1])


def test_regions_are_written_for_slicer_in_layers():
    labels = (HEART + (HEART & np.roll(HEART, 2, 2))).astype(np.uint8)
    labels[6] = 3
    structures = {"heart": (1, 2), "Höhle": (2,), "lung": (3,), "absent": (4,)}
    write_segments(Path("x.seg.nrrd"), labels, read_header(save("x.nrrd", ct())).grid, structures)
    segments = open_segments(Path("x.seg.nrrd"))
    assert segments.names == list(structures)
    for index, values in enumerate(structures.values()):
        same(segments.draw(index, None).voxels, np.isin(labels, values))
