"""Each command's options reach its function, and its result reaches the user."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import typer

import nnunet_ramp
from nnunet_ramp import OpenDataset
from nnunet_ramp.cli import app
from tests.support.phantoms import ONE_EACH, write_dataset
from tests.support.results import read
from tests.support.scan_files import HEART, converted, noise, save
from tests.support.workspace import ramp


def test_every_command_is_run_by_some_test():
    text = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    run = re.findall(r'(?:\bramp\(|invoke\(app, \[|run_command\(\s*"nnunet-ramp",)\s*"([\w-]+)"', text)
    assert set(typer.main.get_command(app).commands) - set(run) == set()


def test_version():
    assert ramp("--version") == f"nnunet-ramp {nnunet_ramp.__version__}\n"


def test_annotate_and_merge(workspace):
    write_dataset(1, ONE_EACH, table=False)
    assert "--missing unknown" in ramp("annotate", 1, status=2)
    assert "Nothing was written" in ramp("annotate", 1, "--missing", "unknown", "--dry-run")
    assert "Next: nnunet-ramp train 1" in ramp("annotate", 1, "--missing", "unknown", "--missing", "bar=absent")
    assert OpenDataset.find(1).table.cases["case_000"].annotated == ("left_ball", "bar")
    assert "OUTER=INNER" in ramp("merge", 1, "-d", 2, "--region", "bar", status=2)
    assert "Dataset002_Small" in ramp(
        "merge", 1, "-d", 2, "--name", "Small", "--size", 16, 16, "--patient", "{patient}_*"
    )
    merged = OpenDataset.find(2)
    assert merged.labels("Phantom_case_000").values.shape == (1, 16, 16)
    assert {record.patient for record in merged.table.cases.values()} == {1}


def test_fingerprint(user_folder):
    save("1/ct.nii.gz", np.where(HEART, noise(), noise() - 1000))
    save("1/heart.nii.gz", HEART)
    result = converted('images = "{case}/ct.nii.gz"\nmasks = "{case}/{structure}.nii.gz"', channels=["CT"])
    path = result.dataset.preprocessed / "dataset_fingerprint.json"
    key, before = "foreground_intensity_properties_per_channel", json.loads(path.read_text())
    path.unlink()
    assert "without --clean" in ramp("fingerprint", 501)
    assert json.loads(path.read_text())[key] == before[key]


def test_find_best_complete_and_export(manual):
    printed = ramp("find-best", 501, "-c", "2d", "-f", 0, "--no-ensembles")
    assert "Best: nnUNetTrainerRAMP__nnUNetPlans__2d\n" in printed
    assert "3d_fullres" not in printed
    printed = ramp("complete", 501, "-d", 502, "-c", "2d", "3d_fullres", "-f", 0, "-device", "cpu")
    assert "4 cases hold model-labelled structures" in printed
    assert "__2d + nnUNetTrainerRAMP__nnUNetPlans__3d_fullres, folds 0" in printed
    assert OpenDataset.find(502).table.cases["clinic_1"].model_labelled == ("left_lung", "heart")
    assert "--overwrite" in ramp("complete", 501, "-d", 502, status=2)
    assert "Wrote" in ramp("export", 501, "-o", "model.zip", "-c", "3d_fullres")
    (checkpoint,) = (name for name in zipfile.ZipFile("model.zip").namelist() if name.endswith(".pth"))
    assert "3d_fullres/fold_0" in checkpoint


def test_prepare_and_restore(manual):
    assert "Wrote new" in ramp("prepare", 501, "new_patients", "-o", "inputs")
    assert "new.nii.gz" in ramp("restore", "inputs", "predictions", "-o", "masks_back")
    assert np.array_equal(read("masks_back/new.nii.gz"), read("predictions/new.nii.gz"))
