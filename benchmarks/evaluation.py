"""How `evaluate` grows with the number of cases: python -m benchmarks.evaluation [--cases 100] [--large].

Ten times the cases may take eleven times as long, in the same memory. The exit status is 1 if they do not.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

MOST_TIME, MOST_MEMORY = 11, 1.1
SHAPE, STRUCTURES = (32, 128, 128), 4
LARGE_SHAPE, LARGE_STRUCTURES = (300, 512, 512), 100


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def write_cases(raw: Path, count: int, shape: tuple[int, ...], structures: int, annotated: int) -> None:
    """Boxes, and predictions that are moved against them. Ten distinct cases are linked to, over and over."""
    import numpy as np
    import SimpleITK as sitk

    folder, rng, cases = raw / "Dataset001_Boxes", np.random.default_rng(0), {}
    names = [f"box{value}" for value in range(1, structures + 1)]
    for part in ("imagesTr", "labelsTr", "predictions"):
        (folder / part).mkdir(parents=True)
    for number in range(count):
        own = [1 + (number % 10 + step) % structures for step in range(annotated)]
        case, original = f"case{number:05d}", f"case{number % 10:05d}"
        cases[case] = {"source": f"site{number % 2}", "annotated": [names[value - 1] for value in own]}
        (folder / "imagesTr" / f"{case}_0000.nii.gz").touch()  # Scoring reads no image.
        if case != original:
            for part in ("labelsTr", "predictions"):
                os.link(folder / part / f"{original}.nii.gz", folder / part / f"{case}.nii.gz")
            continue
        full = np.zeros(shape, np.uint8)
        for value in range(1, structures + 1):
            corner = rng.integers(0, np.array(shape) * 4 // 5)
            full[tuple(slice(start, start + side // 5) for start, side in zip(corner, shape, strict=True))] = value
        maps = {"labelsTr": full * np.isin(full, own), "predictions": np.roll(full, (1, 2, 3), (0, 1, 2))}
        for part, labels in maps.items():
            sitk.WriteImage(sitk.GetImageFromArray(labels), folder / part / f"{case}.nii.gz", True)
    labels_by_name = {name: value for value, name in enumerate(["background", *names])}
    content = {"labels": labels_by_name, "file_ending": ".nii.gz", "ramp": {"format": 1, "cases": cases}}
    (folder / "dataset.json").write_text(json.dumps(content))


def score(raw: Path, count: int) -> Cost:
    """Imports are left out of the time: a fixed cost would flatter the ratio."""
    os.environ["nnUNet_raw"] = str(raw)  # noqa: SIM112
    for variable in ("nnUNet_preprocessed", "nnUNet_results"):
        os.environ.pop(variable, None)
    import nnunetv2.imageio.reader_writer_registry  # noqa: F401

    from nnunet_ramp.evaluation.evaluate import evaluate

    wall, cpu = time.perf_counter(), time.process_time()
    evaluation = evaluate(1, raw / "Dataset001_Boxes" / "predictions", output=raw / "scores.json")
    if evaluation.overall.cases != count:
        raise RuntimeError(f"Scored {evaluation.overall.cases} of {count} cases.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(time.perf_counter() - wall, time.process_time() - cpu, peak)


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def measure(count: int, shape: tuple[int, ...], structures: int, annotated: int, repeats: int = 1) -> Cost:
    with tempfile.TemporaryDirectory() as scratch:
        in_fresh_process(write_cases, Path(scratch), count, shape, structures, annotated)
        costs: list[Cost] = [in_fresh_process(score, Path(scratch), count) for _ in range(repeats)]
    cost = min(costs, key=lambda each: each.cpu_seconds)
    print(
        f"{count} cases of {' x '.join(map(str, shape))} with {annotated} of {structures} structures: "
        f"{cost.seconds:.1f} s, {cost.cpu_seconds:.1f} s of CPU, {cost.megabytes:.0f} MB"
    )
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100, help="the smaller number of cases")
    parser.add_argument("--large", action="store_true", help="also one whole-body volume with 100 structures")
    options = parser.parse_args()
    few, many = (measure(count, SHAPE, STRUCTURES, 2, repeats=3) for count in (options.cases, options.cases * 10))
    # The least CPU time of three, because other work on the machine distorts the clock.
    slower, larger = many.cpu_seconds / few.cpu_seconds, many.megabytes / few.megabytes
    print(f"Time: {slower:.2f} times (at most {MOST_TIME}). Memory: {larger:.2f} times (at most {MOST_MEMORY}).")
    if options.large:
        measure(1, LARGE_SHAPE, LARGE_STRUCTURES, LARGE_STRUCTURES)
    return int(slower > MOST_TIME or larger > MOST_MEMORY)


if __name__ == "__main__":
    sys.exit(main())
