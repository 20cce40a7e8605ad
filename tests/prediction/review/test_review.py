"""The findings on a scan's masks, and the page that shows them."""

import csv
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup

from nnunet_ramp import predict
from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.imaging.grid import UPRIGHT, Grid
from nnunet_ramp.imaging.orientation import Axes
from nnunet_ramp.prediction.review.findings import review_scan
from nnunet_ramp.storage.dataset.profile import CaseProfile, Profile
from tests.support import dicoms
from tests.support.made_models import configuration, write_model
from tests.support.scan_files import HEART, SHAPE, box, converted, dataset_json, noise, save

SCHEME = LabelScheme({"Parotid_L": (1,), "Rt Parotid": (2,), "tumour": (3,)})
GRID = Grid(SHAPE, UPRIGHT.copy(), located=True)
LEFT, RIGHT, TUMOUR = box((2, 6), (4, 9), (17, 22)), box((2, 6), (4, 9), (2, 7)), box((1, 3), (12, 15), (9, 12))
TRAINING = [LEFT + 2 * RIGHT, LEFT + 2 * RIGHT + 3 * TUMOUR]
PROFILE = Profile.of([], [CaseProfile.measure([], own, GRID, SCHEME, SCHEME.structures) for own in TRAINING])
DOUBTS = dict.fromkeys(SCHEME.structures, 0.1)


@pytest.mark.parametrize("axes", [Axes(), Axes((2, 0, 1), (True, False, True))], ids=["as trained", "turned"])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (LEFT + 2 * RIGHT, {}),
        (LEFT + 3 * TUMOUR, {"Rt Parotid": ("missing",)}),
        (2 * LEFT + RIGHT, {"Parotid_L": ("on the side of Rt Parotid",), "Rt Parotid": ("on the side of Parotid_L",)}),
        (RIGHT, {"Parotid_L": ("on the side of Rt Parotid",), "Rt Parotid": ("missing",)}),
        (
            LEFT + RIGHT,
            {"Parotid_L": ("partly on the side of Rt Parotid", "larger than in training"), "Rt Parotid": ("missing",)},
        ),
        (LEFT * box((2, 3), (0, 20), (0, 24)) + 2 * RIGHT, {"Parotid_L": ("smaller than in training",)}),
    ],
)
def test_findings(labels, expected, axes):
    review = review_scan("x", axes.of_array(labels), axes.of_grid(GRID), SCHEME, PROFILE, DOUBTS)
    assert {mask.structure: mask.findings for mask in review.masks if mask.findings} == expected
    grave = any("smaller" not in findings[0] for findings in expected.values())
    assert (review.score > 0.11) == grave


def test_without_a_profile_the_names_tell_the_sides():
    for labels, odd in ((LEFT + 2 * RIGHT + 3 * TUMOUR, 0), (2 * LEFT + RIGHT + 3 * TUMOUR, 2)):
        review = review_scan("x", labels, GRID, SCHEME, Profile(channels=()), DOUBTS)
        assert sum(bool(mask.findings) for mask in review.masks) == odd


@pytest.mark.usefixtures("user_folder")
def test_the_page_ranks_the_scans_and_shows_three_planes_of_every_channel():
    name = "=<b>heart"
    for case in range(2):
        for channel in ("T1", "T2"):
            save(f"{channel}/{case}.nii.gz", noise(case) + 900 * HEART.astype(np.int16))
        save(f"m/{case}.nii.gz", HEART)
    body = f'images = ["T1/{{case}}.nii.gz", "T2/{{case}}.nii.gz"]\nmasks = {{ "{name}" = "m/{{case}}.nii.gz" }}'
    result = converted(body, [name], channels=["T1", "T2"])
    write_model(
        result.dataset.results, dataset_json(result), made=configuration((8, 16, 16), (3, 1.1, 0.8), bright=True)
    )
    for case, contrast in (("clear", 900), ("faint", 40)):
        for channel in ("T1", "T2"):
            slices = dicoms.series(noise() + contrast * HEART.astype(np.int16), Modality="MR")
            for number, content in enumerate(slices):
                content.InstanceNumber = 50 - number
            dicoms.write_series(f"new/{case}/{channel}", slices, "")
    assert not predict(501, ["new/{case}/T1", "new/{case}/T2"], "out", formats="nifti").failures
    with open("out/review.csv", encoding="utf-8-sig") as file:
        faint, clear = csv.DictReader(file)
    assert (faint["case"], faint["findings"], clear["structure"]) == ("faint", "larger than in training", f"'{name}")
    assert float(clear["size"]) == float(clear["usual_to"]) == pytest.approx(HEART.sum() * 2.64 / 1000, rel=1e-3)
    page = BeautifulSoup(Path("out/review.html").read_text(encoding="utf-8"), "html.parser")
    assert not page.find("b")
    planes = ["axial slice 2 of 8 (image number 49)", "coronal slice 6 of 20", "sagittal slice 5 of 24"]
    captions = [own.text for own in page.select("#scan-2 figcaption")]
    assert captions == [f"{channel}, {plane}" for channel in ("T1", "T2") for plane in planes]
