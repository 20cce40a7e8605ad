import pytest
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor

from nnunet_ramp.recipe.overrides import overridden
from nnunet_ramp.trainers import nnUNetTrainerRAMP
from tests.support import stock
from tests.training.conftest import no_poster_plot, planned, planned_once  # noqa: F401


@pytest.fixture
def quickly(monkeypatch):
    steps = {"epochs": 2, "steps_per_epoch": 2, "validation_steps": 1}
    monkeypatch.setattr(nnUNetTrainerRAMP, "recipe", overridden(nnUNetTrainerRAMP.recipe, steps))
    monkeypatch.setattr(nnUNetTrainerRAMP, "draws", False)
    monkeypatch.setattr(DatasetFingerprintExtractor, "run", quick_fingerprint(DatasetFingerprintExtractor.run))
    with stock.serial_pools():
        yield


def quick_fingerprint(run):
    def with_fewer_samples(extractor, **options):
        extractor.num_foreground_voxels_for_intensitystats = 200_000
        return run(extractor, **options)

    return with_fewer_samples
