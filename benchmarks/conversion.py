"""Time and memory of `nnunet-ramp convert` on synthetic CT: many cases, and one large case with many masks.

    python benchmarks/conversion.py /tmp/conversion-benchmark

Needs Linux and 2 GB in the folder. Memory is the peak resident size of the largest process.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

RUNS = [(100, (96, 96, 48), 3), (1000, (96, 96, 48), 3), (1, (512, 512, 1000), 10), (1, (512, 512, 1000), 100)]
"""Cases, columns x rows x slices, and masks per case."""


def write_case(folder: Path, shape: tuple[int, int, int], masks: int, seed: int) -> None:
    """Noise, which compresses badly, and full-size masks that each mark one cell of a 5 x 5 x 4 grid."""

    def save(name: str, voxels: NDArray[Any]) -> None:
        nibabel.save(nibabel.Nifti1Image(voxels.T, np.diag([0.8, 0.8, 1, 1])), folder / f"{name}.nii.gz")

    folder.mkdir(parents=True)
    save("ct", np.random.default_rng(seed).integers(-100, 100, shape[::-1], np.int16))
    cell = np.array(shape[::-1]) // (4, 5, 5)
    for number in range(masks):
        corner = np.array(np.unravel_index(number, (4, 5, 5))) * cell
        mask = np.zeros(shape[::-1], np.uint8)
        mask[tuple(slice(start + size // 8, start + size) for start, size in zip(corner, cell, strict=True))] = 1
        save(f"organ{number}", mask)


def measure(folder: Path, masks: int) -> tuple[float, float, float]:
    """Seconds, CPU seconds and megabytes."""
    (folder / "sources.toml").write_text(
        f'name = "Benchmark"\nchannels = ["CT"]\nstructures = {json.dumps([f"organ{n}" for n in range(masks)])}\n'
        '[sources.ct]\nimages = "cases/{case}/ct.nii.gz"\nmasks = "cases/{case}/{structure}.nii.gz"\n'
    )
    roots = {f"nnUNet_{name}": str(folder / "nnunet" / name) for name in ("raw", "preprocessed", "results")}
    command = [str(Path(sys.executable).with_name("nnunet-ramp")), "convert", str(folder / "sources.toml"), "-d", "1"]
    start = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | roots, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit("The conversion failed.")
    shutil.rmtree(folder / "nnunet")
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the scratch data goes")
    scratch = parser.parse_args().folder
    scratch.mkdir(parents=True, exist_ok=True)
    print("| Cases | Voxels | Masks per case | Time | CPU time | Memory |\n|---|---|---|---|---|---|")
    for cases, shape, masks in RUNS:
        with TemporaryDirectory(dir=scratch) as name:
            # In another process, as a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                for case in range(cases):
                    pool.submit(write_case, Path(name, "cases", str(case)), shape, masks, case).result()
            seconds, cpu, megabytes = measure(Path(name).absolute(), masks)
        size = " x ".join(map(str, shape))
        print(f"| {cases:,} | {size} | {masks} | {seconds:.0f} s | {cpu:.0f} s | {megabytes:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
