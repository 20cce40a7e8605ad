import shutil

import pytest

from tests.support import phantoms, stock
from tests.support.workspace import use_workspace
from tests.training.trainers import FLAT, FULL, SOLID


@pytest.fixture(scope="session")
def planned_once(tmp_path_factory):
    with use_workspace(tmp_path_factory.mktemp("planned")) as folder:
        mixed = [*phantoms.ONE_EACH, phantoms.STRUCTURES, (), ()]
        phantoms.write_dataset(FLAT, mixed)
        phantoms.write_dataset(SOLID, mixed, (16, 16, 16), channels=2)
        phantoms.write_dataset(FULL, [phantoms.STRUCTURES] * 5, table=False)
        for dataset, configuration in ((FLAT, "2d"), (SOLID, "3d_fullres"), (FULL, "2d")):
            stock.plan_and_preprocess(dataset, [configuration])
    return folder


@pytest.fixture
def planned(planned_once, workspace):
    """A workspace with a 2D and a two-channel 3D dataset of mixed annotation, and a fully labelled one."""
    for name in ("raw", "preprocessed"):
        shutil.copytree(planned_once / name, workspace / name, dirs_exist_ok=True, copy_function=shutil.copy)
    return workspace


@pytest.fixture(autouse=True)
def no_poster_plot(monkeypatch):
    """nnU-Net's progress.png takes two seconds an epoch. The tests of the real commands still draw it."""
    from nnunetv2.training.logging.nnunet_logger import LocalLogger

    monkeypatch.setattr(LocalLogger, "plot_progress_png", lambda *_: None)
