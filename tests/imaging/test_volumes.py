import gzip
import tempfile
from itertools import permutations
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ramp.imaging.formats.readers import read_raster
from nnunet_ramp.imaging.mask_placement import place
from nnunet_ramp.imaging.mask_values import binary_mask
from tests.support.scan_files import (
    HEART,
    LUNG,
    ORIGIN,
    SHAPE,
    SPACING,
    as_nnunet_reads,
    box,
    converted,
    dataset_json,
    labels,
    laid_on,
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

MASKS = 'images = "i/{case}.*"\nmasks = { heart = "m/{case}.*" }'
MAP = 'images = "i/{case}.*"\nlabels = "m/{case}.*"\nmap = '
TWO = 'images = "i/{case}.*"\nmasks = "{structure}/{case}.nii.gz"'


def save_nifti(path, array, affine, **fields):
    image = nibabel.Nifti1Image(array.T, affine, dtype=array.dtype)
    for name, value in fields.items():
        image.header[name] = value
    Path(path).parent.mkdir(exist_ok=True)
    nibabel.save(image, path)


@pytest.mark.parametrize("ending", ["nii", "nii.gz", "nrrd", "mha"])
@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_an_image_keeps_its_intensities_and_its_place(ending, dtype):
    original = volume((noise() * -7.25).astype(dtype), tilted([10, 20], "xz"))
    save(f"i/1.{ending}", original)
    save(f"m/1.{ending}", volume(HEART * dtype(0.9882 if dtype == np.float32 else 255), tilted([10, 20], "xz")))
    result = converted(MASKS)
    image = stored(result, channel=0)
    same(pixels(result), sitk.GetArrayFromImage(original))
    same(labels(result), HEART)
    assert pixels(result).dtype == dtype
    assert image.GetOrigin() == pytest.approx(ORIGIN, abs=1e-4)
    assert image.GetSpacing() == pytest.approx(SPACING)
    assert image.GetDirection() == pytest.approx(original.GetDirection(), abs=1e-5)


def test_a_niftis_slope_is_applied():
    path = save("i/1.nii", noise())
    header = nibabel.load(path).header
    header["scl_slope"], header["scl_inter"], header["vox_offset"] = 0.5, -1024, 352
    path.write_bytes(header.binaryblock + path.read_bytes()[348:])
    save("m/1.nii", HEART)
    same(pixels(converted(MASKS)), noise() * 0.5 - 1024)


@given(
    order=st.sampled_from(list(permutations(range(3)))),
    flips=st.lists(st.booleans(), min_size=3, max_size=3),
    margins=st.lists(st.integers(0, 3), min_size=3, max_size=3),
    angles=st.lists(st.floats(-180, 180), min_size=3, max_size=3),
    ending=st.sampled_from(["nii.gz", "nrrd", "mha"]),
)
def test_a_flipped_permuted_and_cropped_mask_lands_where_it_lies(order, flips, margins, angles, ending):
    whole = volume(HEART, tilted(angles, "xyz"))
    cropped = whole[margins[0] : 12 + margins[1], 2 : 11 + margins[2], 1:4]
    with tempfile.TemporaryDirectory() as folder:
        grid = read_raster(save(f"{folder}/image.nii.gz", whole)).grid
        mask = read_raster(save(f"{folder}/mask.{ending}", sitk.Flip(sitk.PermuteAxes(cropped, order), flips)))
    patch, placed = place(binary_mask(mask), grid, set()), np.zeros(SHAPE)
    placed[patch.box] = patch.voxels
    same(placed, HEART)


def test_a_label_map_of_the_same_shape_but_flipped_is_placed_not_copied():
    save("i/1.nii.gz", noise())
    save("m/1.nii.gz", volume(HEART * 5)[::-1, ::-1, :])
    result = converted(MAP + "{ heart = 5 }")
    same(labels(result), HEART)
    assert "placed by their position: a_1" in result.summary


def test_a_finer_mask_is_resampled():
    save("i/1.nii.gz", noise())
    save("m/1.nii.gz", sitk.Expand(volume(HEART), [2, 3, 1], sitk.sitkNearestNeighbor))
    same(labels(converted(MASKS)), HEART)


def test_rounding_and_slightly_skew_axes_are_accepted():
    affine = np.diag([*SPACING, 1])
    affine[0, 1], affine[2, 0] = 2e-3, 1e-3
    save_nifti("i/1.nii.gz", noise(), affine)
    save_nifti("m/1.nii.gz", HEART, affine + np.eye(4, k=1) * 1e-8 + np.eye(4, k=3) * 1e-5)
    result = converted(MASKS)
    same(labels(result), HEART)
    assert "Remarks" not in result.summary


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (volume(HEART, origin=(500, 0, 0)), "lies outside its image"),
        (volume(HEART, origin=np.add(ORIGIN, (0, 0, -6)).tolist()), "lies outside its image"),
        (sitk.GetImageFromArray(HEART), "blank header"),
        (sitk.GetImageFromArray(HEART[1]), "Pair 2D with 2D"),
    ],
)
def test_a_mask_that_is_not_on_its_image_is_an_error(mask, cause):
    save("i/1.nii.gz", noise())
    save("m/1.nii.gz", mask)
    assert cause in refusal(MASKS)


def test_bare_arrays_of_different_sizes_are_not_aligned_at_their_corners():
    save("i/1.nii.gz", sitk.GetImageFromArray(noise()))
    save("m/1.nii.gz", sitk.GetImageFromArray(HEART[::2, ::2, ::2]))
    assert "blank header" in refusal(MASKS)


def test_the_mask_of_an_image_that_was_cropped_later_is_cut():
    save("i/1.nii.gz", volume(noise())[5:, :, 2:])
    save("m/1.nii.gz", HEART)
    same(labels(converted(MASKS)), HEART[2:, :, 5:])


def test_of_two_places_in_one_header_only_an_exact_match_is_believed():
    image = nibabel.load(save("i/1.nii.gz", noise()))
    image.set_sform(image.affine + np.eye(4, k=3) * 1.6, code=2)
    nibabel.save(nibabel.Nifti1Image(np.asarray(image.dataobj), None, image.header), "i/1.nii.gz")
    save("m/1.nii.gz", volume(HEART)[1:, :, :])
    assert "qform and an sform that disagree" in refusal(MASKS)
    save("m/1.nii.gz", HEART)
    result = converted(MASKS)
    same(labels(result), HEART)
    assert "qform, which differs from its sform, taken voxel for voxel: a_1" in result.summary


def test_training_sees_one_orientation():
    codes = ["LPS", "RAS", "PIL", "SRA"]
    for code in codes:
        save(f"i/{code}.nii.gz", sitk.DICOMOrient(volume(noise()), code))
        save(f"m/{code}.nrrd", HEART)
    result = converted(MASKS)
    for code in codes:
        same(as_nnunet_reads(result, result.dataset.raw / f"imagesTr/a_{code}_0000.nii.gz")[0], noise()[:, ::-1, ::-1])
        same(as_nnunet_reads(result, result.dataset.raw / f"labelsTr/a_{code}.nii.gz")[0], HEART[:, ::-1, ::-1])


def test_oblique_stacks_keep_their_slice_axis_and_agree_in_their_flips():
    # Either side of 45 degrees, the nearest anatomical axis of the slices differs.
    stacks = {"1": (40, 1), "2": (50, 1), "3": (47, -1), "4": (44, 1)}
    for case, (angle, step) in stacks.items():
        save(f"i/{case}.nii.gz", volume(noise(), tilted(angle))[:, ::step, :])
        save(f"m/{case}.nii.gz", volume(HEART, tilted(angle)))
    result = converted(MASKS)
    for case in stacks:
        seen, properties = as_nnunet_reads(result, result.dataset.raw / f"imagesTr/a_{case}_0000.nii.gz")
        same(seen, noise())
        same(labels(result, f"a_{case}"), HEART)
        assert properties["spacing"] == pytest.approx(SPACING[::-1])
        original = sitk.ReadImage(f"i/{case}.nii.gz")
        same(laid_on(stored(result, f"a_{case}", 0), original), sitk.GetArrayFromImage(original))


def test_several_values_make_a_structure_and_the_others_are_listed():
    save("i/1.nii.gz", noise())
    values = HEART * np.where(np.arange(24) < 6, 420, 500) + LUNG.astype(int) * 850
    save("m/1.nii.gz", (values * 0.99998).astype(np.float32))
    result = converted(MAP + "{ heart = [420, 500] }")
    same(labels(result), HEART)
    assert "nothing maps, left as background: 850" in result.summary


@pytest.mark.parametrize("mapping", ["map = { heart = 42 }", "map = { heart = [7, 42] }", 'map = { heart = "a" }', ""])
def test_a_mapped_value_that_no_case_holds_lists_those_found(mapping):
    save("i/1.nii.gz", noise())
    save("m/1.nii.gz", HEART * 7 + LUNG * 9)
    assert ": 7, 9." in refusal(MAP.removesuffix("map = ") + mapping)


def test_an_interpolated_label_map_is_refused():
    save("i/1.nii.gz", noise())
    save("m/1.nii.gz", (HEART * 1.5).astype(np.float32))
    assert "nearest-neighbour" in refusal(MAP + "{ heart = 1 }")


@pytest.mark.parametrize("structures", [["heart", "lung"], ["lung", "heart"]])
def test_the_smaller_of_overlapping_structures_wins(structures):
    small, large = box((0, 2), (0, 4), (0, 5)), box((0, 8), (3, 20), (0, 24))
    save("i/1.nii.gz", noise())
    save("heart/1.nii.gz", small)
    save("lung/1.nii.gz", large)
    result = converted(TWO, structures)
    same(labels(result), np.where(small, structures.index("heart") + 1, large * (structures.index("lung") + 1)))
    assert "heart, the smaller, took 10 voxels from lung" in result.summary


def test_a_structure_inside_another_must_be_a_region_or_carved_out():
    tumour = box((4, 5), (13, 15), (15, 18))
    save("i/1.nii.gz", noise())
    save("liver/1.nii.gz", LUNG)
    save("tumour/1.nii.gz", tumour)
    assert 'regions = { liver = ["tumour"] }' in refusal(TWO, ["liver", "tumour"])
    result = converted(TWO, ["liver", "tumour"], 'carve = ["tumour"]')
    same(labels(result), LUNG + tumour)
    assert dataset_json(result)["labels"] == {"background": 0, "liver": 1, "tumour": 2}


def test_channels_are_paired_and_laid_on_the_first():
    save("1_t1.nii.gz", noise(1))
    save("1_t2.nrrd", sitk.DICOMOrient(volume(noise(2)), "ASR"))
    save("1_gt.nii.gz", HEART)
    body = 'images = ["{case}_t1.nii.gz", "{case}_t2.nrrd"]\nmasks = { heart = "{case}_gt.nii.gz" }'
    result = converted(body, channels=["T1", "T2"])
    same(pixels(result), noise(1))
    same(pixels(result, channel=1), noise(2))


def test_channels_that_differ_are_errors():
    save("1_t1.nii.gz", noise(1))
    save("1_t2.nii.gz", volume(noise(2), origin=(0, 0, 0)))
    save("2_t1.nii.gz", noise(3))
    save("1_gt.nii.gz", HEART)
    masks = '\nmasks = { heart = "{case}_gt.nii.gz" }'
    message = refusal('images = ["{case}_t1.nii.gz", "{case}_t2.nii.gz"]' + masks, channels=["T1", "T2"])
    assert "not on the grid of the first channel" in message
    assert "channels of these cases are missing" in message
    assert "holds one channel, and the dataset has 2" in refusal(
        'images = "{case}_t1.nii.gz"' + masks, channels=["T1", "T2"]
    )


@pytest.mark.parametrize("ending", ["nii.gz", "nrrd"])
def test_a_4d_file_is_an_error(ending):
    save(f"i/1.{ending}", sitk.JoinSeries([volume(noise())] * 3))
    save("m/1.nii.gz", HEART)
    assert f"1.{ending} is 4D" in refusal(MASKS)


def test_a_fourth_axis_of_one_is_no_fault():
    save("i/1.nii.gz", sitk.JoinSeries([volume(noise())]))
    save("m/1.nii.gz", HEART)
    same(pixels(converted(MASKS)), noise())


def test_2d_and_3d_sources_together_are_an_error():
    save("i/1.nii.gz", noise())
    save("m/1.nii.gz", HEART)
    save("flat/1.png", noise(shape=(20, 24), dtype=np.uint8))
    assert "cannot be in one dataset" in refusal(MASKS + '\n[sources.b]\nimages = "flat/{case}.png"')


@pytest.mark.parametrize("ending", ["nii", "nii.gz", "nrrd", "mha", "png", "tif", "gif"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_a_truncated_file_is_named(ending, kept):
    flat = ending in ("png", "tif", "gif")
    path = save(f"i/1.{ending}", noise(shape=(20, 24), dtype=np.uint8) if flat else noise())
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    save(f"m/1.{ending}", HEART[1] if flat else HEART)
    assert f"i/1.{ending} cannot be read" in refusal(MASKS)


def test_all_faults_are_listed_at_once():
    affine = nibabel.load(save("i/good.nii.gz", noise())).affine
    save_nifti("i/nan.nii.gz", np.where(HEART, np.nan, 1).astype(np.float32), affine)
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    header["vox_offset"] = 352
    Path("i/huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    Path("i/vast.nrrd").write_text(
        "NRRD0004\ntype: short\ndimension: 3\nsizes: 9000 9000 9000\nencoding: gzip\nendian: little\n\n"
    )
    save("i/far.nii.gz", noise(1))
    save("m/far.nii.gz", volume(HEART, origin=(900, 0, 0)))
    save("m/good.nii.gz", HEART * 0)
    message = refusal(MASKS)
    for fault in (
        "nan.nii.gz holds NaN",
        "huge.nii.gz claims",
        "vast.nrrd claims",
        "far.nii.gz lies outside",
        "heart: a_good",
    ):
        assert fault in message


def save_slicer(path, layers, segments):
    image = sitk.Compose([volume(layer) for layer in layers]) if len(layers) > 1 else volume(layers[0])
    image = image[2:23, 1:19, 1:8]
    for number, (name, layer, value) in enumerate(segments):
        for key, content in (("Name", name), ("Layer", layer), ("LabelValue", value)):
            image.SetMetaData(f"Segment{number}_{key}", str(content))
    save(path, image)


def test_slicer_segments_are_matched_by_name_across_layers():
    for case in "12":
        save(f"i/{case}.nrrd", noise(int(case)))
    save_slicer("m/1.seg.nrrd", [LUNG, HEART], [("Left Lung", 0, 1), ("HEART", 1, 1), ("table", 0, 2)])
    save_slicer("m/2.seg.nrrd", [LUNG * 3], [("left-lung", 0, 3)])
    body = 'images = "i/{case}.nrrd"\nlabels = "m/{case}.seg.nrrd"'
    assert "Map its names instead" in refusal(body + "\nmap = { heart = 1 }")
    result = converted(body, ["heart", "left_lung"])
    same(labels(result), HEART + 2 * LUNG)
    same(labels(result, "a_2"), 2 * LUNG)
    assert result.table.cases["a_2"].annotated == ("left_lung",)
    assert "match no structure, left out: table" in result.summary


@pytest.mark.parametrize("qform_code", [0, 1])
def test_an_sform_without_scales_takes_the_spacing_that_nnunet_would_read(qform_code):
    for path, array in (("i/1.nii", noise()), ("m/1.nii", HEART)):
        header = nibabel.load(save(path, volume(array, origin=(0, 0, 0)))).header
        header.set_sform(np.diag([-1, -1, 1, 1]), code=2)
        header["qform_code"], header["vox_offset"] = qform_code, 352
        Path(path).write_bytes(header.binaryblock + Path(path).read_bytes()[348:])
    assert sitk.ReadImage("i/1.nii").GetSpacing() == pytest.approx(SPACING)
    result = converted(MASKS)
    assert stored(result, channel=0).GetSpacing() == pytest.approx(SPACING)
    same(labels(result), HEART)
