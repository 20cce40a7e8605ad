from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from pydicom import uid

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.dicom.outline_files import item
from nnunet_ramp.imaging.dicom.series import read, read_header
from tests.support import dicoms
from tests.support.dicoms import WITH_MASK, series, write, write_series
from tests.support.scan_files import (
    FLAT_HEART,
    HEART,
    converted,
    labels,
    noise,
    pixels,
    same,
    save,
)

pytestmark = pytest.mark.usefixtures("user_folder")


def test_a_rescale_past_sixteen_bits_does_not_wrap():
    write_series("1/ct", series(noise(dtype=np.uint16) * 600, RescaleSlope=1, RescaleIntercept=-1024))
    save("1/heart.nii.gz", HEART)
    same(pixels(converted(WITH_MASK)), noise(dtype=int) * 600 - 1024)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_compressed_series_are_read(syntax):
    values = (noise() - 50) * 20
    slices = series(values)
    for content, plane in zip(slices, values, strict=True):
        if syntax == uid.RLELossless:
            content.compress(syntax)
        elif syntax == uid.JPEG2000Lossless:
            dicoms.encapsulate(content, imagecodecs.jpeg2k_encode(plane, codecformat="j2k", reversible=True), syntax)
        elif syntax == uid.JPEGLSLossless:
            dicoms.encapsulate(content, imagecodecs.jpegls_encode(plane.view(np.uint16)), syntax)
        else:
            dicoms.encapsulate(content, imagecodecs.ljpeg_encode(plane.view(np.uint16), bitspersample=16), syntax)
    write_series("1/ct", slices)
    save("1/heart.nii.gz", HEART)
    same(pixels(converted(WITH_MASK)), values)


def test_a_monochrome1_radiograph_is_inverted_and_keeps_its_spacing():
    plane = noise(shape=(20, 24), dtype=np.uint16) * 40
    write("1.dcm", dicoms.radiograph(plane, PhotometricInterpretation="MONOCHROME1", PixelSpacing=[0.2, 0.1]))
    save("1.png", FLAT_HEART)
    result = converted('images = "{case}.dcm"\nmasks = { heart = "{case}.png" }')
    same(pixels(result), 4095 - plane)
    same(labels(result), FLAT_HEART)
    assert result.table.cases["a_1"].spacing == (0.2, 0.1)


def test_the_spacing_setting_is_for_files_that_give_none():
    for case, spacing in enumerate(([0.2, 0.1], None, [0, 0])):
        write(f"{case}.dcm", dicoms.radiograph(noise(case, (20, 24), np.uint16), PixelSpacing=spacing))
        save(f"{case}.png", FLAT_HEART)
    result = converted('images = "{case}.dcm"\nmasks = { heart = "{case}.png" }\nspacing = [0.5, 0.5]')
    assert [record.spacing for record in result.table.cases.values()] == [(0.2, 0.1), (0.5, 0.5), (0.5, 0.5)]
    assert "in place of `spacing`: a_0" in result.summary


def values_of(slices):
    write_series("scan", slices)
    return read(Path("scan")).voxels


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_high_throughput_jpeg_2000_is_read(dtype):
    values = (noise() - 50).astype(dtype)
    slices = series(values)
    for content, plane in zip(slices, values, strict=True):
        dicoms.encapsulate(content, imagecodecs.htj2k_encode(plane, reversible=True), uid.HTJ2KLossless)
    same(values_of(slices), values)


@pytest.mark.parametrize(
    ("syntax", "photometric", "options"),
    [
        (uid.JPEGBaseline8Bit, "YBR_FULL_422", {"level": 98, "subsampling": "422"}),
        (uid.JPEGExtended12Bit, "YBR_FULL_422", {"level": 98, "subsampling": "422"}),
        (uid.JPEGExtended12Bit, "YBR_FULL", {"level": 98, "subsampling": "444"}),
        (uid.JPEGExtended12Bit, "RGB", {"level": 98, "outcolorspace": "RGB"}),
        (uid.JPEGLosslessSV1, "RGB", {"lossless": True}),
    ],
)
def test_a_colour_jpeg_keeps_its_colours(syntax, photometric, options):
    picture = np.full((16, 32, 3), (200, 40, 90), np.uint8)
    picture[8:] = (20, 180, 240)
    content = dicoms.radiograph(np.zeros((16, 32), np.uint16))
    content.set_pixel_data(picture, "RGB", 8)
    content.PhotometricInterpretation = photometric
    dicoms.encapsulate(content, imagecodecs.jpeg8_encode(picture, **options), syntax)
    np.testing.assert_allclose(values_of([content])[0].astype(int), picture, atol=3)


def test_an_encoding_that_cannot_be_decoded_is_named():
    content = dicoms.radiograph(noise(shape=(20, 24), dtype=np.uint16))
    dicoms.encapsulate(content, b"film", uid.MPEG2MPML)
    with pytest.raises(RampError, match="is encoded as MPEG2") as caught:
        values_of([content])
    assert "truncated" not in str(caught.value)


@pytest.mark.parametrize("modality", ["CT", "PT"])
def test_monochrome1_does_not_change_a_measurement(modality):
    attributes = {"RescaleSlope": 2, "RescaleIntercept": -1024, "PhotometricInterpretation": "MONOCHROME1"}
    same(values_of(series(noise(), Modality=modality, Units="GML", **attributes)), 2 * noise() - 1024)


def test_monochrome1_is_inverted_after_the_lookup_table():
    plane, table = noise(shape=(20, 24), dtype=np.uint16), np.arange(100) ** 2 // 3
    lookup = item(LUTDescriptor=[100, 0, 12])
    lookup.add_new("LUTData", "US", table.tolist())
    content = dicoms.radiograph(plane, PhotometricInterpretation="MONOCHROME1", ModalityLUTSequence=[lookup])
    same(values_of([content])[0], 4095 - table[plane])


def test_monochrome1_is_inverted_alike_on_slices_with_their_own_rescale():
    slopes = np.arange(1, 9)
    slices = series(noise(dtype=np.uint8), Modality="MR", PhotometricInterpretation="MONOCHROME1", RescaleIntercept=0)
    for content, slope in zip(slices, slopes, strict=True):
        content.RescaleSlope = int(slope)
    same(values_of(slices), 8 * 255 - noise() * slopes[:, None, None])


@pytest.mark.parametrize(
    ("dtype", "padding", "elements"),
    [
        (np.int16, [-2000], {"PixelPaddingValue": ("SS", -2000)}),
        (np.int16, [-2000], {"PixelPaddingValue": ("US", 63536)}),
        (np.int16, [-3000, -2500], {"PixelPaddingValue": ("SS", -3000), "PixelPaddingRangeLimit": ("SS", -2000)}),
        (np.uint16, [65535], {"PixelPaddingValue": ("US", 65535)}),
    ],
)
@pytest.mark.parametrize("intercept", [0, -1024])
def test_the_padding_of_a_ct_is_air(dtype, padding, elements, intercept):
    values, expected = noise(dtype=dtype), noise() + intercept
    values[:, :, : len(padding)], expected[:, :, : len(padding)] = padding, -1024
    slices = series(values, RescaleSlope=1, RescaleIntercept=intercept)
    for content in slices:
        for keyword, element in elements.items():
            content.add_new(keyword, *element)
    same(values_of(slices), expected)


def test_the_padding_of_a_radiograph_is_black():
    plane = noise(shape=(20, 24), dtype=np.uint16)
    plane[:3] = 0
    content = dicoms.radiograph(plane, PhotometricInterpretation="MONOCHROME1")
    content.add_new("PixelPaddingValue", "US", 0)
    same(values_of([content])[0], np.where(plane, 4095 - plane, 0))


def test_a_padding_value_within_the_images_range_erases_nothing():
    slices = series(noise() - 50)
    for content in slices:
        content.add_new("PixelPaddingValue", "SS", 0)
    same(values_of(slices), noise() - 50)


@pytest.mark.parametrize(
    ("attributes", "spacing"),
    [
        ({}, (0.3, 0.2)),
        ({"EstimatedRadiographicMagnificationFactor": 2}, (0.15, 0.1)),
        ({"PixelSpacing": [0.25, 0.25]}, (0.25, 0.25)),
    ],
)
def test_a_radiographs_spacing_is_the_detectors_unless_it_was_calibrated(attributes, spacing):
    plane = noise(shape=(20, 24), dtype=np.uint16)
    write("1.dcm", dicoms.radiograph(plane, ImagerPixelSpacing=[0.3, 0.2], **attributes))
    assert read_header(Path("1.dcm")).grid.spacing[1:] == pytest.approx(spacing)
