import io
import json
import os
import pickle
import shlex
import shutil
import socket
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.model_sharing.model_import import install_model_from_zip_file
from nnunetv2.postprocessing.remove_connected_components import apply_postprocessing

import nnunet_ramp
from nnunet_ramp.errors import RampError
from nnunet_ramp.prediction import standalone
from nnunet_ramp.prediction.export import export
from nnunet_ramp.selection.find_best import find_best
from nnunet_ramp.storage.model.trained_model import Model
from tests.support.phantoms import edit_json
from tests.support.results import TRAINER, maps_in, snapshot
from tests.support.stock import predict
from tests.support.workspace import run_command

STOCK_SESSION = """
import importlib.metadata, importlib.util, json, multiprocessing.pool, os, runpy, sys, types
assert importlib.util.find_spec("nnunet_ramp") is None
# Spawned workers would each import torch again.
multiprocessing.get_context = lambda *_: types.SimpleNamespace(Pool=multiprocessing.pool.ThreadPool)
# nnU-Net does not bring these.
sys.modules.update(dict.fromkeys(["pydantic", "pydicom", "highdicom", "typer"]))
for sys.argv in json.loads(sys.argv[1]):
    if sys.argv[0] != "python":
        importlib.metadata.entry_points(group="console_scripts")[sys.argv[0]].load()()
        continue
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stopped:
        assert not stopped.code
"""


def run_without_the_package(folder, commands):
    """In an environment that sees nnU-Net's packages through a plain path, so that our .pth files do not run."""
    venv.create(folder / "venv", symlinks=os.name != "nt")
    python = folder / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    next((folder / "venv").rglob("site-packages")).joinpath("stock.pth").write_text(sysconfig.get_path("purelib"))
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("nnUNet_", "PYTHON"))}
    environment |= {"nnUNet_results": str(folder / "results"), "nnUNet_def_n_proc": "1"}
    words = [shlex.split(command.replace("$nnUNet_results", str(folder / "results"))) for command in commands]
    for command in words:
        command += ["-device", "cpu", "-npp", "0", "-nps", "0"] if command[0] == "nnUNetv2_predict" else []
    done = subprocess.run(
        [python, "-c", STOCK_SESSION, json.dumps(words)], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def new_scans(dataset, folder):
    folder.mkdir(parents=True)
    for number, path in enumerate(sorted((dataset.raw / "imagesTr").iterdir())[:2]):
        shutil.copy(path, folder / f"new{number}_0000{''.join(path.suffixes)}")
    return folder


def contents(path):
    """Every file's name and bytes, also inside the checkpoints, which are zips themselves."""
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            yield name.encode()
            data = archive.read(name)
            yield from contents(io.BytesIO(data)) if name.endswith(".pth") else [data]


@pytest.mark.commands
def test_an_ensemble_predicts_the_same_masks_without_the_package(trained, tmp_path):
    scans = new_scans(trained, tmp_path / "elsewhere/INPUT_FOLDER")
    printed = run_command(
        "nnunet-ramp", "export", 1, "-c", "long", "short", "-f", 0, 1, "-o", tmp_path / "my model.zip"
    )
    commands = [line for line in printed.splitlines() if line.startswith("  ")]
    commands[1] = commands[1].replace("OUTPUT_FOLDER", "OUTPUT_OF_SCRIPT")
    run_without_the_package(scans.parent, commands)
    np.testing.assert_equal(maps_in(scans.with_name("OUTPUT_OF_SCRIPT")), maps_in(scans.with_name("OUTPUT_FOLDER")))
    probabilities = []
    for number, name in enumerate(("long", "short"), 1):
        (tmp_path / name).mkdir()
        predict(trained.model_folder(TRAINER, "nnUNetPlans", name), [0, 1], scans, tmp_path / name, True)
        np.testing.assert_equal(maps_in(scans.with_name(f"OUTPUT_FOLDER_MODEL_{number}")), maps_in(tmp_path / name))
        probabilities.append(np.load(tmp_path / name / "new0.npz")["probabilities"])
    ensembled = maps_in(scans.with_name("OUTPUT_FOLDER"))["new0"]
    assert np.array_equal(ensembled, sum(probabilities).argmax(0)[0])
    assert len(np.unique(ensembled)) == 4
    folders = [tmp_path / "long", *scans.parent.glob("OUTPUT_*")]
    written = b"\n".join(path.read_bytes() for folder in folders for path in folder.iterdir())
    assert not [case for case in maps_in(trained.raw / "labelsTr") if case.encode() in written]


def test_it_holds_only_what_prediction_needs(trained, trained_once, tmp_path):
    model = trained.model_folder(TRAINER, "nnUNetPlans", "short")
    edit_json(model / "plans.json", lambda plans: plans["configurations"]["short"].update(note=str(tmp_path)))
    shutil.copy(trained.raw / "dataset.json", model)  # As a stock trainer leaves it: with the whole table.
    assert Model(model).load_checkpoint(0)["ramp"]["kit"], "the teacher should be there to be left out"
    exported = export(1, tmp_path / "model.zip", "short")
    with zipfile.ZipFile(exported.file) as archive:
        names = {name.removeprefix(exported.folders[0] + "/") for name in archive.namelist()}
        checkpoint = torch.load(io.BytesIO(archive.read(f"{exported.folders[0]}/fold_0/checkpoint_final.pth")))
    assert {name for name in names if not name.endswith(".py")} == {
        "plans.json",
        "dataset.json",
        "predict.json",
        "inference_instructions.txt",
    } | {f"fold_{fold}/checkpoint_final.pth" for fold in (0, 1)}
    assert set(checkpoint) == {"network_weights", "trainer_name", "init_args", "inference_allowed_mirroring_axes"}
    assert checkpoint["inference_allowed_mirroring_axes"] is None
    everything = b"\n".join(contents(exported.file))
    assert b"left_ball" in everything
    for private in ("case_0", 'archive"', tmp_path, trained_once, Path.cwd(), f'"{socket.gethostname()}"', "hostname"):
        assert os.fsencode(private) not in everything


def test_installing_overwrites_no_other_model(trained, tmp_path):
    short, long = (trained.model_folder(TRAINER, "nnUNetPlans", name) / "fold_0" for name in ("short", "long"))
    shutil.copy(long / "checkpoint_final.pth", short / "checkpoint_best.pth")  # The best may also be the final one.
    before = snapshot(trained.results)
    options = [{"folds": [0]}, {"folds": [1]}, {"folds": [0], "checkpoint": "checkpoint_best.pth"}]
    exports = [export(1, tmp_path / f"{number}.zip", "short", **each) for number, each in enumerate(options)]
    assert len({each.folders for each in exports}) == 3
    for each in exports:
        install_model_from_zip_file(str(each.file))
    assert before.items() < snapshot(trained.results).items()
    assert export(1, tmp_path / "again.zip", "short", folds=[0]).folders == exports[0].folders


def test_by_default_it_ships_the_choice_of_find_best_with_its_postprocessing(trained, tmp_path):
    selection = find_best(1, ["short"])
    exported = export(1, tmp_path / "best.zip")
    assert exported.choice.models == selection.best.models
    assert exported.stock_commands[-1].startswith("nnUNetv2_apply_postprocessing")
    steps = zipfile.ZipFile(exported.file).read(f"{exported.folders[0]}/postprocessing.pkl")
    assert b"nnunet_ramp" not in steps
    case, path = next(iter(selection.best.models[0].cross_validation_predictions().items()))
    expected = maps_in(selection.folder / "postprocessed")[case]
    assert np.array_equal(apply_postprocessing(maps_in(path.parent)[case], *pickle.loads(steps)), expected)
    scans = new_scans(trained, tmp_path / "scans")
    install_model_from_zip_file(str(exported.file))
    standalone.main(trained.results.parent / exported.folders[0], [str(scans), str(tmp_path / "script")])
    (tmp_path / "stock").mkdir()
    predict(selection.best.models[0].folder, [0, 1], scans, tmp_path / "stock")
    unprocessed = maps_in(tmp_path / "stock")["new0"]
    expected = apply_postprocessing(unprocessed, *pickle.loads(steps))
    assert np.mean(expected != unprocessed) > 0.005
    for name, model in (("zip", exported.file), ("id", 1)):
        nnunet_ramp.predict(model, scans, tmp_path / name)
    for name in ("zip", "id", "script"):
        assert np.mean(maps_in(tmp_path / name)["new0"] != expected) < 0.005
    assert export(1, tmp_path / "one_fold.zip", folds=[0]).choice.postprocessing is None
    edit_json(selection.best.models[0].fold(0) / "validation/summary.json", lambda summary: summary.update(mean={}))
    with pytest.raises(RampError, match="changed since"):
        export(1, tmp_path / "stale.zip")
    assert export(1, tmp_path / "named.zip", "short").choice.postprocessing is None


def test_a_cascade_with_regions_brings_its_first_stage(cascade, tmp_path):
    scans = new_scans(cascade, tmp_path / "scans")
    exported = export(1, tmp_path / "model.zip", "coarse_cascade")
    assert "-prev_stage_predictions" in exported.stock_commands[1]
    install_model_from_zip_file(str(exported.file))

    def through(folders, output):
        earlier = None
        for number, folder in enumerate(folders):
            predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
            predictor.initialize_from_trained_model_folder(str(folder), [0])
            (output / str(number)).mkdir(parents=True)
            predictor.predict_from_files_sequential(str(scans), str(output / str(number)), False, True, earlier)
            earlier = str(output / str(number))
        return maps_in(Path(earlier))

    original = through([model.folder for model in exported.choice.stages()], tmp_path / "original")
    np.testing.assert_equal(through([cascade.results.parent / f for f in exported.folders], tmp_path / "new"), original)
    assert original["new0"].any()
    assert standalone.main(cascade.results.parent / exported.folders[-1], [str(scans), str(tmp_path / "script")]) == 0
    np.testing.assert_equal(maps_in(tmp_path / "script"), original)
    nnunet_ramp.predict(exported.file, scans, tmp_path / "ours")
    assert np.mean(maps_in(tmp_path / "ours")["new0"] == original["new0"]) > 0.995


def renamed_to(trainer):
    def rename(model):
        model.rename(model.with_name(model.name.replace(TRAINER, trainer)))

    return rename


def widen(model):
    def change(plans):
        plans["configurations"]["short"]["architecture"]["arch_kwargs"]["features_per_stage"][0] = 9

    edit_json(model / "plans.json", change)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (renamed_to("nnUNetTrainerBN"), "network of its own"),
        (renamed_to("MyTrainer"), "finds no trainer MyTrainer"),
        (widen, "do not fit"),
        (lambda model: (model / "fold_1/checkpoint_final.pth").write_bytes(b""), "Cannot read .*fold_1"),
        (lambda model: [path.unlink() for path in model.glob("*/checkpoint_final.pth")], "Finish the training"),
        (shutil.rmtree, "no such model with the configuration 'short'"),
    ],
)
def test_a_failed_export_keeps_the_earlier_file(trained, tmp_path, damage, message):
    (output := tmp_path / "out/model.zip").parent.mkdir()
    output.write_bytes(b"earlier")
    with pytest.raises(RampError, match="--overwrite"):
        export(1, output, "short")
    damage(trained.model_folder(TRAINER, "nnUNetPlans", "short"))
    with pytest.raises(RampError, match=message):
        export(1, output, "short", overwrite=True)
    assert [path.read_bytes() for path in output.parent.iterdir()] == [b"earlier"]
