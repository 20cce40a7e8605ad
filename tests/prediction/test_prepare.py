"""From an original scan to a mask that lies on it."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from nnunet_ramp.annotation.table import without_case_names
from nnunet_ramp.errors import RampError
from nnunet_ramp.prediction.prepare import prepare
from nnunet_ramp.prediction.restore import restore
from nnunet_ramp.storage.folders import Dataset
from tests.support import dicoms, phantoms, stock
from tests.support.scan_files import (
    FLAT_HEART,
    HEART,
    SPACING,
    as_nnunet_reads,
    contents,
    converted,
    dataset_json,
    laid_on,
    noise,
    same,
    save,
    tilted,
    volume,
)

pytestmark = pytest.mark.usefixtures("user_folder")

BODY = 'images = "i/{case}.*"\nmasks = { heart = "m/{case}.*" }'
SCAN = (noise() // 20 + 1 + 200 * HEART).astype(np.int16)
PICTURE = SCAN[1].astype(np.uint8)


def predict_bright(result, scans="scans", output="predictions"):
    """nnU-Net's own prediction, with a threshold for a network."""
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    network = torch.nn.Conv2d(1, 2, 1)
    network.load_state_dict({"weight": torch.tensor([0.0, 1]).reshape(2, 1, 1, 1), "bias": torch.tensor([1.0, 0])})
    plans = PlansManager(str(result.dataset.preprocessed / "nnUNetPlans.json"))
    predictor = nnUNetPredictor(device=torch.device("cpu"), use_mirroring=False, allow_tqdm=False)
    predictor.manual_initialization(
        network, plans, plans.get_configuration("2d"), [network.state_dict()], dataset_json(result), "threshold", None
    )
    os.mkdir(output)
    with stock.serial_pools():
        predictor.predict_from_files_sequential(scans, output)


def volumes(direction=None, dataset_id=501):
    for case in range(2):
        save(f"i/{case}.nii.gz", volume(SCAN + case, direction))
        save(f"m/{case}.nii.gz", volume(HEART, direction))
    return converted(BODY, dataset_id=dataset_id)


def pictures(top=""):
    for case in range(2):
        save(f"i/{case}.png", PICTURE + case)
        save(f"m/{case}.png", FLAT_HEART)
    return converted(BODY, top=top)


@pytest.mark.parametrize("direction", [None, tilted(50)], ids=["axial", "oblique"])
def test_a_predicted_mask_lies_on_the_original_volume_in_every_format(direction):
    result = volumes(direction)
    stock.plan_and_preprocess(501, configurations=())
    truth, scan = volume(HEART, direction), volume(SCAN, direction)
    originals = {"a": sitk.DICOMOrient(scan, "RAI"), "b": sitk.DICOMOrient(scan, "PSL"), "c": scan[::-1, :, :]}
    for (name, image), ending in zip(originals.items(), ("nii", "nrrd", "mha"), strict=True):
        save(f"new/{name}.{ending}", image)
    dicoms.write_series("new/d/ct", dicoms.series(SCAN, direction), "")
    dicoms.write("new/d/rtstruct.dcm", dicoms.structure_set({}))
    originals["d_ct"] = scan
    prepared = prepare(501, "new", "scans")
    assert sorted(prepared.cases) == sorted(originals)
    assert [path.name for path in prepared.skipped] == ["rtstruct.dcm"]

    predict_bright(result)
    restore("scans", "predictions", "masks")
    trained_on, _ = as_nnunet_reads(result, result.dataset.raw / "imagesTr/a_0_0000.nii.gz")
    for name, image in originals.items():
        same(as_nnunet_reads(result, f"scans/{name}_0000.nii.gz")[0], trained_on)
        same(laid_on(sitk.ReadImage(f"predictions/{name}.nii.gz"), image), laid_on(truth, image))
        same(sitk.GetArrayFromImage(sitk.ReadImage(f"masks/{name}.nii.gz")), laid_on(truth, image))


def test_a_predicted_mask_lies_on_the_original_picture_in_every_format():
    result = pictures("size = [40, 72]")
    stock.plan_and_preprocess(501, configurations=())
    for ending in ("png", "tif", "gif", "bmp"):
        save(f"new/{ending}.{ending}", PICTURE)
    dicoms.write(
        "new/dicom.dcm", dicoms.radiograph(4095 - PICTURE.astype(np.uint16), PhotometricInterpretation="MONOCHROME1")
    )
    placed = sitk.GetImageFromArray(PICTURE)
    placed.SetSpacing((0.5, 0.7))
    placed.SetOrigin((4, -9))
    save("new/nifti.nii.gz", placed)
    prepare(501, "new", "scans")
    predict_bright(result)
    restore("scans", "predictions", "masks")
    trained_on = np.asarray(Image.open(result.dataset.raw / "imagesTr/a_0_0000.png"))
    for name in ("png", "tif", "gif", "bmp", "dicom"):
        same(np.asarray(Image.open(f"scans/{name}_0000.png")), trained_on)
        same(np.asarray(Image.open(f"masks/{name}.png")), FLAT_HEART)
    same(laid_on(sitk.ReadImage("masks/nifti.nii.gz"), placed), FLAT_HEART)


def test_an_installed_model_is_enough():
    result = pictures("size = [16, 16]")
    model = result.dataset.model_folder("nnUNetTrainer", "plans", "2d")
    model.mkdir(parents=True)
    (model / "dataset.json").write_text(json.dumps(without_case_names(dataset_json(result))))
    expected = (result.dataset.raw / "imagesTr/a_0_0000.png").read_bytes()
    shutil.rmtree(result.dataset.raw)
    del os.environ["nnUNet_raw"]
    prepare(501, "i/0.png", "scans")
    assert Path("scans/0_0000.png").read_bytes() == expected


def test_scans_for_a_stock_dataset_are_turned_as_its_training_scans_lie():
    phantoms.write_dataset(1, shape=(8, 12, 16), table=False)
    save("new.nrrd", sitk.DICOMOrient(volume(SCAN), "ASR"))
    prepare(1, "new.nrrd", "scans")
    same(sitk.GetArrayFromImage(sitk.ReadImage("scans/new_0000.nii.gz")), SCAN)


@pytest.mark.parametrize("given", ["numbered", ["new/{case}_t1.nrrd", "new/{case}_t2.nrrd"]])
def test_channels_come_from_patterns_or_nnunets_numbering(given):
    phantoms.write_dataset(1, shape=(8, 12, 16), channels=2)
    for channel in range(2):
        save(f"new/x_t{channel + 1}.nrrd", noise(channel))
        save(f"numbered/x_000{channel}.nrrd", noise(channel))
    with pytest.raises(RampError, match="one pattern per channel"):
        prepare(1, "new", "scans")
    prepare(1, given, "scans")
    for channel in range(2):
        same(sitk.GetArrayFromImage(sitk.ReadImage(f"scans/x_000{channel}.nii.gz")), noise(channel))


def test_a_picture_far_from_the_training_size_is_not_passed_on_silently():
    pictures()
    save("new/big.png", np.kron(PICTURE, np.ones((4, 4), np.uint8)))
    with pytest.raises(RampError, match="--size ROWS COLUMNS"):
        prepare(501, "new", "scans")
    prepare(501, "new", "scaled", size=(20, 24))
    prepare(501, "new", "whole", any_size=True)
    assert (Image.open("scaled/big_0000.png").size, Image.open("whole/big_0000.png").size) == ((24, 20), (96, 80))


def test_faulty_scans_are_listed_and_nothing_is_written():
    volumes()
    save("new/good.nii.gz", SCAN)
    save("new/flat.png", PICTURE)
    save("new/twin.nii", SCAN)
    save("new/twin.nrrd", SCAN)
    with pytest.raises(RampError, match=r"(?s)would both be named twin.*flat.png is a 2D image"):
        prepare(501, "new", "scans")
    assert sorted(os.listdir()) == ["i", "m", "new", "sources.toml"]


def test_only_an_earlier_output_is_ever_replaced():
    volumes()
    originals = contents("i")
    with pytest.raises(RampError, match="holds other files"):
        prepare(501, "i", "i", overwrite=True)
    prepare(501, "i", "scans")
    with pytest.raises(RampError, match="--overwrite"):
        prepare(501, "i/1.nii.gz", "scans")
    prepare(501, "i/1.nii.gz", "scans", overwrite=True)
    assert sorted(os.listdir("scans")) == ["1_0000.nii.gz", "originals.json"]
    assert contents("i") == originals


def flat(array, spacing):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing(spacing)
    return image


def stock_dataset(image, ending=".nii.gz", left="raw"):
    """A dataset with no table, of which the raw data, the preprocessed data or only a model is left."""
    dataset = Dataset("Dataset001_Stock")
    for case in range(2):
        save(dataset.raw / f"imagesTr/{case}_0000{ending}", image)
        save(dataset.raw / f"labelsTr/{case}{ending}", image > 100)
    content = {"channel_names": {"0": "image"}, "labels": {"background": 0, "heart": 1}, "file_ending": ending}
    (dataset.raw / "dataset.json").write_text(json.dumps(content | {"numTraining": 2}))
    if left != "raw":
        stock.plan_and_preprocess(1, configurations=())
        shutil.copytree(dataset.raw / "labelsTr", dataset.preprocessed / "gt_segmentations", dirs_exist_ok=True)
        shutil.rmtree(dataset.raw)
    if left == "model":
        model = dataset.model_folder("nnUNetTrainer", "nnUNetPlans", "2d")
        model.mkdir(parents=True)
        shutil.copy(dataset.preprocessed / "dataset.json", model)
        shutil.copy(dataset.preprocessed / "nnUNetPlans.json", model / "plans.json")
        shutil.rmtree(dataset.preprocessed)
    return dataset


@pytest.mark.parametrize("left", ["raw", "preprocessed", "model"])
def test_a_2d_dataset_that_is_resampled_by_spacing_takes_only_scans_that_have_one(left):
    stock_dataset(flat(PICTURE, (0.2, 0.2)), left=left)
    with pytest.raises(RampError, match="gives no pixel spacing"):
        prepare(1, save("x.png", PICTURE), "scans")
    dicoms.write("x.dcm", dicoms.radiograph(PICTURE.astype(np.uint16), PixelSpacing=[0.25, 0.5]))
    with pytest.raises(RampError, match="--size"):
        prepare(1, "x.dcm", "scans", size=(20, 24))
    prepare(1, "x.dcm", "scans")
    assert sitk.ReadImage("scans/x_0000.nii.gz").GetSpacing() == (0.5, 0.25)


@pytest.mark.parametrize("left", ["raw", "preprocessed", "model"])
def test_a_2d_dataset_without_spacing_takes_scans_pixel_for_pixel(left):
    stock_dataset(flat(PICTURE, (1, 1)), left=left)
    save("new/png.png", PICTURE)
    dicoms.write("new/dicom.dcm", dicoms.radiograph(PICTURE.astype(np.uint16), PixelSpacing=[0.2, 0.2]))
    for case in prepare(1, "new", "scans").cases:
        image = sitk.ReadImage(f"scans/{case}_0000.nii.gz")
        assert (image.GetSpacing(), image.GetSize()) == ((1, 1), (24, 20))
    with pytest.raises(RampError, match="--size ROWS COLUMNS"):
        prepare(1, save("big.png", np.kron(PICTURE, np.ones((4, 4), np.uint8))), "more")


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd"])
def test_a_coronal_slice_keeps_its_place_through_prediction(ending):
    dataset = stock_dataset(flat(PICTURE, SPACING[:2]), ending)
    stock.plan_and_preprocess(1, configurations=())
    dicoms.write("x.dcm", dicoms.series(SCAN[1:2], tilted(90))[0])
    prepare(1, "x.dcm", "scans")
    predict_bright(SimpleNamespace(dataset=dataset))
    restore("scans", "predictions", "masks")
    for path in (f"predictions/x{ending}", "masks/x.nii.gz"):
        same(laid_on(sitk.ReadImage(path), volume(HEART[1:2], tilted(90))), HEART[1:2])


@pytest.mark.parametrize("left", ["preprocessed", "model"])
def test_volumes_are_never_passed_on_in_an_orientation_that_a_stock_model_may_not_know(left):
    trained_on = sitk.DICOMOrient(volume(SCAN), "RAS")
    stock_dataset(trained_on, left=left)
    save("x.nrrd", SCAN)
    given = {"orientation": "ras"} if left == "model" else {}
    with pytest.raises(RampError, match="--orientation"):
        prepare(1, "x.nrrd", "scans", orientation=None if given else "LPS")
    with pytest.raises(RampError, match="is a 2D image"):
        prepare(1, save("x.png", PICTURE), "scans", **given)
    prepare(1, "x.nrrd", "scans", **given)
    same(sitk.GetArrayFromImage(sitk.ReadImage("scans/x_0000.nii.gz")), sitk.GetArrayFromImage(trained_on))
    assert nibabel.aff2axcodes(nibabel.load("scans/x_0000.nii.gz").affine) == tuple("RAS")
