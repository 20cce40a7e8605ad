"""A patient of 70 kg is given 350 MBq at 11:00, so that an SUV of 1 is 5,000 Bq/ml then, and 2,500 an hour later."""

from pathlib import Path

import numpy as np
import pytest

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.dicom.outline_files import item
from nnunet_ramp.imaging.dicom.series import read, read_header
from tests.support.dicoms import series, write_series
from tests.support.scan_files import noise

pytestmark = pytest.mark.usefixtures("user_folder")

DRUG = {"RadionuclideTotalDose": 350e6, "RadionuclideHalfLife": 3600, "RadiopharmaceuticalStartTime": "110000"}
SCAN = {
    **{"Modality": "PT", "Units": "BQML", "PatientWeight": 70, "DecayCorrection": "START", "RescaleIntercept": 0},
    **{"SeriesDate": "20200101", "SeriesTime": "120000", "AcquisitionDate": "20200101", "AcquisitionTime": "120500"},
}
SLOPES = np.arange(1, 9)


def pet(scan=(), drug=(), private=None):
    drugs = [item(**{**DRUG, **dict(drug)})]
    slices = series(noise(), RadiopharmaceuticalInformationSequence=drugs, **{**SCAN, **dict(scan)})
    for content, slope in zip(slices, SLOPES, strict=True):
        content.RescaleSlope = int(slope)
        if private:
            content.add_new(*private)
    write_series("pet", slices)
    return Path("pet")


@pytest.mark.parametrize(
    ("changes", "per_suv"),
    [
        ({}, 2500),
        ({"scan": {"Units": "GML", "PatientWeight": None}}, 1),
        ({"scan": {"DecayCorrection": "ADMIN"}}, 5000),
        ({"scan": {"DecayCorrection": "NONE", "AcquisitionTime": "125900", "ActualFrameDuration": 120_000}}, 1250),
        ({"scan": {"SeriesTime": "170000", "AcquisitionTime": "130000"}}, 1250),
        ({"scan": {"SeriesDate": "20200102", "SeriesTime": "113000", "AcquisitionTime": "130000"}}, 1250),
        ({"scan": {"SeriesTime": "170000"}, "private": (0x0009100D, "DT", "20200101120000.00")}, 2500),
        ({"scan": {"SeriesTime": "003000"}, "drug": {"RadiopharmaceuticalStartTime": "233000"}}, 2500),
        ({"drug": {"RadiopharmaceuticalStartDateTime": "19990505100000"}}, 1250),
        ({"drug": {"RadionuclideHalfLife": 49 * 3600, "RadiopharmaceuticalStartDateTime": "20191230110000"}}, 2500),
        ({"scan": {"Units": "CNTS"}, "private": (0x70531000, "DS", "0.002")}, 500),
        ({"scan": {"Units": "CNTS"}, "private": (0x70531009, "UN", b"2.5 ")}, 1000),
    ],
)
def test_pet_is_read_as_suv_by_body_weight(changes, per_suv):
    folder = pet(**changes)
    np.testing.assert_allclose(read(folder).voxels, noise() * SLOPES[:, None, None] / per_suv, rtol=1e-6)
    assert (read_header(folder).modality, read_header(folder).units) == ("PT", "SUV")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"scan": {"PatientWeight": None}}, "no PatientWeight"),
        ({"scan": {"PatientWeight": 70_000}}, "a PatientWeight that cannot be"),
        ({"drug": {"RadionuclideTotalDose": 350}}, "a RadionuclideTotalDose that cannot be"),
        ({"drug": {"RadiopharmaceuticalStartTime": None}}, "no RadiopharmaceuticalStart"),
        ({"drug": {"RadionuclideHalfLife": 78 * 3600}}, "no RadiopharmaceuticalStartDateTime"),
        ({"drug": {"RadiopharmaceuticalStartTime": "130000"}}, "do not fit together"),
        ({"scan": {"SeriesTime": None, "AcquisitionTime": None}}, "no SeriesTime"),
        ({"scan": {"Units": "PROPCNTS"}}, "the Units PROPCNTS"),
        ({"scan": {"Units": "GML", "SUVType": "LBM"}}, "SUV of the type LBM"),
    ],
)
def test_pet_whose_header_does_not_give_suv_is_refused(changes, cause):
    with pytest.raises(RampError, match=cause):
        read_header(pet(**changes))
