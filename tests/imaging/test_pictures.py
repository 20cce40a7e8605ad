import imagecodecs
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image, ImageFilter, ImageOps

from tests.support.scan_files import (
    FLAT_HEART,
    FLAT_LUNG,
    as_nnunet_reads,
    converted,
    dataset_json,
    labels,
    noise,
    pixels,
    refusal,
    same,
    save,
)

pytestmark = pytest.mark.usefixtures("user_folder")

GREY = noise(shape=(20, 24), dtype=np.uint8)
MASKS = 'images = "{case}.png"\nmasks = { heart = "m/{case}.*" }'
IMAGES = 'images = "i/{case}.*"\nmasks = { heart = "m/{case}.*" }'
MAP = 'images = "{case}.png"\nlabels = "m/{case}.*"\nmap = '
WHITE = FLAT_HEART * 255


def paletted(indices, colours, transparent=None):
    picture = Image.fromarray(indices).convert("P")
    picture.putpalette([value for colour in colours for value in colour])
    if transparent is not None:
        picture.info["transparency"] = transparent
    return picture


def soft(mask):
    blurred = np.asarray(Image.fromarray(mask * 255).filter(ImageFilter.GaussianBlur(0.6)))
    return np.where(mask, np.maximum(blurred, 140), np.minimum(blurred, 110))


def on_layer(colour):
    return np.dstack([np.full_like(WHITE, value) for value in colour] + [WHITE])


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("1.png", FLAT_HEART),
        ("1.png", WHITE),
        ("1.gif", WHITE),
        ("1.bmp", WHITE),
        ("1.png", FLAT_HEART.astype(bool)),
        ("1.tif", FLAT_HEART.astype(bool)),
        ("1.png", FLAT_HEART.astype(np.uint16) * 65535),
        ("1.png", soft(FLAT_HEART)),
        ("1.jpg", WHITE),
        ("1.png", np.dstack([WHITE] * 3)),
        ("1.png", np.dstack([WHITE * 0, WHITE * 0, soft(FLAT_HEART)])),
        ("1.png", on_layer((255, 0, 0))),
        ("1.png", on_layer((0, 0, 0))),
        ("1.tif", FLAT_HEART * np.float32(0.9882)),
        ("1.png", paletted(1 - FLAT_HEART, [(255, 255, 255), (0, 0, 0)])),
        ("1.png", paletted(FLAT_HEART, [(0, 0, 0), (128, 0, 0)])),
        ("1.png", paletted(FLAT_HEART, [(255, 255, 255), (200, 0, 0)])),
        ("1.png", paletted(1 - FLAT_HEART, [(0, 0, 200), (255, 255, 255)])),
        ("1.png", paletted(FLAT_HEART, [(255, 255, 255), (200, 0, 0)]).convert("RGB")),
        ("1.png", paletted(FLAT_HEART, [(255, 255, 255), (0, 0, 0)], transparent=0)),
        ("1.gif", paletted(1 - FLAT_HEART, [(0, 128, 0), (255, 0, 255)], transparent=1)),
        ("1.tif", np.where(np.indices(GREY.shape)[1] > 20, np.nan, FLAT_HEART).astype(np.float32)),
        ("1.nii.gz", sitk.GetImageFromArray(FLAT_HEART)),
    ],
)
def test_every_spelling_of_a_mask_gives_the_clean_one(name, mask):
    save("1.png", GREY)
    save(f"m/{name}", mask)
    same(labels(converted(MASKS)), FLAT_HEART)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (FLAT_HEART + 2 * FLAT_LUNG, "values 1, 2"),
        (WHITE + 128 * FLAT_LUNG, "values 128, 255"),
        (WHITE + FLAT_LUNG, "values 1, 255"),
        (np.dstack([WHITE, FLAT_LUNG * 255, WHITE * 0]), "mask of one structure"),
        (255 - WHITE, "dark outline on white"),
        (WHITE[:, :15], "another aspect ratio"),
    ],
)
def test_what_is_no_mask_of_the_image_is_refused(mask, cause):
    save("1.png", GREY)
    save("m/1.png", mask)
    message = refusal(MASKS)
    assert cause in message
    assert "m/1.png" in message


def test_a_palette_image_is_read_as_it_displays():
    save("1.png", paletted(GREY, [(255 - value,) * 3 for value in range(256)]))
    save("m/1.png", WHITE)
    same(pixels(converted(MASKS)), 255 - GREY)


def test_a_tiff_whose_zero_is_white_is_read_as_it_displays():
    save("m/1.png", WHITE)
    tifffile.imwrite(save("i/1.tif", GREY), GREY, photometric="miniswhite")
    same(pixels(converted(IMAGES)), 255 - GREY)


@pytest.mark.parametrize("mapping", ["{ heart = 2, lung = 1 }", '{ heart = "#FF0000", lung = "#0000ff" }'])
def test_a_palette_label_map_is_read_by_index_or_colour(mapping):
    save("1.png", GREY)
    save("m/1.png", paletted(2 * FLAT_HEART + FLAT_LUNG, [(0, 0, 0), (0, 0, 255), (255, 0, 0)]))
    same(labels(converted(MAP + mapping, ["heart", "lung"])), FLAT_HEART + 2 * FLAT_LUNG)


def test_a_gif_that_renumbered_its_greys_keeps_their_meaning():
    for case, values in (("1", FLAT_HEART + 2 * FLAT_LUNG), ("2", 2 * FLAT_LUNG)):
        save(f"{case}.png", GREY)
        save(f"m/{case}.gif", values)
    assert np.asarray(Image.open("m/2.gif")).max() == 1
    result = converted(MAP + '{ heart = 1, lung = 2 }\nempty = "absent"', ["heart", "lung"])
    same(labels(result, "a_2"), 2 * FLAT_LUNG)


def test_a_soft_mask_given_as_a_label_map_is_not_eroded():
    save("1.png", GREY)
    save("m/1.png", soft(FLAT_HEART))
    same(labels(converted(MAP + "{ heart = 255 }")), FLAT_HEART)


@pytest.mark.parametrize(
    ("dtype", "scale", "ending"),
    [(np.uint8, 2, ".png"), (np.uint16, 600, ".png"), (np.int16, -300, ".tif"), (np.float32, 0.01, ".tif")],
)
def test_bit_depth_is_kept(dtype, scale, ending):
    original = (GREY.astype(float) * scale).astype(dtype)
    tifffile.imwrite(save("i/1.tif", GREY), original)
    save("m/1.png", WHITE)
    result = converted(IMAGES)
    assert pixels(result).dtype == dtype
    same(as_nnunet_reads(result, result.dataset.raw / f"imagesTr/a_1_0000{ending}")[0][0], original)


def test_colour_needs_three_channels_and_keeps_sixteen_bits():
    colours = np.dstack([noise(seed, (20, 24), np.uint16) * 600 for seed in range(3)])
    save("1.png", GREY).write_bytes(imagecodecs.png_encode(colours))
    save("m/1.png", WHITE)
    assert "is in colour" in refusal(MASKS)
    result = converted(MASKS, channels=["R", "G", "B"])
    same(np.dstack([pixels(result, channel=index) for index in range(3)]), colours)


def test_grey_saved_as_rgba_is_one_channel():
    save("1.png", np.dstack([GREY, GREY, GREY, GREY * 0 + 255]))
    save("m/1.png", WHITE)
    same(pixels(converted(MASKS)), GREY)


@pytest.mark.parametrize("factor", [2, 3])
def test_a_finer_mask_is_scaled_onto_its_image_and_reported(factor):
    save("1.png", GREY)
    save("m/1.gif", np.kron(WHITE, np.ones((factor, factor), np.uint8)))
    result = converted(MASKS)
    same(labels(result), FLAT_HEART)
    assert "scaled onto their image: a_1" in result.summary


def test_scaling_leaves_no_gap_and_no_overlap_between_neighbours():
    rows, columns = np.mgrid[:80, :80]
    inside = (rows >= 8) & (rows < 72) & (columns >= 8) & (columns < 72)
    save("1.png", noise(shape=(80, 80), dtype=np.uint8))
    save("m/1.png", (inside * np.where(rows * 0.7 + 11 > columns, 1, 2)).astype(np.uint8))
    result = converted(MAP + "{ heart = 1, lung = 2 }", ["heart", "lung"], "size = [40, 20]")
    same(labels(result) > 0, inside[::2, ::4])
    assert "Overlap" not in result.summary


def test_sources_of_very_different_sizes_must_set_one_and_spacing_follows_it():
    save("1.png", GREY)
    save("m/1.png", WHITE)
    save("big/1.png", noise(shape=(80, 96), dtype=np.uint8))
    body = MASKS + '\nspacing = [0.5, 0.25]\n[sources.b]\nimages = "big/{case}.png"'
    assert "size = [" in refusal(body)
    result = converted(body, top="size = [40, 12]")
    assert pixels(result).shape == labels(result).shape == pixels(result, "b_1").shape == (40, 12)
    assert result.table.cases["a_1"].spacing == (0.25, 0.5)
    assert result.table.cases["b_1"].spacing is None
    assert "unknown (pixels)" in result.summary


def test_an_outline_that_scaling_would_erase_is_an_error():
    dot = np.zeros((80, 80), np.uint8)
    dot[40, 40] = 255
    save("1.png", noise(shape=(80, 80), dtype=np.uint8))
    save("m/1.png", dot)
    assert "larger `size`" in refusal(MASKS, top="size = [16, 16]")


def test_a_2d_nifti_becomes_a_picture_with_its_spacing_and_a_flipped_mask_is_placed():
    image, mask = sitk.GetImageFromArray(GREY), sitk.GetImageFromArray(FLAT_HEART)
    for own in (image, mask):
        own.SetSpacing((0.5, 2))
    save("i/1.nii", image)
    save("m/1.nrrd", mask[::-1, 1:15])
    result = converted(IMAGES)
    assert dataset_json(result)["file_ending"] == ".png"
    assert result.table.cases["a_1"].spacing == (2, 0.5)
    same(pixels(result), GREY)
    same(labels(result), FLAT_HEART)


def tagged(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return {"exif": tags}


def displayed(pixels, orientation):
    return np.asarray(ImageOps.exif_transpose(Image.open(save("shown.png", pixels, **tagged(orientation)))))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_picture_and_a_mask_with_one_orientation_tag_are_read_as_displayed(orientation):
    save("i/1.png", GREY, **tagged(orientation))
    tifffile.imwrite(save("m/1.tif", WHITE), WHITE, extratags=[(274, "H", 1, orientation)])
    result = converted(IMAGES)
    same(pixels(result), displayed(GREY, orientation))
    same(labels(result), displayed(FLAT_HEART, orientation))


@pytest.mark.parametrize("drawn_as_displayed", [True, False])
def test_the_shape_of_a_mask_tells_which_way_its_photograph_lay(drawn_as_displayed):
    save("i/1.jpg", GREY, **tagged(6))
    save("m/1.png", displayed(WHITE, 6) if drawn_as_displayed else WHITE)
    same(labels(converted(IMAGES)), displayed(FLAT_HEART, 6))


@pytest.mark.parametrize(("orientation", "columns"), [(3, 24), (6, 20)])
def test_a_mask_that_fits_its_photograph_either_way_is_refused(orientation, columns):
    save("i/1.jpg", GREY[:, :columns], **tagged(orientation))
    save("m/1.png", WHITE[:, :columns])
    assert "orientation tag" in refusal(IMAGES)


def test_a_tile_inside_its_structure_is_told_from_a_dark_outline_on_white():
    masks = {"1": FLAT_HEART, "2": 1 - FLAT_LUNG, "3": np.ones_like(FLAT_HEART)}
    for case, mask in masks.items():
        save(f"{case}.png", GREY + int(case))
        save(f"m/{case}.png", 255 * mask)
    result = converted(MASKS)
    for case, mask in masks.items():
        same(labels(result, f"a_{case}"), mask)


@pytest.mark.parametrize("other", [WHITE, np.full_like(WHITE, 255)], ids=["never outgrown", "never on black"])
def test_a_dark_outline_on_white_is_refused_among_other_masks_too(other):
    for case, mask in enumerate((255 - WHITE, other)):
        save(f"{case}.png", GREY + case)
        save(f"m/{case}.png", mask)
    assert "dark outline on white" in refusal(MASKS)


@pytest.mark.parametrize("transparent", [None, 0])
def test_a_blank_tile_among_masks_on_white_is_empty(transparent):
    for case, mask in enumerate((FLAT_HEART, 0 * FLAT_HEART, 0 * FLAT_HEART + 1)):
        save(f"{case}.png", GREY + case)
        save(f"m/{case}.png", paletted(mask, [(255, 255, 255), (200, 0, 0)], transparent))
    result = converted(MASKS + '\nempty = "absent"')
    assert [labels(result, case).sum() for case in result.table.cases] == [FLAT_HEART.sum(), 0, GREY.size]


def test_a_blank_white_picture_among_masks_on_white_is_not_taken_for_the_structure():
    for case, mask in enumerate((FLAT_HEART, 0 * FLAT_HEART)):
        save(f"{case}.png", GREY + case)
        save(f"m/{case}.png", paletted(mask, [(255, 255, 255), (200, 0, 0)]).convert("RGB"))
    assert "dark outline on white" in refusal(MASKS)


@pytest.mark.parametrize("body", [MASKS, MAP + "{ heart = 1 }"])
@pytest.mark.parametrize("bits", [FLAT_HEART == 1, FLAT_HEART == 0], ids=["as stored", "as displayed"])
def test_a_one_bit_tiff_whose_zero_is_white_marks_the_side_that_is_not_the_border(body, bits):
    save("1.png", GREY)
    tifffile.imwrite(save("m/1.tif", WHITE), bits, photometric="miniswhite")
    same(labels(converted(body)), FLAT_HEART)


def test_a_tiff_whose_zero_is_white_is_refused_where_its_border_does_not_tell():
    save("1.png", GREY)
    tifffile.imwrite(save("m/1.tif", WHITE), np.indices(GREY.shape)[0] < 15, photometric="miniswhite")
    assert "which side is the structure" in refusal(MASKS)


def test_palettes_that_number_their_colours_differently_are_not_read_by_index():
    black, red, blue = (0, 0, 0), (255, 0, 0), (0, 0, 255)
    for case in "12":
        save(f"{case}.png", GREY + int(case))
    save("m/1.png", paletted(FLAT_HEART + 2 * FLAT_LUNG, [black, red, blue]))
    save("m/2.png", paletted(2 * FLAT_HEART + FLAT_LUNG, [black, blue, red]))
    assert "#0000ff is 2 in a_1 and 1 in a_2" in refusal(MAP + "{ heart = 1, lung = 2 }", ["heart", "lung"])
    result = converted(MAP + '{ heart = "#ff0000", lung = "#0000ff" }', ["heart", "lung"])
    same(labels(result, "a_2"), FLAT_HEART + 2 * FLAT_LUNG)


def test_a_grey_value_is_found_beside_a_colour():
    for case, red in (("1", WHITE), ("2", WHITE + 255 * FLAT_LUNG)):
        save(f"{case}.png", GREY + int(case))
        save(f"m/{case}.png", np.dstack([red, WHITE, WHITE]))
    same(labels(converted(MAP + '{ heart = 255 }\nempty = "absent"'), "a_2"), FLAT_HEART)


def test_a_grey_picture_stands_for_red_green_and_blue_but_for_no_other_channels():
    save("1.png", GREY)
    save("m/1.png", WHITE)
    assert "holds one channel, and the dataset has 3" in refusal(MASKS, channels=["T1", "T2", "FLAIR"])
    same(pixels(converted(MASKS, channels=["R", "G", "B"]), channel=2), GREY)
