import os

import numpy as np
import pytest
from PIL import Image

from nnunet_ramp import RampError, run_demo
from nnunet_ramp.demo.commands import Commands
from nnunet_ramp.demo.phantom import STRUCTURES, phantom
from nnunet_ramp.demo.run import new_run
from nnunet_ramp.imaging.formats.readers import open_segments, read_header, read_raster
from nnunet_ramp.imaging.mask_placement import place
from nnunet_ramp.storage.folders import ROOTS
from nnunet_ramp.storage.model.trained_model import Model
from tests.support.workspace import run_command


def test_neither_brightness_nor_place_tells_the_structures_apart():
    rng = np.random.default_rng(0)
    scans = [phantom(rng) for _ in range(100)]
    levels = np.arange(256)
    # The best rule that sees only a pixel's brightness, or only its place, against one right in three by chance.
    by_brightness = [sum(np.bincount(i[m == value], minlength=len(levels)) for i, m in scans) for value in (1, 2, 3)]
    by_place = [sum(labels == value for _, labels in scans).ravel() for value in (1, 2, 3)]
    for counts in (np.array(by_brightness), np.array(by_place)):
        assert (counts / counts.sum(axis=1, keepdims=True)).max(axis=0).sum() / 3 < 0.5


def test_each_run_gets_a_new_folder(tmp_path):
    (tmp_path / "run-1").mkdir()
    (tmp_path / "run-2").write_text("mine")
    assert [new_run(tmp_path).name for _ in range(2)] == ["run-3", "run-4"]
    with pytest.raises(RampError, match="is a file"):
        run_demo(tmp_path / "run-2")
    assert (tmp_path / "run-2").read_text() == "mine"


def test_a_length_that_stock_nnunet_lacks_is_refused(tmp_path):
    with pytest.raises(RampError, match="1, 5, 10, 20"):
        run_demo(tmp_path / "demo", epochs=3)
    assert not (tmp_path / "demo").exists()


@pytest.mark.commands
def test_a_failing_command_is_reported_with_its_output(tmp_path):
    with pytest.raises(RampError, match=r"(?s)configure 1 x` failed with status 2.*There is no dataset 1"):
        Commands(tmp_path).run("nnunet-ramp configure 1 x")


@pytest.mark.commands
def test_the_shortest_demo(workspace, tmp_path):
    for variable in ROOTS:
        os.mkdir(os.path.join(os.environ[variable], "Dataset001_Mine"))
    folder = tmp_path / "my demo"
    folder.mkdir()
    (folder / "report.html").write_text("mine")

    printed = run_command("nnunet-ramp", "demo", folder, "--epochs", 1, nnUNet_wandb_enabled="would crash")

    assert [path.name for path in workspace.glob("*/**/*")] == ["Dataset001_Mine"] * 3
    assert (folder / "report.html").read_text() == "mine"
    run, scores = folder / "run-1", {}
    for key, method in (("stock", "stock nnU-Net"), ("ramp", "nnunet-ramp")):
        pairs = [
            [read_raster(path).voxels for path in (truth, run / "predictions" / key / truth.name)]
            for truth in (run / "data" / "new_truth").iterdir()
        ]
        dice = [
            np.mean(
                [2 * ((a == value) & (b == value)).sum() / ((a == value).sum() + (b == value).sum()) for a, b in pairs]
            )
            for value in range(1, len(STRUCTURES) + 1)
        ]
        (row,) = [line.split()[-4:] for line in printed.splitlines() if line.startswith(f"  {method} ")]
        np.testing.assert_allclose(list(map(float, row)), [*dice, np.mean(dice)], atol=0.001)
        scores[key] = dice
    assert min(scores["ramp"]) > 0.5
    assert np.mean(scores["ramp"]) > np.mean(scores["stock"]) + 0.3

    (contours,) = run.glob("contours/*.rtstruct.dcm")
    assert printed.rstrip().endswith(str(contours))
    header, drawn = read_header(run / "data/dicom_export"), open_segments(contours)
    assert drawn.names == list(STRUCTURES)
    # The patient is the first of the new scans.
    predicted = read_raster(run / "predictions/ramp/new_01.nii.gz").voxels
    for index in range(len(STRUCTURES)):
        patch = place(drawn.draw(index, header), header.grid, set())
        assert np.array_equal(patch.voxels, predicted[patch.box] == index + 1)

    models = [Model(path) for path in run.glob("nnUNet_results/*/nnUNetTrainer*")]
    first, second = ({k: v.shape for k, v in m.load_checkpoint(0)["network_weights"].items()} for m in models)
    assert first == second
    assert all(model.trainer in (run / "report.html").read_text() for model in models)
    assert str(run / "report.html") in printed
    assert Image.open(run / "comparison.png").width == 1000
