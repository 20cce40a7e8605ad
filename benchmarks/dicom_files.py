"""Time and memory of reading a clinical-size CT series, and of writing and reading its outlines.

    python benchmarks/dicom_files.py /tmp/dicom-benchmark [--structures 117] [--tilt 15]

Needs Linux and 300 MB in the folder. Each step runs in a process of its own, whose peak resident size is the memory.
"""

import os
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from pydicom import uid

from nnunet_ramp.imaging.dicom import series
from nnunet_ramp.imaging.dicom.outline_files import item, save
from nnunet_ramp.imaging.dicom.rtstruct import write_rtstruct
from nnunet_ramp.imaging.dicom.seg import write_seg
from nnunet_ramp.imaging.formats.readers import open_segments

SHAPE = (200, 512, 512)


def write_ct(folder: Path, tilt: float) -> None:
    folder.mkdir()
    shared = {f"{kind}UID": uid.generate_uid() for kind in ("StudyInstance", "SeriesInstance", "FrameOfReference")}
    plane = np.random.default_rng(0).integers(0, 2000, SHAPE[1:], np.int16)
    cosines = [1, 0, 0, 0, round(np.cos(np.radians(tilt)), 6), round(-np.sin(np.radians(tilt)), 6)]
    for index in range(SHAPE[0]):
        content = item(SOPClassUID=uid.CTImageStorage, Modality="CT", InstanceNumber=index + 1, **shared)
        content.ImagePositionPatient, content.ImageOrientationPatient = [-249.5, -249.5, 2 * index], cosines
        content.PixelSpacing, content.RescaleSlope, content.RescaleIntercept = [0.976562] * 2, 1, -1024
        content.set_pixel_data(plane, "MONOCHROME2", 16)
        save(content, folder / f"{index}.dcm", uid.ExplicitVRLittleEndian)


def anatomy(count: int) -> NDArray[np.uint8]:
    """A body on every slice, and in it ellipsoids that are 20 to 100 pixels wide and span 10 to 100 slices."""
    labels, random = np.zeros(SHAPE, np.uint8), np.random.default_rng(0)
    rows, columns = np.ogrid[-256:256, -256:256]
    labels[:, (rows / 170) ** 2 + (columns / 230) ** 2 < 1] = 1
    for value in range(2, count + 1):
        radii = random.integers((5, 10, 10), 51)
        centre = random.integers((50, 170, 130), (150, 342, 382))
        offsets = np.ogrid[tuple(slice(-radius, radius) for radius in radii)]
        inside = sum((offset / radius) ** 2 for offset, radius in zip(offsets, radii, strict=True)) < 1
        labels[tuple(map(slice, centre - radii, centre + radii))][inside] = value
    return labels


def write_outlines(writer: Callable[..., None], path: Path, ct: Path, labels: NDArray[np.uint8], count: int) -> None:
    scan = series.open_series(ct)
    structures = {"body": range(1, count + 1)} | {
        f"organ{value}": range(value, value + 1) for value in range(2, count + 1)
    }
    writer(path, scan.slices.labels_on_grid(labels), structures, scan)


def read_outlines(path: Path, ct: Path) -> None:
    header, segments = series.read_header(ct), open_segments(path)
    assert segments is not None
    for index in range(len(segments.names)):
        segments.draw(index, header)


def report(name: str, step: Callable[[], object]) -> None:
    start = time.perf_counter()
    step()
    seconds, megabytes = time.perf_counter() - start, getrusage(RUSAGE_SELF).ru_maxrss / 1024
    print(f"| {name} | {sum(os.times()[:2]):.1f} s | {seconds:.1f} s | {megabytes:,.0f} MB |", flush=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the scratch data goes")
    parser.add_argument("--structures", type=int, default=30)
    parser.add_argument("--tilt", type=float, default=0, help="of the gantry, in degrees")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=options.folder) as name:
        ct, labels = Path(name, "ct"), anatomy(options.structures)
        write_ct(ct, options.tilt)
        steps: dict[str, Callable[[], object]] = {"Read the series": partial(series.read, ct)}
        for kind, writer in (("RTSTRUCT", write_rtstruct), ("DICOM-SEG", write_seg)):
            steps[f"Write {kind}"] = partial(write_outlines, writer, Path(name, kind), ct, labels, options.structures)
            steps[f"Read {kind}"] = partial(read_outlines, Path(name, kind), ct)
        print("| Step | CPU time | Time by the clock | Memory |\n|---|---|---|---|", flush=True)
        for step in steps.items():
            process = get_context("fork").Process(target=report, args=step)
            process.start()
            process.join()
            if process.exitcode:
                sys.exit("The step failed.")
        print({kind: f"{Path(name, kind).stat().st_size / 1e6:.0f} MB" for kind in ("RTSTRUCT", "DICOM-SEG")})


if __name__ == "__main__":
    main()
