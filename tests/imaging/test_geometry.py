"""Images that lie another way than the rest, on a grid of their own, or nowhere."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ramp.imaging.grid import Grid, affine_from
from nnunet_ramp.imaging.orientation import is_sheared
from nnunet_ramp.imaging.resampling import rectangular, resample, share_covered
from tests.support.dicoms import series, write_series
from tests.support.scan_files import (
    FLAT_HEART,
    HEART,
    ORIGIN,
    SHAPE,
    as_nnunet_reads,
    converted,
    dataset_json,
    labels,
    noise,
    pixels,
    refusal,
    same,
    save,
    stored,
    tilted,
    volume,
)

pytestmark = pytest.mark.usefixtures("user_folder")

MASKS = 'images = "{case}_image.*"\nmasks = { heart = "{case}_mask.*" }'
TWO = 'images = ["{case}_image.*", "{case}_pet*"]\nmasks = { heart = "{case}_mask.*" }'
SLOPE = np.array([3, -2, 5])


def centres(grid):
    return np.moveaxis(np.indices(grid.shape), 0, -1) @ grid.affine[:3, :3].T + grid.origin


@given(
    angles=st.lists(st.floats(-180, 180), min_size=3, max_size=3),
    shear=st.floats(0.05, 0.6),
    order=st.permutations(range(3)),
)
def test_a_sheared_volume_fits_into_its_rectangular_grid_and_keeps_a_ramp(angles, shear, order):
    steps = np.array([[0, 3 * shear, 3], [0, 1.1, 0], [0.8, 0, 0]]) @ tilted(angles, "xyz")
    grid = Grid(tuple(np.array(SHAPE)[order].tolist()), affine_from(steps[order], ORIGIN), located=True)
    onto = rectangular(grid)
    assert is_sheared(grid)
    assert not is_sheared(onto)
    assert share_covered(grid, onto) > 0.97
    indices = (centres(onto) - grid.origin) @ np.linalg.inv(grid.affine[:3, :3]).T
    inside = ((indices > -1e-6) & (indices < np.subtract(grid.shape, 1 - 1e-6))).all(axis=-1)
    assert inside.sum() > 0.9 * np.prod(grid.shape)
    moved = resample(centres(grid) @ SLOPE, grid, onto)
    np.testing.assert_allclose(moved[inside], (centres(onto) @ SLOPE)[inside], atol=1e-3)


def test_a_sheared_nifti_is_resampled_with_its_mask():
    affine = np.diag([1.0, 1, 2, 1]) + np.eye(4, k=3) * 5
    affine[1, 2] = 1
    for kind, voxels in (("image", 100 * HEART), ("mask", HEART)):
        nibabel.save(nibabel.Nifti1Image(voxels.T, affine), f"1_{kind}.nii.gz")
    result = converted(MASKS)
    same(pixels(result), 100 * labels(result))
    assert labels(result).sum() == HEART.sum()
    middle = stored(result).TransformContinuousIndexToPhysicalPoint(np.argwhere(labels(result)).mean(0)[::-1].tolist())
    assert middle == pytest.approx(nibabel.affines.apply_affine(affine, np.argwhere(HEART.T).mean(0)) * [-1, -1, 1])
    assert "sheared axes, as from a tilted gantry, resampled with their outlines: a_1" in result.summary


def ramp(image):
    places = sitk.PhysicalPointSource(sitk.sitkVectorFloat64, image.GetSize(), *geometry(image))
    return (sitk.GetArrayFromImage(places) @ SLOPE).astype(np.float32)


def geometry(image):
    return image.GetOrigin(), image.GetSpacing(), image.GetDirection()


def test_a_channel_on_its_own_grid_is_resampled_onto_the_first():
    place = {"direction": tilted(10, "z"), "spacing": (4, 4, 4), "origin": (-25, 15, 90)}
    save("1_image.nii.gz", noise())
    save("1_pet.nrrd", volume(ramp(volume(noise(shape=(12, 14, 14)), **place)), **place))
    save("1_mask.nii.gz", HEART)
    result = converted(TWO, channels=["T1", "T2"])
    same(pixels(result), noise())
    np.testing.assert_allclose(pixels(result, channel=1), ramp(volume(noise())), atol=0.01)
    assert "resampled onto the first: a_1" in result.summary


def test_channels_are_not_resampled_across_frames_of_reference_or_by_a_blank_header():
    write_series("1_t1", series(noise(), Modality="MR"))
    write_series("1_t2", series(noise(1), spacing=(1, 1, 3), Modality="MR", FrameOfReferenceUID="1.2.3"))
    save("2_t1.nii.gz", volume(noise(), origin=(0, 0, 1)))
    save("2_t2.nii.gz", sitk.GetImageFromArray(noise(1)))
    body = 'images = ["{case}_t1", "{case}_t2"]\n[sources.b]\nimages = ["{case}_t1.*", "{case}_t2.*"]'
    message = refusal(body, channels=["T1", "T2"])
    assert "lies in another frame of reference" in message
    assert "gives no certain place in space" in message


TURNS = {
    "mirrored": lambda image: image[::-1, :, :],
    "upside down": lambda image: image[:, ::-1, :],
    "turned": lambda image: sitk.PermuteAxes(image, [1, 0, 2])[::-1, :, :],
    "seen from behind": lambda image: sitk.Flip(image, [False, False, True]),
}


@pytest.mark.parametrize("size", ["", "size = [40, 24]"])
@pytest.mark.parametrize("direction", [np.diag([-1.0, -1, 1]), tilted([45, 40], "xz")], ids=["RAS", "oblique"])
def test_a_slice_whose_header_runs_another_way_is_turned_to_agree(direction, size):
    image, mask = (volume(own[None], direction) for own in (noise(dtype=np.uint8)[0], FLAT_HEART))
    for case, turn in {**TURNS, "1": sitk.Image, "2": sitk.Image}.items():
        save(f"{case}_image.nii.gz", turn(image))
        save(f"{case}_mask.nii.gz", turn(mask))
    result = converted(MASKS, top=size)
    for case, record in result.table.cases.items():
        same(pixels(result, case), pixels(result))
        same(labels(result, case), np.repeat(FLAT_HEART, 2 if size else 1, axis=0))
        assert record.spacing == pytest.approx((0.55 if size else 1.1, 0.8))
    assert "turned to agree: a_mirrored, a_turned, a_upside_down." in result.summary


def test_beside_pictures_a_slice_lies_as_it_is_displayed_and_a_bare_array_as_it_is():
    grey = noise(dtype=np.uint8)[0]
    save("1_image.png", grey)
    save("1_mask.png", FLAT_HEART)
    save("2_image.nii.gz", volume(grey[None])[::-1, ::-1, :])
    save("3_image.nii.gz", volume(grey[None], np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]]))[:, ::-1, :])
    nibabel.save(nibabel.Nifti1Image(grey.T, np.eye(4)), "4_image.nii.gz")
    result = converted(MASKS)
    for case in result.table.cases:
        same(pixels(result, case), grey)


def test_one_oblique_stack_does_not_change_how_the_others_are_read():
    for case, direction in enumerate([None, None, tilted(40)]):
        save(f"{case}_image.nii.gz", volume(noise(), direction))
        save(f"{case}_mask.nii.gz", volume(HEART, direction))
    result = converted(MASKS)
    assert dataset_json(result)["overwrite_image_reader_writer"] == "SimpleITKIOWithReorient"
    for path in (
        result.dataset.raw / "labelsTr/a_2.nii.gz",
        save("new.nii.gz", sitk.DICOMOrient(volume(HEART), "RAS")),
    ):
        same(as_nnunet_reads(result, path)[0], HEART[:, ::-1, ::-1])


def save_formless(path, voxels):
    image = nibabel.Nifti1Image(voxels.T, None)
    image.header.set_zooms((0.8, 1.1, 3)[: voxels.ndim])
    nibabel.save(image, path)


@pytest.mark.parametrize("formless", ["image", "mask", "image and mask"])
@pytest.mark.parametrize("part", [slice(None), slice(1, 2)], ids=["3D", "2D"])
def test_a_nifti_with_neither_form_is_matched_voxel_for_voxel(formless, part):
    for kind, voxels in (("image", noise()[part]), ("mask", HEART[part])):
        if kind in formless:
            save_formless(f"1_{kind}.nii", voxels)
        else:
            save(f"1_{kind}.nii", volume(voxels, np.diag([-1.0, 1, 1]), origin=(18.4, 0, 0)))
    result = converted(MASKS)
    same(pixels(result), noise()[part].squeeze())
    same(labels(result), HEART[part].squeeze())


def test_a_mask_of_another_size_has_no_place_on_a_nifti_with_neither_form():
    save_formless("1_image.nii", noise())
    save("1_mask.nii", volume(HEART[:5], origin=(0, 0, 0)))
    assert "gives no place in space" in refusal(MASKS)


@pytest.mark.parametrize("background", [0, -1000])
def test_nan_outside_the_field_of_view_becomes_the_background(background):
    voxels = np.where(HEART, noise(), background).astype(np.float32)
    rows, columns = np.indices(SHAPE)[1:]
    save("1_image.nii.gz", np.where(rows + columns > 30, np.nan, voxels))
    save("1_mask.nii.gz", HEART)
    result = converted(MASKS)
    same(pixels(result), voxels)
    assert "NaN outside their field of view, which became their lowest intensity: a_1" in result.summary
