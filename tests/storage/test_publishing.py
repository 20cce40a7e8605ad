"""A dataset appears whole, passes nnU-Net's checks, and costs the user nothing that was there."""

import json
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_ramp.conversion.annotate import annotate
from nnunet_ramp.conversion.merge import merge
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.dataset.ct_window import check_ct_window, write_fingerprint
from nnunet_ramp.storage.dataset.publish import staged_dataset
from tests.support import stock
from tests.support.phantoms import edit_json
from tests.support.scan_files import HEART, LUNG, box, contents, converted, noise, save, tilted, volume, write_sources
from tests.support.workspace import run_command

pytestmark = pytest.mark.usefixtures("user_folder")

BODY = 'images = "{case}/ct.nii.gz"\nmasks = "{case}/{structure}.nii.gz"\nany_intensity = true\n'


@pytest.fixture
def first(workspace):
    save("1/ct.nii.gz", noise())
    save("1/heart.nii.gz", HEART)
    result = converted(BODY, channels=["CT"])
    (result.dataset.results / "model").mkdir(parents=True)
    (result.dataset.results / "model/checkpoint_final.pth").write_text("weeks of training")
    return result


def test_a_taken_id_is_refused_and_overwriting_keeps_the_old(first, workspace):
    from nnunetv2.utilities.dataset_name_id_conversion import convert_id_to_dataset_name

    before = {name: contents(workspace / name) for name in ("raw", "preprocessed", "results")}
    with pytest.raises(RampError, match="is taken"):
        converted(BODY)
    with staged_dataset(501, "Other", overwrite=True) as folder:
        (folder / "dataset.json").write_text("{}")
        assert convert_id_to_dataset_name(501) == "Dataset501_Test"
    assert convert_id_to_dataset_name(501) == "Dataset501_Other"
    for name, files in before.items():
        (aside,) = (workspace / name / "replaced").iterdir()
        assert files
        assert contents(aside) == files


def test_an_interrupted_run_leaves_everything_as_it_was(first, workspace):
    before = contents(workspace)

    def interrupted():
        with staged_dataset(501, "Test", overwrite=True) as folder:
            (folder / "half").write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert contents(workspace) == before
    assert os.listdir(workspace / "raw") == ["Dataset501_Test"]


def test_a_failure_while_publishing_brings_the_old_dataset_back(first, workspace):
    (workspace / "results/replaced").write_text("a file where the folder should go")
    before = contents(workspace)
    with pytest.raises(RampError, match="Nothing was changed"):
        converted(BODY, overwrite=True)
    assert contents(workspace) == before


def test_a_full_disk_leaves_everything_as_it_was(first, workspace):
    before, limits = contents(workspace), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(RampError, match="Nothing was changed"):
            converted(BODY, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(workspace) == before


def test_a_dry_run_gives_the_summary_and_writes_nothing(first, workspace):
    before = contents(workspace)
    assert converted(BODY, channels=["CT"], dry_run=True).summary == first.summary
    assert contents(workspace) == before


def test_the_digest_follows_the_content_alone(first):
    assert converted(BODY, dataset_id=2).table.digest == first.table.digest
    save("1/heart.nii.gz", LUNG)
    moved = converted(BODY, dataset_id=3).table.digest
    save("1/ct.nii.gz", noise(5))
    assert len({first.table.digest, moved, converted(BODY, dataset_id=4).table.digest}) == 3


@pytest.mark.parametrize("kind", ["reoriented", "oblique", "flat"])
def test_stock_nnunet_verifies_the_dataset_and_would_have_found_our_fingerprint(kind, capsys):
    for case, code in enumerate(["LPS", "PIR", "SAL"]):
        image = noise(case) * box((0, 7), (1, 20), (2, 24))
        for name, array in (("ct", image), ("heart", HEART)):
            own = sitk.DICOMOrient(volume(array, tilted(40 + 5 * case) if kind == "oblique" else None), code)
            save(f"{case}/{name}.nii.gz", sitk.GetImageFromArray(array[1]) if kind == "flat" else own)
    result = converted(BODY, channels=["CT"])
    path = result.dataset.preprocessed / "dataset_fingerprint.json"
    ours = json.loads(path.read_text())
    stock.plan_and_preprocess(501, verify=True, clean=True)
    printed = capsys.readouterr()
    assert "verify_dataset_integrity Done" in printed.out
    assert "warning" not in (printed.out + printed.err).lower()
    theirs = json.loads(path.read_text())
    assert ours["shapes_after_crop"] == theirs["shapes_after_crop"]
    np.testing.assert_allclose(ours["spacings"], theirs["spacings"], rtol=1e-6)
    assert ours["median_relative_size_after_cropping"] == pytest.approx(theirs["median_relative_size_after_cropping"])
    key = "foreground_intensity_properties_per_channel"
    assert ours[key]["0"] == pytest.approx(theirs[key]["0"], abs=1.5)


def test_a_rarely_annotated_structure_survives_ct_normalisation(workspace):
    airway = box((0, 1), (0, 2), (0, 3))
    for case in range(12):
        save(f"{case}/ct.nii.gz", np.where(airway, noise(case) - 1000, noise(case)))
        save(f"{case}/liver.nii.gz", LUNG)
    save("0/airway.nii.gz", airway)

    def window(dataset, **options):
        stock.plan_and_preprocess(dataset.id, configurations=(), **options)
        plans = json.loads((dataset.preprocessed / "nnUNetPlans.json").read_text())
        check_ct_window(dataset, plans)
        return plans["foreground_intensity_properties_per_channel"]["0"]["percentile_00_5"]

    dataset = converted(BODY, ["liver", "airway"], channels=["CT"]).dataset
    darkest = (noise(0) - 1000)[airway > 0].min()
    assert window(dataset) == pytest.approx(darkest, abs=2)
    assert window(merge([501], 502).dataset) == pytest.approx(darkest, abs=2)

    with pytest.raises(RampError, match=r"(?s)airway lies at -9.*nnunet-ramp fingerprint 501"):
        window(dataset, clean=True)
    write_fingerprint(501)
    assert window(dataset) == pytest.approx(darkest, abs=2)

    edit_json(dataset.raw / "dataset.json", lambda content: content.pop("ramp_ct_quartiles"))
    with pytest.raises(RampError, match="airway lies at"):
        window(dataset, clean=True)
    edit_json(dataset.raw / "dataset.json", lambda content: content.pop("ramp"))
    annotate(501, missing="unknown")
    assert window(dataset) == pytest.approx(darkest, abs=2)


@pytest.mark.commands
def test_the_commands_work_on_many_cases_and_report_faults_without_a_traceback(workspace):
    for case in range(40):
        save(f"in/{case}/ct.nii.gz", noise(case))
        save(f"in/{case}/heart.nii.gz", HEART * (case > 0))
    body = BODY.replace("{case}", "in/{case}")
    refused = run_command("nnunet-ramp", "convert", write_sources(body), "-d", 501, "--workers", 1, status=2)
    assert "heart: a_0" in refused
    assert "Traceback" not in refused
    printed = run_command("nnunet-ramp", "convert", write_sources(body + 'empty = "absent"'), "-d", 501)
    assert "40 (1 absent)" in printed
    assert contents(workspace / "raw/Dataset501_Test") == contents(
        converted(body + 'empty = "absent"', dataset_id=1, workers=1).dataset.raw
    )
    run_command("nnunet-ramp", "prepare", 501, "in/3/ct.nii.gz", "-o", "scans")
    assert Path("scans/ct_0000.nii.gz").is_file()
