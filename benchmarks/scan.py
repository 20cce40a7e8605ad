"""Time and memory of `nnunet-ramp scan` on flat synthetic exports of 10,000 and 100,000 files.

    python -m benchmarks.scan /tmp/scan-benchmark

Needs Linux and 1 GB in the folder. Each patient has 199 slices with 100 header fields, and an RTSTRUCT of 20 ROIs.
The slices are small, as their pixels are not read.
"""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import numpy as np
from pydicom import uid

from benchmarks.conversion import timed
from nnunet_ramp.imaging.dicom.outline_files import item, save
from nnunet_ramp.imaging.dicom.rtstruct import write_rtstruct
from nnunet_ramp.imaging.dicom.series import open_series

PATIENTS = (50, 500)
SHAPE = (199, 20, 20)
MARK = "987654321"
"""Stands in all identifiers, where each patient gets a number of the same length."""


def one_patient(folder: Path) -> list[bytes]:
    kinds = enumerate(("StudyInstance", "SeriesInstance", "FrameOfReference"), 1)
    shared = {f"{kind}UID": f"2.25.{MARK}.{number}" for number, kind in kinds}
    for index in range(SHAPE[0]):
        content = item(SOPClassUID=uid.CTImageStorage, Modality="CT", PatientID=MARK, InstanceNumber=index, **shared)
        content.ImagePositionPatient, content.ImageOrientationPatient = [0, 0, 2 * index], [1, 0, 0, 0, 1, 0]
        content.ImageType, content.PixelSpacing = ["ORIGINAL", "PRIMARY", "AXIAL"], [1, 1]
        content.set_pixel_data(np.zeros(SHAPE[1:], np.int16), "MONOCHROME2", 16)
        content.SOPInstanceUID = f"2.25.{MARK}.4.{index}"
        vendor = content.private_block(0x0019, "Benchmark", create=True)
        for offset in range(100 - len(content)):
            vendor.add_new(offset, "LO", "a vendor's setting")
        save(content, folder / str(index), uid.ExplicitVRLittleEndian)
    labels = np.zeros(SHAPE, np.uint8)
    labels[50:100, :, 5:15] = np.arange(1, 21)[:, None]
    structures = {f"Organ {value}": [value] for value in range(1, 21)}
    write_rtstruct(folder / "outlines", labels, structures, open_series(folder))
    return [path.read_bytes() for path in folder.iterdir()]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the scratch data goes")
    scratch = parser.parse_args().folder
    scratch.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=scratch) as name:
        files = one_patient(Path(name))
    print("| Files | CPU time | Time by the clock | Memory |\n|---|---|---|---|")
    for patients in PATIENTS:
        with TemporaryDirectory(dir=scratch) as name:
            for patient in range(patients):
                for content in files:
                    Path(name, uuid4().hex).write_bytes(content.replace(MARK.encode(), b"%d" % (10**8 + patient)))
            seconds, cpu, megabytes = timed(["scan", name], {})
        print(f"| {patients * len(files):,} | {cpu:.0f} s | {seconds:.0f} s | {megabytes:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
