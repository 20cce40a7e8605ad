"""Each script on small files, laid out as they are downloaded."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy.spatial.transform import Rotation

from nnunet_ramp import inspect
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.folders import Dataset, read_json
from tests.support import stock

SCRIPTS = Path(__file__).parents[2] / "dataset_conversion"
WHS_VALUES = (205, 420, 500, 550, 600, 820, 850)


@pytest.fixture
def script(workspace, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)

    def run(name, *arguments, dataset=1):
        importlib.import_module(name).main([*map(str, arguments), "-d", str(dataset)])
        return Dataset.find(dataset)

    return run


@pytest.fixture
def download(tmp_path):
    return tmp_path / "My downloads [2024]"


def volume(number, values):
    """`(z, y, x)` arrays. Structure k is a block in slices k + 1 and k + 2, at the intensity 100 (k + 1)."""
    labels = np.zeros((12, 20, 24), np.int16)
    image = np.random.default_rng(number).integers(1, 40, labels.shape).astype(np.int16)
    image[:, -1] = -250  # A CT has negative values. In 8 bits this is a dark 6.
    for place, value in enumerate(values):
        block = np.s_[place + 1 : place + 3, 3:9, 1 + 3 * place : 4 + 3 * place]
        labels[block], image[block] = value, 100 * (place + 1)
    return image, labels


def save_nifti(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array.T, np.diag([1.5, 1.5, 5, 1]) if affine is None else affine), path)


def read(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def assert_labels_lie_on_images(dataset, ending=".nii.gz"):
    """Training labels hold exactly what the table lists, and test labels hold everything."""
    structures = list(dataset.dataset_json()["labels"])[1:]
    expected = {("Tr", case): record.annotated for case, record in OpenDataset.find(dataset).table.cases.items()}
    expected |= {("Ts", case): structures for case in held_out(dataset)}
    for (part, case), annotated in expected.items():
        image = read(dataset.raw / f"images{part}" / f"{case}_0000{ending}")
        full = np.where(image >= 100, image // 100, 0)
        kept = np.isin(full, [structures.index(name) + 1 for name in annotated])
        assert np.array_equal(read(dataset.raw / f"labels{part}" / f"{case}{ending}"), full * kept), case


def held_out(dataset):
    return sorted(path.name.partition(".")[0] for path in dataset.raw.glob("labelsTs/*"))


def by_source(dataset):
    sources = {}
    for case, record in OpenDataset.find(dataset).table.cases.items():
        sources.setdefault(record.source, []).append(case.removeprefix(f"{record.source}_"))
    return sources


def lay_out_acdc(folder, patients=10, affine_of=lambda number: None):
    for number in (*range(1, patients + 1), 101):
        patient = folder / "database" / ("training" if number <= 100 else "testing") / f"patient{number:03d}"
        for frame in (1, 12):
            image, labels = volume(number * 100 + frame, (1, 2, 3))
            save_nifti(patient / f"{patient.name}_frame{frame:02d}.nii.gz", image, affine_of(number))
            save_nifti(patient / f"{patient.name}_frame{frame:02d}_gt.nii.gz", labels, affine_of(number))
        save_nifti(patient / f"{patient.name}_4d.nii.gz", np.stack([image] * 3))
        (patient / "Info.cfg").write_text("ED: 1\nES: 12\n")


def test_acdc_hides_labels_by_patient_and_keeps_a_test_set(script, download, capsys):
    lay_out_acdc(download)
    dataset = script("acdc", download, "--per-structure", 2, "--unlabelled", "--weak-labels")
    printed = capsys.readouterr().out
    assert_labels_lie_on_images(dataset)
    patients = {source: {case[:10] for case in cases} for source, cases in by_source(dataset).items()}
    patients["test"] = {case[5:15] for case in held_out(dataset)}
    assert [len(own) for own in patients.values()] == [2, 2, 2, 2, 2]
    assert set().union(*patients.values()) == {f"patient{number:03d}" for number in range(1, 11)}
    for split in read_json(dataset.raw / "splits_final.json"):
        assert not {case[-18:-8] for case in split["train"]} & {case[-18:-8] for case in split["val"]}

    ranges = {"right_ventricle": (1, 3), "myocardium": (2, 4), "left_ventricle": (3, 5)}
    for record in OpenDataset.find(dataset).table.cases.values():
        hidden = {name: span for name, span in ranges.items() if name not in record.annotated}
        assert {name: (span.start, span.stop) for name, span in record.presence.items()} == hidden

    assert inspect(1, cases=[next(iter(OpenDataset.find(dataset).table.cases))]).summary in printed
    assert [path.name for path in dataset.raw.parent.iterdir()] == [dataset.name]
    stock.plan_and_preprocess(1, verify=True)
    assert "warning" not in capsys.readouterr().out.lower()


def test_the_seed_picks_the_training_patients_and_never_the_test_set(script, download):
    lay_out_acdc(download)
    first, again, other = (
        script("acdc", download, "--per-structure", 1, 2, 1, "--seed", seed, dataset=number)
        for number, seed in enumerate((3, 3, 4), start=1)
    )
    assert [len(cases) for cases in by_source(first).values()] == [2, 4, 2]
    assert by_source(first) == by_source(again) != by_source(other)
    assert held_out(first) == held_out(other)
    assert not any(record.presence for record in OpenDataset.find(first).table.cases.values())


def test_oblique_test_scans_are_turned_like_the_training_scans(script, download, tmp_path):
    def affine_of(number):
        affine = np.eye(4)
        turn = Rotation.from_euler("xy", (45, 35), degrees=True).as_matrix()
        affine[:3, :3] = turn * ([-1.5, 1.5, -8] if number == 4 else [1.5, 1.5, 8])
        return affine

    lay_out_acdc(download, 4, affine_of)
    (tmp_path / "test.txt").write_text("\ufeffpatient004_frame01\r\n", encoding="utf-8")
    dataset = script("acdc", download, "--test-list", tmp_path / "test.txt")
    assert held_out(dataset) == ["test_patient004_frame01", "test_patient004_frame12"]
    directions = [sitk.ReadImage(path).GetDirection() for path in dataset.raw.glob("*T[rs]/*")]
    np.testing.assert_allclose(directions, [directions[0]] * 16, atol=1e-4)
    assert_labels_lie_on_images(dataset)


@pytest.mark.parametrize("modality", ["ct", "mr"])
def test_mmwhs(script, download, modality):
    for kind in ("ct", "mr"):
        for number in range(1001, 1006):
            image, labels = volume(number, WHS_VALUES)
            save_nifti(download / f"{kind}_train" / f"{kind}_train_{number}_image.nii.gz", image)
            # A label file stored in the other slice order must still give the image's slice numbers.
            flipped = np.diag([1.5, 1.5, -5, 1])
            flipped[2, 3] = 55
            save_nifti(download / f"{kind}_train" / f"{kind}_train_{number}_label.nii.gz", labels[::-1], flipped)
    complete = script("mmwhs", modality, download)
    assert complete.dataset_json()["channel_names"] == {"0": modality.upper()}
    assert [case[:2] for case in by_source(complete)["complete"]] == [modality] * 4
    assert_labels_lie_on_images(complete)

    chosen = ["left_ventricle", "right_ventricle", "left_atrium"]
    options = ["--structures", *chosen, "--per-structure", 1, "--weak-labels"]
    partial = script("mmwhs", modality, download, *options, dataset=2)
    (case,) = held_out(partial)
    image, labels = read(partial.raw / f"imagesTs/{case}_0000.nii.gz"), read(partial.raw / f"labelsTs/{case}.nii.gz")
    assert [np.unique(image[labels == value]).tolist() for value in (1, 2, 3)] == [[300], [500], [200]]
    record = next(own for own in OpenDataset.find(partial).table.cases.values() if own.source == "only_left_ventricle")
    assert (record.presence["left_atrium"].start, record.presence["left_atrium"].stop) == (2, 4)


def test_atrium_in_the_semi_supervised_setting(script, download):
    for number in range(11):
        folder = download / ("Training Set" if number else "Testing Set") / f"{number:02d}SR5RBREL16DQ6M8LWS"
        folder.mkdir(parents=True)
        image, labels = volume(number, [255])
        for name, array in (("lgemri", image), ("laendo", labels), ("lawall", labels[::-1])):
            sitk.WriteImage(sitk.GetImageFromArray(array.astype(np.uint8)), folder / f"{name}.nrrd")
    dataset = script("atrium", download, "--labelled", 3, "--unlabelled", "--weak-labels")
    assert {source: len(cases) for source, cases in by_source(dataset).items()} == {"complete": 3, "unlabelled": 5}
    assert len(held_out(dataset)) == 2
    assert_labels_lie_on_images(dataset)


def lay_out_task(folder, channels):
    for number in range(1, 6):
        image, labels = volume(number, (1, 2) if number != 2 else (1,))
        stack = np.stack([image + 1000 * channel for channel in range(len(channels))])
        save_nifti(folder / "imagesTr" / f"organ_{number:02d}.nii.gz", stack if len(channels) > 1 else image)
        save_nifti(folder / "labelsTr" / f"organ_{number:02d}.nii.gz", labels)
        (folder / "imagesTr" / f"._organ_{number:02d}.nii.gz").write_bytes(b"\0\5\26\7")
    save_nifti(folder / "imagesTs" / "organ_99.nii.gz", image)
    labels = {"0": "background", "2": "non-enhancing tumor", "1": "PZ"}
    (folder / "dataset.json").write_text(json.dumps({"modality": dict(enumerate(channels)), "labels": labels}))


@pytest.mark.parametrize("channels", [["CT"], ["T2", "ADC"]])
def test_decathlon(script, download, tmp_path, channels):
    lay_out_task(download / "Task05_Prostate", channels)
    (tmp_path / "test.txt").write_text("organ_05")
    dataset = script("decathlon", download / "Task05_Prostate", "--test-list", tmp_path / "test.txt")
    assert dataset.name == "Dataset001_Prostate"
    assert list(dataset.dataset_json()["channel_names"].values()) == channels
    assert dataset.dataset_json()["labels"] == {"background": 0, "pz": 1, "non_enhancing_tumor": 2}
    assert OpenDataset.find(dataset).table.cases["complete_organ_02"].empty == ("non_enhancing_tumor",)
    assert_labels_lie_on_images(dataset)
    for stem in ("imagesTr/complete_organ_01", "imagesTs/test_organ_05"):
        first, last = (read(dataset.raw / f"{stem}_{index:04d}.nii.gz") for index in (0, len(channels) - 1))
        assert np.array_equal(last, first + 1000 * (len(channels) - 1))


def lay_out_jsrt(folder, raw):
    boxes = {"left lung": np.s_[8:40, 40:56], "right lung": np.s_[8:40, 8:24], "heart": np.s_[44:56, 24:44]}
    for number, case in enumerate(("JPCLN001", "JPCLN002", "JPCLN003", "JPCNN001")):
        shown = np.full((64, 64), 10 + number, np.uint16)
        for value, (name, box) in enumerate(boxes.items(), start=1):
            mask = np.zeros((64, 64), np.uint8)
            mask[box], shown[box] = 255, 100 * value + 50
            path = folder / "scratch" / f"fold{number % 2 + 1}" / "masks" / name / f"{case}.gif"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(mask.repeat(16, 0).repeat(16, 1)).save(path)
        (folder / "All247images").mkdir(exist_ok=True)
        if raw:
            (4095 - shown.repeat(32, 0).repeat(32, 1)).astype(">u2").tofile(folder / "All247images" / f"{case}.IMG")
        else:
            Image.fromarray(shown.repeat(4, 0).repeat(4, 1)).save(folder / "All247images" / f"{case}.png")


@pytest.mark.parametrize("raw", [True, False])
def test_jsrt(script, download, raw):
    lay_out_jsrt(download, raw)
    options = ["--size", 64, "--test", 1, "--per-structure", 1, "--weak-labels"]
    dataset = script("jsrt", download / "All247images", download / "scratch", *options)
    (case,) = held_out(dataset)
    image, labels = read(dataset.raw / "imagesTs" / f"{case}_0000.png"), read(dataset.raw / "labelsTs" / f"{case}.png")
    points = ([20, 20, 50], [48, 16, 34])
    assert (image[points].tolist(), labels[points].tolist()) == ([150, 250, 350], [1, 2, 3])
    assert np.bincount(labels.ravel())[1:].tolist() == [32 * 16, 32 * 16, 12 * 20]
    heart, record = next(
        item for item in OpenDataset.find(dataset).table.cases.items() if item[1].source == "only_heart"
    )
    assert np.array_equal(read(dataset.raw / "labelsTr" / f"{heart}.png"), labels * (labels == 3))
    assert record.presence == {"left_lung": True, "right_lung": True}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--per-structure", 2], "asks for 6 labelled patients, and 4 are left"),
        (["--per-structure", 1, 1], "one for each of"),
        (["--per-structure", 1, 1, 0], "left_ventricle"),
        (["--test", 5], "and 0 are left"),
        (["--structures", "myocard"], "Did you mean 'myocardium'"),
        (["--test-list", __file__], "names scans that the download lacks"),
    ],
)
def test_impossible_requests_leave_nothing(script, download, workspace, capsys, options, message):
    lay_out_acdc(download, 5)
    with pytest.raises(SystemExit, match="2"):
        script("acdc", download, *options)
    assert message in capsys.readouterr().err
    assert not list(workspace.glob("*/*"))


def test_faults_in_the_download_and_a_taken_id_are_named(script, download, capsys):
    def refusal(*arguments):
        with pytest.raises(SystemExit, match="2"):
            script(*arguments)
        return capsys.readouterr().err

    lay_out_acdc(download, 5)
    before = script("acdc", download).dataset_json()
    assert "--overwrite" in refusal("acdc", download, "--labelled", 2)
    assert Dataset.find(1).dataset_json() == before
    assert script("acdc", download, "--labelled", 2, "--overwrite").dataset_json()["numTraining"] == 4
    assert "holds no file like Training Set" in refusal("atrium", download)
    next(download.rglob("patient002_frame12_gt.nii.gz")).unlink()
    assert "missing for patient002_frame12" in refusal("acdc", download)
    lay_out_jsrt(download, raw=False)
    (download / "All247images" / "JPCLN001.IMG").write_bytes(b"cut off")
    assert "JPCLN001 is there twice" in refusal("jsrt", download, download)
    (download / "All247images" / "JPCLN001.png").unlink()
    assert "has 7 bytes" in refusal("jsrt", download, download)


@pytest.mark.commands
@pytest.mark.real_data
def test_jsrt_as_a_command_on_the_real_images(workspace, real_data):
    folder = real_data / "jsrt"
    options = ["-d", "1", "--size", "128", "--per-structure", "2", "--test", "3"]
    subprocess.run([sys.executable, SCRIPTS / "jsrt.py", folder / "images", folder / "masks", *options], check=True)
    assert len(held_out(Dataset.find(1))) == 3
    for path in Dataset.find(1).raw.glob("labelsTs/*"):
        left, right = (np.argwhere(read(path) == value)[:, 1].mean() for value in (1, 2))
        assert right < 64 < left


def test_the_scripts_use_only_the_public_api():
    text = "".join(path.read_text() for path in SCRIPTS.glob("*.py"))
    assert "from nnunet_ramp import " in text
    assert "nnunet_ramp." not in text
