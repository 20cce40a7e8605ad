"""Files from real scanners and tools convert voxel for voxel."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_ramp.prediction.prepare import prepare
from tests.support.scan_files import converted, labels, laid_on, pixels, refusal, same, stored, stored_records

pytestmark = [pytest.mark.real_data, pytest.mark.usefixtures("user_folder")]


@pytest.fixture
def link(real_data):
    return lambda name: Path("1").symlink_to(real_data / "formats" / name)


def expected(result, name):
    return laid_on(sitk.ReadImage(f"1/{name}"), stored(result))


def test_rtstruct(link):
    link("rtstruct")
    body = 'images = "{case}/ct"\nlabels = "{case}/rtstruct.dcm"\nmap = { tumour = "gtv mass ct" }'
    result = converted(body, ["tumour"], channels=["CT"])
    same(labels(result), expected(result, "expected_mask.nii.gz"))
    assert labels(result).sum() == sitk.GetArrayFromImage(sitk.ReadImage("1/expected_mask.nii.gz")).sum()
    same(laid_on(stored(result, channel=0), sitk.ReadImage("1/expected_image.nii.gz")), expected_image())
    prepare(501, "1/ct", "scans")
    assert Path("scans/ct_0000.nii.gz").read_bytes() == (result.dataset.raw / "imagesTr/a_1_0000.nii.gz").read_bytes()


def expected_image():
    return sitk.GetArrayFromImage(sitk.ReadImage("1/expected_image.nii.gz"))


@pytest.mark.parametrize(
    ("file", "segment", "reference", "value"),
    [
        ("liver", "Liver", "liver_seg", 1),
        ("partial_overlaps", "GREEN", "partial_overlaps-1", 1),
        ("partial_overlaps", "ORANGE", "partial_overlaps-2", 2),
        ("partial_overlaps", "PURPLE", "partial_overlaps-3", 3),
        ("partial_overlaps", "light blue", "partial_overlaps-1", 4),
        ("partial_overlaps", "dark blue", "partial_overlaps-1", 5),
    ],
)
def test_dicom_seg(link, file, segment, reference, value):
    link("dicom_seg")
    result = converted(
        f'images = "{{case}}/ct-3slice"\nlabels = "{{case}}/{file}.dcm"\nmap = {{ heart = "{segment}" }}'
    )
    same(labels(result), expected(result, f"{reference}.nrrd") == value)


def test_slicer(link):
    link("slicer")
    body = 'images = "{case}/CTChest4.nrrd"\nlabels = "{case}/SegmentationOverlapping.seg.nrrd"'
    result = converted(body, ["ribs", "right_lung"])
    plain = expected(result, "Segmentation.seg.nrrd")
    same(labels(result), (plain == 1) + 2 * (plain == 5))
    layers = sitk.GetArrayFromImage(sitk.ReadImage("1/SegmentationOverlapping.seg.nrrd"))
    same(labels(converted(body, ["overlapping_sphere"], dataset_id=502)), layers[..., 1])


def test_per_organ_masks(link):
    link("per_organ")
    names = sorted(path.name.removesuffix(".nii.gz") for path in Path("1/masks").iterdir())
    body = 'images = "{case}/ct.nii.gz"\nmasks = "{case}/masks/{structure}.nii.gz"\n'
    assert refusal(body, names).count(": a_1") == 77
    result = converted(body + 'empty = "absent"', names, channels=["CT"])
    same(pixels(result), expected(result, "ct.nii.gz"))
    same(labels(result), np.sum([value * expected(result, f"masks/{n}.nii.gz") for value, n in enumerate(names, 1)], 0))
    assert len(stored_records(result)["a_1"]["empty"]) == 77
