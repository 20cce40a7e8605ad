"""The built wheel, in an environment that has nnU-Net and not this checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import nnunet_ramp
from tests.support.workspace import run_command

ROOT = Path(__file__).parents[1]
SHOW_VARIABLE = "import os; print(os.environ.get('nnUNet_extTrainer'))"
FIND_TRAINERS = """
import pickle
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find
import nnunet_ramp
print(nnunet_ramp.__file__)
print(pickle.loads(pickle.dumps(find("nnUNetTrainerRAMP_Full"))).__name__, find("UsersOwnTrainer").__name__)
"""


def run(*command, cwd, **environment):
    inherited = {key: value for key, value in os.environ.items() if key not in ("nnUNet_extTrainer", "PYTHONPATH")}
    done = subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.commands
def test_the_wheel_registers_our_trainers_beside_a_users_own_and_uninstalls_cleanly(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert f"-{nnunet_ramp.__version__}-" in wheel.name
    assert {"nnunet_ramp/__init__.pyi", "nnunet_ramp/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())
    top_level = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if name.removesuffix(".py").isidentifier()} == {"nnunet_ramp"}

    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-deps", "--no-index", wheel, cwd=tmp_path)
    # A plain path lends the dependencies without running the .pth files among them.
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    own = tmp_path / "own"
    own.mkdir()
    (own / "mine.py").write_text(
        "from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer\n"
        "class UsersOwnTrainer(nnUNetTrainer): pass\n"
    )
    found = run(python, "-c", FIND_TRAINERS, cwd=tmp_path, nnUNet_extTrainer=str(own)).stdout
    assert str(site / "nnunet_ramp") in found
    assert found.endswith("nnUNetTrainerRAMP_Full UsersOwnTrainer\n")

    once = run(python, "-c", SHOW_VARIABLE, cwd=tmp_path).stdout.strip()
    assert run(python, "-c", SHOW_VARIABLE, cwd=tmp_path, nnUNet_extTrainer=once).stdout.strip() == once
    (site / "dependencies.pth").unlink()
    run(*pip, "uninstall", "--yes", "nnunet-ramp", cwd=tmp_path)
    after = run(python, "-c", SHOW_VARIABLE, cwd=tmp_path)
    assert (after.stdout, after.stderr) == ("None\n", "")


def test_an_environment_that_only_inherits_the_variable_finds_nothing_and_does_not_fail(tmp_path):
    script = "import nnunet_ramp_trainer_lookup as module; print(hasattr(module, 'nnUNetTrainerRAMP'))"
    assert run(sys.executable, "-S", "-c", script, cwd=tmp_path, PYTHONPATH=str(ROOT / "trainers")).stdout == "False\n"


def test_help_imports_no_heavy_library():
    imported = run_command("nnunet-ramp", "--help", PYTHONPROFILEIMPORTTIME="1")
    assert "configure" in imported
    assert not {"torch", "numpy", "SimpleITK", "pydantic"} & {
        line.split()[-1] for line in imported.splitlines() if line
    }


@pytest.mark.parametrize("name", nnunet_ramp.__all__)
def test_every_public_name_resolves(name):
    assert getattr(nnunet_ramp, name).__name__ == name
    assert name in dir(nnunet_ramp)


def test_a_python_start_imports_nothing_but_the_package_itself(tmp_path):
    script = "import os, sys; before = set(sys.modules); import nnunet_ramp; print(*set(sys.modules) - before)"
    assert run(sys.executable, "-S", "-c", script, cwd=ROOT).stdout == "nnunet_ramp\n"
