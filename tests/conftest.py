import os
from pathlib import Path

# Set before torch and nnU-Net are imported. Tiny networks run fastest on one thread, without loader processes.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", nnUNet_def_n_proc="1", nnUNet_n_proc_DA="0")

import pytest
from hypothesis import settings

from tests.support.workspace import use_workspace

pytest_plugins = ["tests.support.trained_models"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def workspace(tmp_path):
    """Empty nnU-Net folders, named by its environment variables."""
    with use_workspace(tmp_path / "nnunet") as folder:
        yield folder


@pytest.fixture
def user_folder(workspace, tmp_path, monkeypatch):
    """The test works in an empty folder of the user's, with empty nnU-Net folders."""
    (tmp_path / "user").mkdir()
    monkeypatch.chdir(tmp_path / "user")


@pytest.fixture(scope="session")
def real_data():
    return Path(os.environ["NNUNET_RAMP_DATA"]).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and not os.environ.get("NNUNET_RAMP_DATA"):
        pytest.skip("NNUNET_RAMP_DATA does not name a folder with the public datasets")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
