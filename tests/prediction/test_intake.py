"""What `convert` and `prepare` refuse, because it is not what the channel or the other scans are."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_ramp import RampError, annotate, merge, prepare
from nnunet_ramp.imaging.plausibility import Intensities
from tests.support import dicoms
from tests.support.phantoms import edit_json
from tests.support.scan_files import HEART, LUNG, box, converted, dataset_json, noise, refusal, save, volume

pytestmark = pytest.mark.usefixtures("user_folder")

FILES = 'images = "i/{case}.nii.gz"\nmasks = { heart = "m/{case}.nii.gz" }\n'
PAIRS = 'images = ["i/{case}.nii.gz", "j/{case}.nii.gz"]\nmasks = { heart = "m/{case}.nii.gz" }\n'
TRUNK = box((0, 8), (2, 19), (2, 23))


def ct(seed=0):
    return (np.select([LUNG > 0, HEART > 0, TRUNK > 0], [-850, 100, -60], -1024) + noise(seed)).astype(np.int16)


def t1(seed=0):
    return (TRUNK * (500 + 2 * noise(seed)) * (1 + seed / 5) - 300.0 * LUNG + 5).astype(np.int16)


def t2(seed=0):
    return ((TRUNK * (80 + noise(seed)) + 900 * HEART.astype(int)) * (1 + seed / 5)).astype(np.int16)


def pet(seed=0):
    return (TRUNK * noise(seed) / 60 + 7 * HEART).astype(np.float32)


NOT_CT = {
    "MR": (t1(), "like those of MR"),
    "PET": (pet(), "like those of MR, PET"),
    "8-bit": (((ct() + 160) * 0.6).clip(0, 255).astype(np.uint8), "8-bit"),
    "8-bit in floats": (((ct() + 160.0) * 2).clip(0, 255), "8-bit"),
    "offset": (ct() + 1024, "offset by 1024"),
    "offset and padded": (np.where(box((0, 8), (0, 1), (0, 24)), -2000, ct()) + 1024, "offset by 1024"),
    "normalised": ((ct() - ct().mean()) / ct().std(), "normalised"),
}


def write_cases(*channels, count=4):
    for case in range(count):
        for folder, make in zip("ij", channels, strict=False):
            save(f"{folder}/{case}.nii.gz", make(case))
        save(f"m/{case}.nii.gz", HEART)


def prepare_refusal(*images, **options):
    for number, image in enumerate(images):
        save(f"new/x_000{number}.nii.gz", image)
    with pytest.raises(RampError) as caught:
        prepare(501, "new", "scans", **options)
    assert not Path("scans").exists()
    return str(caught.value)


@pytest.mark.parametrize("kind", NOT_CT)
def test_a_ct_channel_takes_only_hounsfield_units(kind):
    scan, cause = NOT_CT[kind]
    write_cases(ct)
    save("i/3.nii.gz", scan)
    message = refusal(FILES, channels=["CT"])
    assert cause in message
    assert message.count("this channel: a_3.") == 1
    write_cases(ct)
    converted(FILES, channels=["CT"])
    assert cause in prepare_refusal(scan)
    assert prepare(501, "new", "scans", any_intensity=True).cases.keys() == {"x"}


def test_a_source_may_be_8_bit_on_purpose_and_its_model_then_takes_nothing_else():
    write_cases(lambda _: NOT_CT["8-bit"][0])
    assert "taken as they are" in converted(FILES + "any_intensity = true", channels=["CT"]).summary
    assert "is in Hounsfield units" in prepare_refusal(ct())
    assert "its units differ" in prepare_refusal(ct() + 1024)
    prepare(501, "i", "scans")
    with pytest.raises(RampError, match="--any-intensity"):
        merge([501], 502)
    merge([501], 502, any_intensity=True)


def test_dicom_tells_its_modality_and_the_dataset_keeps_it():
    save("m/0.nii.gz", HEART)
    body = 'images = "i/{case}"\nmasks = { heart = "m/{case}.nii.gz" }'
    dicoms.write_patient("i/0", t1(), modality="MR")
    assert "is MR, and the channel CT takes CT" in refusal(body, channels=["CT"])
    converted(body, channels=["anatomy"])
    assert dataset_json(annotate(501, overwrite=True))["ramp_profile"]["channels"][0]["modalities"] == ["MR"]
    dicoms.write_patient("new", t1())
    assert "is CT, and the channel anatomy takes MR" in prepare_refusal()


def test_an_mr_model_takes_any_scale_but_no_ct():
    write_cases(t1)
    converted(FILES, channels=["T1"])
    assert "looks like a CT" in prepare_refusal(ct())
    prepare(501, save("faint.nii.gz", t1() / 1000), "scans")


@pytest.mark.parametrize(("names", "first", "second"), [(["CT", "PET"], ct, pet), (["T1", "T2"], t1, t2)])
def test_swapped_channels_are_named(names, first, second):
    write_cases(first, second, count=5)
    save("i/2.nii.gz", second(2))
    save("j/2.nii.gz", first(2))
    message = refusal(PAIRS, channels=names)
    assert f"given as {names[0]} and looks like {names[1]}" in message
    assert "this channel: a_2." in message
    write_cases(first, second, count=5)
    converted(PAIRS, channels=names)
    assert "seem swapped" in prepare_refusal(second(7), first(7))
    prepare(501, ["i/{case}.nii.gz", "j/{case}.nii.gz"], "scans")


@pytest.mark.parametrize("step", [1e-6, 1e-3, 100, 1000])
def test_an_absurd_spacing_is_refused(step):
    write_cases(ct)
    save("i/3.nii.gz", volume(ct(), spacing=[step] * 3))
    save("m/3.nii.gz", volume(HEART, spacing=[step] * 3))
    assert f"3.nii.gz has a spacing of {step:.3g}" in refusal(FILES, channels=["CT"])
    write_cases(ct)
    converted(FILES, channels=["CT"])
    assert "has a spacing of" in prepare_refusal(volume(ct(), spacing=[step] * 3))
    prepare(501, save("fine.nii.gz", volume(ct(), spacing=(0.3, 0.3, 0.5))), "scans")


@pytest.mark.parametrize(
    ("trained_on", "refused"),
    [(lambda case: ct(case) - 150, ct() + 1024), (lambda case: ct(case) + 1024, ct()), (lambda _: 5000 * pet(), pet())],
    ids=["HU", "offset", "PET in Bq/ml"],
)
def test_a_dataset_with_no_profile_is_judged_by_nnunets_statistics(trained_on, refused):
    write_cases(trained_on)
    raw = converted(FILES + "any_intensity = true", channels=["CT"]).dataset.raw
    edit_json(raw / "dataset.json", lambda content: content.pop("ramp_profile"))
    assert "units" in prepare_refusal(refused)
    prepare(501, "i", "scans")


def test_the_profile_names_no_case():
    write_cases(ct)
    profile = dataset_json(converted(FILES, channels=["CT"]))["ramp_profile"]
    assert profile["structures"]["heart"]["size"] == pytest.approx([HEART.sum() * 2.64 / 1000] * 2, rel=1e-3)
    assert "a_" not in json.dumps(profile)


@pytest.mark.real_data
def test_real_scans_are_told_apart(real_data):
    def measured(pattern, offset=0):
        arrays = (sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in sorted(real_data.glob(pattern))[::5])
        return {Intensities.measure(own + offset).not_hounsfield is None for own in arrays}

    assert measured("neck/images/*") == {True}
    assert measured("neck/images/*", 1024) == measured("hippocampus/images/*") == {False}
