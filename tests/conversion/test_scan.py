import os
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import nnunet_ramp
from nnunet_ramp.cli import app
from nnunet_ramp.conversion.sources_text import quoted
from tests.support.dicoms import series, write, write_patient
from tests.support.scan_files import HEART, LUNG, labels, noise, same

pytestmark = pytest.mark.usefixtures("user_folder")


def patient(seed, rois=None, **options):
    labels = None if rois is None else HEART + 2 * LUNG
    write_patient(f"export/{seed % 2}", noise(seed), labels, rois, patient=f"SECRET-{seed}", **options)


def test_the_command_lists_an_export_and_its_draft_converts():
    patient(1, {"Parotid_L": 1, "Parotid_R": 2, "BODY": [1, 2], "Larynx": 9, "Parotids": [1, 2]})
    patient(2, {"Lt Parotid": 1, "Parotid_L PRV": [1, 2], 'z"#': 2})
    patient(3, {"parotid l": 1, "rt parotid": 9})
    patient(4)
    write("export/scout", series(noise()[:1], PatientID="SECRET-4", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[0])
    for index, content in enumerate(series(noise(5), PatientID="SECRET-5")):
        write(f"export/cut{index}", content)
    os.truncate("export/cut3", 1000)
    Path("export/notes.txt").write_text("Exported on Monday")
    Path("export/loop").symlink_to(Path("export").absolute())

    listing = CliRunner().invoke(app, ["scan", "export", "-o", "sources.toml"], catch_exceptions=False).output
    lines = [" ".join(line.split()) for line in listing.splitlines()]
    assert 'left_parotid 3 drawn "Lt Parotid" 1, "Parotid_L" 1, "parotid l" 1' in lines
    assert 'right_parotid 1 drawn, 1 empty "Parotid_R" 1, "rt parotid" 1' in lines
    assert {"SECRET-4", "not DICOM: 1", "1 CT '', localiser"} < set(lines)
    assert "cut3 is a truncated DICOM image" in listing
    assert "Found 5 patients, 6 series, 3 outline sets and 1 damaged file." in lines

    assert "SECRET" not in Path("sources.toml").read_text()
    result = nnunet_ramp.convert("sources.toml", 501)
    by_annotation = sorted(result.table.cases, key=lambda case: len(result.table.cases[case].annotated))
    for case, expected in zip(by_annotation, (0, HEART, HEART, HEART + 2 * LUNG), strict=True):
        same(labels(result, case), expected)


def test_the_draft_offers_the_choices_that_convert_would_ask_for():
    patient(1, {"Heart": 1})
    for seed, kernel in enumerate(("soft", "sharp")):
        write_patient("export", noise(seed + 2), patient="p2", SeriesDescription=kernel)
    Path("settings").mkdir()
    draft = nnunet_ramp.scan("export", "settings/sources.toml").draft
    with pytest.raises(nnunet_ramp.RampError, match="2 series of one patient"):
        nnunet_ramp.convert("settings/sources.toml", 501)
    chosen = [line.replace("# ", "", 1) if "'soft'" in line else line for line in draft.splitlines()]
    Path("settings/sources.toml").write_text("\n".join(chosen))
    assert (
        "taken for CT (clinic): CT '' (1), CT 'soft' (1)" in nnunet_ramp.convert("settings/sources.toml", 501).summary
    )


def test_an_edited_sources_file_is_never_replaced_unasked():
    patient(1, {"Heart": 1})
    Path("sources.toml").write_text("mine")
    with pytest.raises(nnunet_ramp.RampError, match="--overwrite"):
        nnunet_ramp.scan("export", "sources.toml")
    assert Path("sources.toml").read_text() == "mine"
    nnunet_ramp.scan("export", "sources.toml", overwrite=True)
    assert tomllib.loads(Path("sources.toml").read_text())["structures"] == ["heart"]


def test_a_folder_without_dicom_is_an_error():
    Path("export.zip").write_bytes(b"PK" * 200)
    with pytest.raises(nnunet_ramp.RampError, match="Unpack any archives"):
        nnunet_ramp.scan(".")


@given(st.text())
def test_any_name_stays_text_in_the_draft(name):
    assert quoted(name).isprintable()
    assert tomllib.loads(f"name = {quoted(name)}") == {"name": name}
