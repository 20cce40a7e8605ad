"""Scratch nnU-Net folders, and the installed commands."""

import io
import os
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest


@contextmanager
def use_workspace(folder):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("raw", "preprocessed", "results"):
            (folder / name).mkdir(parents=True, exist_ok=True)
            patch.setenv(f"nnUNet_{name}", str(folder / name))
        yield folder


def run_command(name, *arguments, status=0, **environment):
    """Run an installed command, check its exit status, and return what it printed."""
    done = subprocess.run(
        [Path(sys.executable).with_name(name), *map(str, arguments)],
        env=os.environ | {"nnUNet_n_proc_DA": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def ramp(*arguments, status=0):
    """`nnunet-ramp` in this process, which spares the imports. Checks its exit status, and returns what it printed."""
    from nnunet_ramp.cli import main

    printed = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(printed), redirect_stderr(printed):
        patch.setattr(sys, "argv", ["nnunet-ramp", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
    assert stopped.value.code == status, printed.getvalue()
    return printed.getvalue()
