import io
import json

import numpy as np
import pytest
import SimpleITK as sitk
from matplotlib.colors import to_rgb
from PIL import Image

from nnunet_ramp import RampError, inspect
from nnunet_ramp.annotation.colours import structure_colours
from nnunet_ramp.display.planes import Plane, fullest_plane
from nnunet_ramp.report.dataset.mixes import draw_cases, mix
from nnunet_ramp.report.scans import Scans
from nnunet_ramp.storage.folders import Dataset
from tests.support.phantoms import ONE_EACH, STRUCTURES, edit_json, write_dataset
from tests.support.workspace import run_command

VOLUME = (12, 24, 24)


@pytest.fixture(autouse=True)
def _few_pictures(monkeypatch, workspace):
    monkeypatch.setattr("nnunet_ramp.report.dataset.inspect.MIXES", 1)
    monkeypatch.setattr("nnunet_ramp.report.dataset.inspect.OVERLAYS_PER_SOURCE", 1)


def rewrite(folder, case, change, kinds=("imagesTr", "labelsTr")):
    for kind in kinds:
        for path in (folder / kind).glob(f"{case}*"):
            sitk.WriteImage(change(sitk.ReadImage(path)), path)


def on_voxels(change):
    def apply(image):
        changed = sitk.GetImageFromArray(np.ascontiguousarray(change(sitk.GetArrayFromImage(image))))
        changed.CopyInformation(image)
        return changed

    return apply


def coloured(picture, structure):
    """Where the picture shows the structure's outline, as rows and columns from 0 to 1."""
    pixels = np.array(Image.open(io.BytesIO(picture.png)).convert("RGB")) / 255
    close = abs(pixels - to_rgb(structure_colours(STRUCTURES)[structure])).max(axis=2) < 0.03
    return np.argwhere(close) / close.shape


def test_a_clean_dataset_before_planning(browse):
    folder = write_dataset(1, [*ONE_EACH, ()])
    inspection = inspect(1)
    assert inspection.problems == []
    assert inspection.path == folder / "inspection.html"
    assert "left_ball 3 - - -" in " ".join(inspection.summary.split())
    (picture,) = inspection.overlays["left_ball"]
    np.testing.assert_allclose(coloured(picture, "left_ball").mean(axis=0), (0.35, 0.75), atol=0.06)
    assert len(coloured(picture, "right_ball")) == 0

    page = browse(inspection.path)
    assert "fold 4" in page["text"]
    assert len(page["widths"]) == 4 + 4
    assert min(page["widths"]) > 150
    assert page["overflow"] == 0


def test_folds_are_those_that_training_will_read():
    folder = write_dataset(1)
    cases = [f"case_{number:03d}" for number in range(9)]
    (folder / "splits_final.json").write_text(json.dumps([{"train": cases[3:], "val": cases[:3]}]))
    assert "cases 6 / 3" in " ".join(inspect(1).summary.split())
    Dataset.find(1).preprocessed.mkdir()
    (Dataset.find(1).preprocessed / "splits_final.json").write_text(
        json.dumps([{"train": cases[4:], "val": cases[:4]}])
    )
    assert "cases 5 / 4" in " ".join(inspect(1).summary.split())


@pytest.mark.parametrize("reader", ["SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient"])
@pytest.mark.parametrize("stored", ["LPS", "RAI", "PLS", "SRA"])
def test_slices_are_shown_as_a_radiologist_expects(reader, stored):
    folder = write_dataset(1, [STRUCTURES], VOLUME, spacing=(4.0, 1.0, 1.0))
    expected = sitk.GetArrayFromImage(sitk.ReadImage(folder / "labelsTr" / "case_000.nii.gz"))
    rewrite(folder, "case_000", lambda image: sitk.DICOMOrient(image, stored))
    edit_json(folder / "dataset.json", lambda content: content.update(overwrite_image_reader_writer=reader))
    scans = Scans.find_raw(Dataset.find(1))
    labels, grid = scans.label_map(scans.files["case_000"].label)
    plane = fullest_plane(grid, labels > 0)
    assert plane.letters == ("A", "R")
    assert any(np.array_equal(plane.cut(labels), axial) for axial in expected if axial.any())

    coronal = Plane(grid, int(np.argmax(abs(grid.directions[:, 1]))), 0)
    assert (coronal.letters, coronal.aspect) == (("S", "R"), 4)
    heights = np.indices(labels.shape).transpose(1, 2, 3, 0) @ grid.directions[:, 2]
    assert (np.diff(coronal.cut(heights), axis=0) < 0).all()


def test_ct_is_windowed_around_its_structures():
    folder = write_dataset(1, ONE_EACH[:3], VOLUME)
    rewrite(folder, "case_000", lambda image: sitk.Cast(image, sitk.sitkInt16) * 10 - 1200, ["imagesTr"])
    quartiles = {"0": {"left_ball": [40, 80], "bar": [-20, 10]}}
    edit_json(folder / "dataset.json", lambda content: content.update(ramp_ct_quartiles=quartiles))
    image, _ = Scans.find_raw(Dataset.find(1)).image("case_000")
    assert (image.min(), image.max()) == (-220, 280)


def test_both_ends_of_a_range_are_shown():
    folder = write_dataset(1, ONE_EACH[:3], VOLUME)
    ramp = np.arange(12, dtype=np.uint8)[:, None, None] * 20
    rewrite(folder, "case_000", on_voxels(lambda voxels: np.broadcast_to(ramp, voxels.shape)), ["imagesTr"])
    ranges = {"bar": {"axis": 0, "start": 3, "stop": 9}, "right_ball": {"axis": 0, "start": 0, "stop": 5}}
    edit_json(folder / "dataset.json", lambda content: content["ramp"]["cases"]["case_000"].update(presence=ranges))
    bar, ball = inspect(1, cases=["case_000"]).ranges
    assert (bar.structure, bar.length, bar.indices, ball.indices) == ("bar", 6, [2, 3, 8, 9], [0, 4, 5])
    assert [picture.caption.split()[-1] for picture in bar.pictures] == ["absent", "present", "present", "absent"]
    brightness = [Image.open(io.BytesIO(picture.png)).convert("L").getpixel((100, 330)) for picture in bar.pictures]
    np.testing.assert_allclose(brightness, np.array([2, 3, 8, 9]) * 255 / 10, atol=2)


def test_a_mixed_sample_takes_each_structure_from_its_own_case():
    write_dataset(1)
    scans, rng = Scans.find_raw(Dataset.find(1)), np.random.default_rng(0)
    drawn = draw_cases(scans, rng)
    assert sorted(name for names in drawn.values() for name in names) == sorted(STRUCTURES)
    sample = mix(scans, drawn, rng)
    images = []
    for case, (name,) in drawn.items():
        image, mask = scans.image(case)[0][0], scans.mask(scans.labels(case).values, name)[0]
        images.append((image - image.mean()) / image.std())
        np.testing.assert_allclose(sample.target[name], mask, atol=1e-6)
        np.testing.assert_allclose(sample.image[mask], images[-1][mask], atol=1e-4)
    background = sum(sample.target.values()) == 0
    np.testing.assert_allclose(sample.image[background], np.mean(images, axis=0)[background], atol=1e-4)


def table_of(folder, case, **change):
    edit_json(folder / "dataset.json", lambda content: content["ramp"]["cases"][case].update(change))


def shrink(labels):
    labels.flat[np.flatnonzero(labels)[5:]] = 0
    return labels


def as_ct(folder):
    edit_json(folder / "dataset.json", lambda content: content.update(channel_names={"0": "CT"}))
    for number in range(1, 15):
        rewrite(folder, f"case_{number:03d}", lambda image: sitk.Cast(image, sitk.sitkInt16) - 150, ["imagesTr"])


def planned_earlier(folder):
    Dataset.find(1).preprocessed.mkdir()
    (Dataset.find(1).preprocessed / "dataset.json").write_text((folder / "dataset.json").read_text())
    table_of(folder, "case_000", patient=1)


def one_patient(folder):
    for number in range(2, 15, 3):
        table_of(folder, f"case_{number:03d}", patient=1)


FAULTS = {
    "left_ball is drawn in case_000": lambda folder: table_of(folder, "case_000", annotated=[]),
    "bar is listed as outlined in case_000": lambda f: table_of(f, "case_000", annotated=["left_ball", "bar"]),
    "would see case_003 flipped": lambda f: rewrite(f, "case_003", lambda image: sitk.DICOMOrient(image, "RPS")),
    "left_ball lies on one side in case_003": lambda f: rewrite(f, "case_003", on_voxels(lambda v: v[..., ::-1])),
    "larger than usual in case_002": lambda folder: rewrite(folder, "case_002", on_voxels(shrink), ["labelsTr"]),
    "The CT of case_000 has": as_ct,
    "changed since it was preprocessed": planned_earlier,
    "bar is outlined in 1 patient:": one_patient,
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_gives_its_own_problem_and_no_other(message, monkeypatch):
    monkeypatch.setattr("nnunet_ramp.report.dataset.inspect.MIXES", 0)
    FAULTS[message](write_dataset(1, ONE_EACH[:3] * 5, VOLUME))
    inspection = inspect(1, cases=["case_000"])
    (problem,) = inspection.problems
    assert message in problem
    assert problem in str(inspection)


def test_bad_input_is_named():
    folder = write_dataset(1)
    with pytest.raises(RampError, match="has no case case_9"):
        inspect(1, cases=["case_9"])
    (folder / "imagesTr" / "case_004_0000.png").write_bytes(b"cut off")
    with pytest.raises(RampError, match=r"Cannot read .*case_004_0000\.png"):
        inspect(1)
    (folder / "imagesTr" / "case_004_0000.png").unlink()
    with pytest.raises(RampError, match="case_004"):
        inspect(1)
    assert not (folder / "inspection.html").exists()


@pytest.mark.commands
def test_the_command_replaces_its_own_page(tmp_path):
    write_dataset(1, [STRUCTURES] * 3)
    page = inspect(1, tmp_path / "look.html").path
    printed = run_command("nnunet-ramp", "inspect", 1, "-o", page, "--case", "case_002")
    assert "Annotated cases per source" in printed
    assert 'alt="case_002"' in page.read_text()
    assert 'alt="case_000"' not in page.read_text()
