"""Time and memory of `nnunet-ramp predict` and of `nnUNetv2_predict`: `python -m benchmarks.prediction --help`."""

import argparse
import json
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import wraps
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

# The commands are timed in a process that starts from this module, so it imports nothing heavy at its top.

_STOCK, _OURS = "nnunetv2.inference.predict_from_raw_data", "nnunet_ramp.prediction"
PARTS = {
    "nnUNetv2_predict": {
        "reading and preprocessing": [
            "nnunetv2.preprocessing.preprocessors.default_preprocessor:DefaultPreprocessor.run_case"
        ],
        "sliding window": [f"{_STOCK}:nnUNetPredictor.predict_logits_from_preprocessed_data"],
        "all work on scans": [f"{_STOCK}:nnUNetPredictor.predict_from_files_sequential"],
    },
    "nnunet-ramp": {
        "reading and preprocessing": [
            *(f"{_OURS}.intake:Intake.{name}" for name in ("read", "for_network")),
            f"{_OURS}.inference.pieces:preprocess",
        ],
        "sliding window": [f"{_OURS}.inference.window:_Tiles.add"],
        "all work on scans": [f"{_OURS}.predict:_Job.run"],
    },
}
CLINICAL_PLANE = 512


def run_timed(record: Path, command: str, *arguments: str) -> None:
    """Run an installed command in this process, on one core, and note the CPU seconds of its parts."""
    seconds: dict[str, float] = defaultdict(float)

    def timing(part: str, work: Any) -> Any:
        @wraps(work)
        def timed(*given: Any, **options: Any) -> Any:
            start = time.process_time()
            result = work(*given, **options)
            seconds[part] += time.process_time() - start
            return result

        return timed

    for part, places in PARTS[command].items():
        for place in places:
            home, _, name = place.replace(":", ".").rpartition(".")
            owner = pkgutil.resolve_name(home)
            setattr(owner, name, timing(part, getattr(owner, name)))
    multiprocessing.cpu_count = lambda: 1
    sys.argv = [command, *arguments]
    try:
        entry_points(group="console_scripts")[command].load()()
    finally:
        record.write_text(json.dumps(seconds))


def measure(*arguments: object) -> tuple[float, float]:
    """The CPU seconds and the peak gigabytes of a process that calls `run_timed`."""
    program = "import sys; from benchmarks.prediction import *; run_timed(Path(sys.argv[1]), *sys.argv[2:])"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "nnUNet_def_n_proc": "1"}
    process = subprocess.Popen(
        [sys.executable, "-c", program, *map(str, arguments)], env=environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def both_commands(folder: Path, work: Path) -> None:
    """Predict `work/scans` into a folder named after each command."""
    from nnunet_ramp.storage.model.trained_model import Model

    model = Model(folder)
    os.environ["nnUNet_results"] = str(folder.parents[1])  # noqa: SIM112
    shared = ["-c", model.configuration, "-tr", model.trainer, "-p", model.plans_name, "-device", "cpu"]
    shared += ["-f", *map(str, model.trained_folds())]
    lines = {"nnunet-ramp": ["predict", folder.parent.name, work / "scans"]}
    # Without workers, each of which would import torch on the same core.
    lines["nnUNetv2_predict"] = ["-d", folder.parent.name, "-i", work / "scans", "-npp", "0", "-nps", "0"]
    for command, words in lines.items():
        total, peak = measure(work / "parts", command, *words, "-o", work / command, *shared)
        parts = json.loads((work / "parts").read_text())
        on_scans = parts.pop("all work on scans")
        parts = {
            "start": total - on_scans,
            **parts,
            "back to the scan's grid, and writing": on_scans - sum(parts.values()),
        }
        listing = ", ".join(f"{part} {seconds:.1f}" for part, seconds in parts.items())
        print(f"{command}: {total:.1f} CPU s ({listing}), {peak:.2f} GB", flush=True)


def compare(model: Path, data: Path, count: int, slices: int, work: Path) -> None:
    """Test cases of the neck, with air around them and resampled to a planning CT's pixels of about 1 mm."""
    import numpy as np
    import SimpleITK as sitk

    cases = (data / "neck/test.txt").read_text().split()
    truths = {}
    (work / "scans").mkdir()
    for number in range(count):
        image, labels = (
            sitk.ReadImage(data / "neck" / part / f"{cases[number % len(cases)]}.nii.gz")
            for part in ("images", "labels")
        )
        grid = sitk.Image([CLINICAL_PLANE, CLINICAL_PLANE, slices], sitk.sitkInt16)
        grid.SetSpacing([0.98, 0.98, image.GetSpacing()[2] * image.GetSize()[2] / slices])
        grid.SetDirection(image.GetDirection())
        middles = [
            own.TransformContinuousIndexToPhysicalPoint([(n - 1) / 2 for n in own.GetSize()]) for own in (image, grid)
        ]
        grid.SetOrigin(np.subtract(*middles).tolist())
        sitk.WriteImage(sitk.Resample(image, grid, defaultPixelValue=-1000), work / f"scans/{number}_0000.nii.gz")
        truths[number] = sitk.GetArrayFromImage(sitk.Resample(labels, grid, interpolator=sitk.sitkNearestNeighbor))
    print(f"{count} CTs of {' x '.join(map(str, grid.GetSize()))} voxels")
    both_commands(model, work)
    dice: dict[str, list[float]] = {command: [] for command in PARTS}
    differing = 0
    for number, truth in truths.items():
        masks = [sitk.GetArrayFromImage(sitk.ReadImage(work / command / f"{number}.nii.gz")) for command in dice]
        differing += int(np.count_nonzero(masks[0] != masks[1]))
        for own, mask in zip(dice.values(), masks, strict=True):
            for value in range(1, truth.max() + 1):
                own.append(
                    2 * np.sum((mask == value) & (truth == value)) / (np.sum(mask == value) + np.sum(truth == value))
                )
    print(
        ", ".join(f"{command} Dice {np.mean(own):.5f}" for command, own in dice.items()), f"({differing} voxels differ)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Whole commands, each on one core of the CPU.")
    parser.add_argument("model", type=Path, help="the folder of a model of the neck, from the accuracy benchmark")
    parser.add_argument("--scans", type=int, default=1, help="how many")
    parser.add_argument("--slices", type=int, default=200, help="of each scan")
    parser.add_argument("--data", type=Path, default=os.environ.get("NNUNET_RAMP_DATA"), help="or NNUNET_RAMP_DATA")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        compare(options.model.resolve(), options.data, options.scans, options.slices, Path(work))


if __name__ == "__main__":
    main()
