import pytest

from tests.support.dicoms import series, write_series
from tests.support.scan_files import HEART, noise, save


@pytest.fixture
def ct():
    save("1/heart.nii.gz", HEART)
    return write_series("1/ct", series(noise()))
