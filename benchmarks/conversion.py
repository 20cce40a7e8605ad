"""Time and memory of `nnunet-ramp convert` on synthetic CT: many cases, and one large case with many masks.

    python benchmarks/conversion.py /tmp/conversion-benchmark

Needs Linux and 2 GB in the folder. Memory is the peak resident size of the largest process.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

RUNS = [(100, (96, 96, 48), 3), (1000, (96, 96, 48), 3), (1, (512, 512, 1000), 10), (1, (512, 512, 1000), 100)]
"""Cases, columns x rows x slices, and masks per case."""


def save(path: Path, shape: tuple[int, int, int], slabs: Sequence[NDArray[Any]]) -> None:
    """Compress a slab that recurs only once. Writing the input would otherwise take longer than converting it."""
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(slabs[0].dtype)
    header.set_qform(np.diag([0.8, 0.8, 1, 1]), code=1)
    header.set_data_offset(352)
    distinct = {id(slab): slab for slab in slabs}
    packed = {key: gzip.compress(slab.tobytes(), 1) for key, slab in distinct.items()}
    path.write_bytes(b"".join([gzip.compress(header.binaryblock + bytes(4)), *(packed[id(slab)] for slab in slabs)]))


def write_case(folder: Path, shape: tuple[int, int, int], masks: int, seed: int) -> None:
    """Noise, which compresses badly, and full-size masks that each mark one cell of a 5 x 5 x 4 grid."""
    folder.mkdir(parents=True)
    count = 4 * max(1, shape[2] // 40)
    slab = (shape[2] // count, shape[1], shape[0])
    save(folder / "ct.nii.gz", shape, [np.random.default_rng(seed).integers(-100, 100, slab, np.int16)] * count)
    height, width = shape[1] // 5, shape[0] // 5
    for number in range(masks):
        layer, row, column = np.unravel_index(number, (4, 5, 5))
        empty, marked = np.zeros((2, *slab), np.uint8)
        marked[:, row * height + 2 : (row + 1) * height, column * width + 2 : (column + 1) * width] = 1
        slabs = [marked if index * 4 // count == layer else empty for index in range(count)]
        save(folder / f"organ{number}.nii.gz", shape, slabs)


def measure(folder: Path, masks: int) -> tuple[float, float, float]:
    """Seconds, CPU seconds and megabytes."""
    (folder / "sources.toml").write_text(
        f'name = "Benchmark"\nchannels = ["CT"]\nstructures = {json.dumps([f"organ{n}" for n in range(masks)])}\n'
        '[sources.ct]\nimages = "cases/{case}/ct.nii.gz"\nmasks = "cases/{case}/{structure}.nii.gz"\n'
    )
    roots = {f"nnUNet_{name}": str(folder / "nnunet" / name) for name in ("raw", "preprocessed", "results")}
    measured = timed(["convert", str(folder / "sources.toml"), "-d", "1"], roots)
    shutil.rmtree(folder / "nnunet")
    return measured


def timed(arguments: Sequence[str], variables: Mapping[str, str]) -> tuple[float, float, float]:
    """The seconds, CPU seconds and megabytes of one `nnunet-ramp` command."""
    command = [str(Path(sys.executable).with_name("nnunet-ramp")), *arguments]
    start = time.perf_counter()
    process = subprocess.Popen(command, env={**os.environ, **variables}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed.")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the scratch data goes")
    scratch = parser.parse_args().folder
    scratch.mkdir(parents=True, exist_ok=True)
    print("| Cases | Voxels | Masks per case | Time | CPU time | Memory |\n|---|---|---|---|---|---|")
    for cases, shape, masks in RUNS:
        with TemporaryDirectory(dir=scratch) as name:
            for case in range(cases):
                write_case(Path(name, "cases", str(case)), shape, masks, case)
            seconds, cpu, megabytes = measure(Path(name).absolute(), masks)
        size = " x ".join(map(str, shape))
        print(f"| {cases:,} | {size} | {masks} | {seconds:.0f} s | {cpu:.0f} s | {megabytes:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
