import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from tests.support.dicoms import NAMED, WITH_MASK, moved, segmentation, series, write, write_series
from tests.support.scan_files import (
    HEART,
    LUNG,
    box,
    converted,
    labels,
    noise,
    refusal,
    same,
    tilted,
)

pytestmark = pytest.mark.usefixtures("user_folder")
DEFLATED = "1.2.840.10008.1.2.8.1"


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_segmentation_without_its_empty_frames_is_placed(kind):
    # 19 x 23 bits do not fill their last byte.
    heart, lung = (HEART | box((6, 7), (0, 2), (0, 2)))[:, :19, :23], LUNG[:, :19, :23]
    slices = write_series("1/ct", series(noise()[:, :19, :23], tilted(15)))
    content = segmentation(slices, {"Left lung": lung, "heart": heart}, kind)
    assert content.NumberOfFrames <= 8
    write("1/labels.dcm", content)
    same(labels(converted(NAMED, ["heart", "left_lung"])), heart + 2 * lung)


def test_a_segmentation_of_one_segment_serves_as_a_mask(ct):
    write("1/heart.dcm", segmentation(ct, {"Segment 1": HEART}))
    same(labels(converted(WITH_MASK.replace(".nii.gz", ".dcm"))), HEART)


def drawn(content):
    write("1/labels.dcm", content)
    return labels(converted(NAMED))


def without_spacing(heights, thickness):
    """A segmentation of a square on slices at these heights above the image's first, which are 3 mm apart."""
    slices = moved(series(noise()[: len(heights) + 1]), [0, *heights])[1:]
    content = segmentation(slices, {"heart": box((0, 8), (2, 9), (3, 12))[: len(heights)]})
    measures = content.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.pop("SpacingBetweenSlices", None)
    measures.SliceThickness = thickness
    return content


@pytest.mark.parametrize(
    ("heights", "thickness", "filled"),
    [
        ([3, 12], 9, range(6)),
        ([12], 9, range(3, 6)),
        ([1.5, 7.5, 13.5], 6, range(6)),
        ([1.5, 7.5, 13.5], None, range(6)),
        ([1.5, 19.5], 6, [0, 1, 6, 7]),
        ([3, 15], 3, [1, 5]),
        ([3, 6, 15], None, [1, 2, 5]),
        (range(2, 8), 1, [1, 2]),
    ],
)
def test_a_segmentation_without_its_spacing_fills_the_slices_that_it_covers(ct, heights, thickness, filled):
    same(drawn(without_spacing(heights, thickness)), sum(box((at, at + 1), (2, 9), (3, 12)) for at in filled))


@pytest.mark.parametrize(("heights", "thickness"), [([3, 9, 15], 3), ([3, 9, 15], None), ([3, 15], None)])
def test_frames_that_may_be_thick_or_sparse_are_an_error(ct, heights, thickness):
    write("1/labels.dcm", without_spacing(heights, thickness))
    assert "does not say if they are that thick" in refusal(NAMED)


def run_lengths(plain):
    return np.array([1, 64, *[0] * 14], "<u4").tobytes() + imagecodecs.packbits_encode(plain.tobytes())


@pytest.mark.parametrize(
    ("kind", "syntax", "pack"),
    [
        ("BINARY", uid.RLELossless, lambda frame: run_lengths(np.packbits(frame, bitorder="little"))),
        ("BINARY", uid.RLELossless, run_lengths),
        ("FRACTIONAL", uid.RLELossless, run_lengths),
        ("BINARY", DEFLATED, lambda frame: zlib.compress(np.packbits(frame, bitorder="little"), wbits=-15)),
        ("LABELMAP", DEFLATED, lambda frame: zlib.compress(frame.tobytes(), wbits=-15)),
        ("BINARY", uid.DeflatedExplicitVRLittleEndian, None),
    ],
)
def test_a_compressed_segmentation_is_read(kind, syntax, pack):
    heart = HEART[:, :19, :23]
    content = segmentation(write_series("1/ct", series(noise()[:, :19, :23])), {"heart": heart}, kind)
    if pack:
        full = 255 if kind == "FRACTIONAL" else 1
        content.PixelData = pydicom.encaps.encapsulate([pack(full * frame) for frame in heart[3:0:-1]])
        content["PixelData"].VR, content["PixelData"].is_undefined_length = "OB", True
    content.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite("1/labels.dcm", content, implicit_vr=False, little_endian=True, force_encoding=True)
    same(labels(converted(NAMED)), heart)


def test_a_truncated_segmentation_is_an_error(ct):
    write("1/labels.dcm", segmentation(ct, {"heart": HEART}))
    Path("1/labels.dcm").write_bytes(Path("1/labels.dcm").read_bytes()[:-20])
    assert "truncated" in refusal(NAMED)
