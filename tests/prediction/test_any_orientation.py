"""However a scan is stored, every way to predict gives one mask in space. Any flip changes these networks' masks."""

import json
import os
import shutil
from itertools import permutations, product
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.model_sharing.model_import import install_model_from_zip_file
from PIL import Image
from scipy import ndimage

from nnunet_ramp import Dataset, RampError, annotate, export, predict, prepare, restore
from nnunet_ramp.prediction import standalone
from tests.support import stock
from tests.support.made_models import configuration, write_model
from tests.support.scan_files import HEART, LUNG, converted, dataset_json, laid_on, save, tilted, volume

pytestmark = pytest.mark.usefixtures("user_folder")

BODY = 'images = "i/{case}.*"\nmasks = { heart = "m/{case}.*" }'
SCAN = (ndimage.gaussian_filter(np.random.default_rng(0).normal(500, 900, HEART.shape), 1) + 300.0 * LUNG).astype(
    np.int16
)


def turns(image, count):
    """Seeded choices among all the ways to order and flip the image's axes."""
    dimensions = image.GetDimension()
    ways = list(product(permutations(range(dimensions)), product((False, True), repeat=dimensions)))
    for index in [0, *np.random.default_rng(0).permutation(np.arange(1, len(ways)))[:count]]:
        order, flips = ways[index]
        yield sitk.PermuteAxes(image, order)[tuple(slice(None, None, -1 if flip else 1) for flip in flips)]


def converted_volumes(directions):
    for case, direction in enumerate(directions):
        save(f"i/{case}.nii.gz", volume(SCAN + case, direction))
        save(f"m/{case}.nii.gz", volume(HEART, direction))
    return converted(BODY).dataset


def annotated_volumes(labels_as=None):
    dataset = Dataset("Dataset501_Own")
    for case in range(2):
        save(dataset.raw / f"imagesTr/{case}_0000.nii.gz", volume(SCAN + case))
        save(dataset.raw / f"labelsTr/{case}.nii.gz", volume(HEART, labels_as))
    content = {"channel_names": {"0": "MR"}, "labels": {"background": 0, "heart": 1}, "file_ending": ".nii.gz"}
    (dataset.raw / "dataset.json").write_text(json.dumps(content | {"numTraining": 2}))
    return dataset


def every_way(model, *, stock_too):
    """Folders with the masks of the scans in `new`."""
    assert not predict(501, "new", "ours").failures
    prepare(501, "new", "scans")
    os.mkdir("raw")
    stock.predict(model.folder, [0], "scans", "raw")
    restore("scans", "raw", "restored")
    exported = export(501, "model.zip")
    install_model_from_zip_file("model.zip")
    folder = Path(os.environ["nnUNet_results"], exported.folders[0])
    assert standalone.main(folder, ["new", "exported", "-device", "cpu"]) == 0
    assert bool(exported.stock_commands) == stock_too
    if stock_too:
        os.mkdir("stock")
        stock.predict(model.folder, [0], "new", "stock")
    return ["ours", "restored", "exported", *["stock"] * stock_too]


def assert_one_mask(folders, scans):
    expected = sitk.ReadImage("ours/0.nii.gz")
    assert 0.1 < sitk.GetArrayFromImage(expected).mean() < 0.9
    for folder, (number, scan) in product(folders, enumerate(scans)):
        mask = sitk.ReadImage(f"{folder}/{number}.nii.gz")
        assert mask.GetSize() == scan.GetSize()
        assert np.mean(sitk.GetArrayFromImage(mask) == laid_on(expected, scan)) > 0.99, (folder, number)


@pytest.mark.parametrize(
    ("make", "direction", "stock_too"),
    [
        (lambda: converted_volumes([None, None, tilted(50)]), tilted(10), True),
        (lambda: converted_volumes([tilted(50), tilted(42)]), tilted(47), False),
        (lambda: annotate(annotated_volumes().id).dataset, None, True),
    ],
    ids=["one oblique case", "oblique stacks", "annotate"],
)
def test_volumes(make, direction, stock_too):
    dataset = make()
    model = write_model(dataset.results, dataset.dataset_json(), made=configuration((8, 16, 16), (3, 1.5, 1.2)))
    scans = list(turns(volume(SCAN, direction), 7))
    for number, scan in enumerate(scans):
        save(f"new/{number}_0000.nii.gz", scan)
    assert_one_mask(every_way(model, stock_too=stock_too), scans)


def test_2d_images_that_are_scaled():
    image = volume(SCAN)[:, :, 3]
    for case in range(2):
        save(f"i/{case}.nii.gz", image + case)
        save(f"m/{case}.nii.gz", volume(HEART)[:, :, 3])
    result = converted(BODY, top="size = [32, 48]")
    model = write_model(result.dataset.results, dataset_json(result), made=configuration((16, 16)))
    scans = list(turns(image, 7))
    for number, scan in enumerate(scans):
        save(f"new/{number}_0000.nii.gz", scan)
    assert_one_mask(every_way(model, stock_too=False), scans)


def test_the_printed_command_scales_original_pictures(capsys):
    picture = (SCAN[3] // 5).clip(1, 255).astype(np.uint8)
    for case in range(2):
        save(f"i/{case}.png", picture + case)
        save(f"m/{case}.png", HEART[3])
    result = converted(BODY, top="size = [32, 32]")
    model = write_model(result.dataset.results, dataset_json(result), made=configuration((16, 16)))
    save("new/large.png", np.asarray(Image.fromarray(picture).resize((96, 80)).convert("RGB")))
    masks = [np.asarray(Image.open(f"{folder}/large.png")) for folder in every_way(model, stock_too=False)]
    assert masks[0].shape == (80, 96)
    assert all(np.mean(mask == masks[0]) > 0.99 for mask in masks)
    nibabel.save(nibabel.Nifti1Image(SCAN, np.eye(4)), "new/a_volume.nii")
    (folder,) = result.dataset.results.glob("*RAMPExport*")
    assert standalone.main(folder, ["new", "more"]) == 2
    assert "is a 3D volume" in capsys.readouterr().err
    assert os.listdir("more") == ["large.png"]


def test_a_model_from_before_annotate_still_gets_its_own_orientation():
    dataset = annotated_volumes()
    model = write_model(dataset.results, dataset.dataset_json(), made=configuration((8, 16, 16), (3, 1.1, 0.8)))
    os.mkdir("before")
    stock.predict(model.folder, [0], dataset.raw / "imagesTr", "before")
    annotate(501)
    scans = list(turns(volume(SCAN), 2))
    for number, scan in enumerate(scans):
        save(f"new/{number}_0000.nii.gz", scan)
    assert_one_mask(every_way(model, stock_too=False), scans)
    assert_one_mask(["before"], scans[:1])
    shutil.rmtree(dataset.raw)
    with pytest.raises(RampError, match="--orientation"):
        predict(501, "new", "unknown")


def test_annotate_turns_no_scan_away_from_labels_whose_header_is_careless():
    dataset = annotated_volumes(labels_as=np.diag([-1.0, -1, 1]))
    assert "headers of the files of 0, 1 disagree" in annotate(501).summary
    assert "overwrite_image_reader_writer" not in dataset.dataset_json()


def test_data_that_was_preprocessed_before_annotate_is_planned_anew():
    dataset = annotated_volumes()
    for path in dataset.raw.glob("*Tr/*"):
        save(path, sitk.DICOMOrient(sitk.ReadImage(path), "SPL"))
    stock.plan_and_preprocess(501, configurations=())
    annotate(501)
    stock.plan_and_preprocess(501, configurations=())
    plans = json.loads((dataset.preprocessed / "nnUNetPlans.json").read_text())
    spacing = np.array(plans["original_median_spacing_after_transp"])[plans["transpose_backward"]]
    assert (plans["image_reader_writer"], spacing) == ("SimpleITKIOWithReorient", pytest.approx([3, 1.1, 0.8]))
