"""Files that hold more than one plain volume: TIFF stacks, channels and time series."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from tests.support.scan_files import (
    FLAT_HEART,
    HEART,
    LUNG,
    converted,
    labels,
    noise,
    pixels,
    refusal,
    same,
    save,
    stored,
    volume,
)

pytestmark = pytest.mark.usefixtures("user_folder")

MASKS = 'images = "{case}_image.*"\nmasks = { heart = "{case}_mask.*" }'
STACK = noise(dtype=np.uint8)
OME = {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 250, "PhysicalSizeYUnit": "nm", "PhysicalSizeZ": 2}


def by_imagej(path, voxels):
    tifffile.imwrite(path, voxels, imagej=True, resolution=(2, 4), metadata={"axes": "ZYX", "spacing": 2, "unit": "um"})


def by_pillow(path, voxels):
    first, *others = map(Image.fromarray, voxels)
    first.save(path, save_all=True, append_images=others)


def page_by_page(path, voxels):
    for plane in voxels:
        tifffile.imwrite(path, plane, append=True)


@pytest.mark.parametrize(
    ("write", "spacing"),
    [
        (by_imagej, (0.0005, 0.00025, 0.002)),
        (lambda path, voxels: tifffile.imwrite(path, voxels, ome=True, metadata=OME), (0.0005, 0.00025, 0.002)),
        (lambda path, voxels: tifffile.imwrite(path, voxels, compression="zlib"), (1, 1, 1)),
        (by_pillow, (1, 1, 1)),
        (page_by_page, (1, 1, 1)),
    ],
)
def test_a_tiff_stack_is_a_volume_and_its_mask_needs_no_spacing(write, spacing):
    write("1_image.tif", STACK)
    by_pillow("1_mask.tif", HEART * 255)
    result = converted(MASKS)
    same(pixels(result), STACK)
    same(labels(result), HEART)
    assert stored(result).GetSpacing() == pytest.approx(spacing)


@pytest.mark.parametrize("slices", [3, 8])
def test_an_nnunet_dataset_of_tiff_stacks_is_a_source(slices):
    for name, voxels in (("imagesTr/x_0000", STACK), ("labelsTr/x", HEART)):
        path = Path(f"old/{name}.tif")
        path.parent.mkdir(parents=True)
        # Three slices are stored as the planes of a colour picture unless tifffile is told otherwise.
        tifffile.imwrite(
            path, voxels[:slices], **{"photometric": "rgb", "planarconfig": "separate"} if slices == 3 else {}
        )
        path.with_name("x.json").write_text('{"spacing": [3, 0.5, 0.25]}')
    described = {"channel_names": {"0": "MR"}, "labels": {"background": 0, "heart": 1}, "file_ending": ".tif"}
    Path("old/dataset.json").write_text(json.dumps(described))
    result = converted('nnunet = "old"')
    same(pixels(result, "a_x"), STACK[:slices])
    same(labels(result, "a_x"), HEART[:slices])
    assert stored(result, "a_x").GetSpacing() == (0.25, 0.5, 3)


def save_channels(how, channels):
    if how == "nifti":
        save("1_image.nii.gz", sitk.JoinSeries([volume(own) for own in channels]))
    elif how == "nrrd":
        save("1_image.nrrd", sitk.Compose([volume(own) for own in channels]))
    elif how == "samples":
        tifffile.imwrite("1_image.tif", np.stack(channels, -1), photometric="minisblack", planarconfig="contig")
    else:
        stacked = np.stack(channels, how.index("C"))
        tifffile.imwrite("1_image.tif", stacked, metadata={"axes": how}, **{"ome" if how == "CZYX" else "imagej": True})


@pytest.mark.parametrize("how", ["CYX", "ZCYX", "CZYX", "samples", "nifti", "nrrd"])
def test_the_channels_of_one_file_keep_their_order(how):
    part = 1 if how == "CYX" else slice(None)
    save_channels(how, [noise(seed, dtype=np.uint8)[part] for seed in range(2)])
    save("1_mask.png" if how == "CYX" else "1_mask.nii", HEART[part])
    assert "1_image" in refusal(MASKS, channels=["a", "b", "c"])
    result = converted(MASKS, channels=["nuclei", "membrane"])
    for seed in range(2):
        same(pixels(result, channel=seed), noise(seed)[part])
    same(labels(result), HEART[part])


@pytest.mark.parametrize("ending", ["nii.gz", "nrrd", "seq.nrrd", "tif"])
def test_a_time_series_gives_cases_of_one_patient(ending):
    masks = [HEART, LUNG, 0 * HEART]
    for kind, frames in (("image", [noise(seed) for seed in range(3)]), ("mask", masks)):
        if ending == "tif":
            tifffile.imwrite(f"1_{kind}.tif", np.stack(frames), imagej=True, metadata={"axes": "TZYX"})
        else:
            save(
                f"1_{kind}.{ending}", (sitk.Compose if "seq" in ending else sitk.JoinSeries)(list(map(volume, frames)))
            )
    result = converted(MASKS.replace("*", ending) + '\nempty = "unknown"')
    for time, mask in enumerate(masks):
        same(pixels(result, f"a_1_t{time}"), noise(time))
        same(labels(result, f"a_1_t{time}"), mask)
    assert [(own.patient, own.annotated) for own in result.table.cases.values()] == [(1, ("heart",))] * 2 + [(1, ())]


def test_labels_with_other_time_points_than_their_image_are_refused():
    save("1_image.nii.gz", noise())
    save("1_mask.nii.gz", sitk.JoinSeries([volume(HEART)] * 2))
    assert "has labels for 2, but" in refusal(MASKS)


@pytest.mark.parametrize("axis", range(3))
def test_a_file_with_any_axis_of_length_one_is_2d(axis):
    for kind, plane in (("image", STACK[0]), ("mask", FLAT_HEART)):
        affine = np.diag([*np.insert([0.5, 2], axis, 7), 1])
        nibabel.save(nibabel.Nifti1Image(np.expand_dims(plane.T, axis), affine), f"1_{kind}.nii.gz")
    result = converted(MASKS)
    same(pixels(result), STACK[0])
    same(labels(result), FLAT_HEART)
    assert result.table.cases["a_1"].spacing == (2, 0.5)
