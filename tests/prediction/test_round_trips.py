"""What `convert` turns, splits or resamples, `prepare` treats alike, and `restore` undoes."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

import nnunet_ramp
from tests.support.scan_files import FLAT_HEART, HEART, converted, noise, same, save, volume

pytestmark = pytest.mark.usefixtures("user_folder")

GREY = noise(dtype=np.uint8)[0]


def slice_that_runs_another_way():
    for case in "123":
        for kind, plane in (("image", GREY), ("mask", FLAT_HEART)):
            image = volume(plane[None])
            save(f"{case}_{kind}.nii.gz", sitk.PermuteAxes(image, [1, 0, 2])[::-1, :, :] if case == "1" else image)
    return {"1": FLAT_HEART.T[None, :, ::-1]}


def first_axis_of_one():
    for kind, plane in (("image", GREY), ("mask", FLAT_HEART)):
        nibabel.save(nibabel.Nifti1Image(plane.T[None], np.eye(4)), f"1_{kind}.nii.gz")
    return {"1": FLAT_HEART[..., None]}


def photograph():
    tags = Image.Exif()
    tags[274] = 6
    save("1_image.jpg", np.rot90(GREY), exif=tags)
    save("1_mask.png", FLAT_HEART)
    return {"1": FLAT_HEART}


def tiff_stack():
    for kind, voxels in (("image", noise()), ("mask", HEART)):
        tifffile.imwrite(f"1_{kind}.tif", voxels)
    return {"1": HEART}


def time_series():
    for kind, frames in (("image", [noise(1), noise(2)]), ("mask", [HEART, HEART[::-1]])):
        save(f"1_{kind}.nii.gz", sitk.JoinSeries(list(map(volume, frames))))
    return {"1_t0": HEART, "1_t1": HEART[::-1]}


def array(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


@pytest.mark.parametrize("write", [slice_that_runs_another_way, first_axis_of_one, photograph, tiff_stack, time_series])
def test_a_scan_is_prepared_as_it_was_converted_and_its_mask_comes_back_in_its_shape(write):
    expected = write()
    raw = converted('images = "{case}_image.*"\nmasks = { heart = "{case}_mask.*" }').dataset.raw
    nnunet_ramp.prepare(501, "{case}_image.*", "scans")
    for path in (raw / "imagesTr").iterdir():
        same(array(Path("scans", path.name.removeprefix("a_"))), array(path))
    Path("predictions").mkdir()
    for path in (raw / "labelsTr").iterdir():
        shutil.copy(path, Path("predictions", path.name.removeprefix("a_")))
    restored = {path.name.split(".")[0]: path for path in nnunet_ramp.restore("scans", "predictions", "masks")}
    for case, mask in expected.items():
        same(array(restored[case]), mask)
