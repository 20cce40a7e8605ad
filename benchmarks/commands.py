"""Every command on a small dataset and on one ten times as large: `python -m benchmarks.commands DATA`."""

import argparse
import os
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SOURCES = """name = "Timed"
channels = ["MR"]
structures = ["anterior", "posterior"]

[sources.front]
images = "front/images/{case}.nii.gz"
labels = "front/labels/{case}.nii.gz"
map = { anterior = 1 }
any_intensity = true

[sources.back]
images = "back/images/{case}.nii.gz"
labels = "back/labels/{case}.nii.gz"
map = { posterior = 2 }
any_intensity = true
"""
_STEPS = "epochs=1 steps_per_epoch=100 validation_steps=1"
COMMANDS = (
    ("convert", "convert sources.toml -d 1"),
    ("convert", "convert sources.toml -d 1 --update"),
    ("merge", "merge 1 -d 2 --any-intensity"),
    ("annotate", "annotate 2 --overwrite"),
    ("inspect", "inspect 1"),
    ("suggest", "suggest 1"),
    (None, "nnUNetv2_plan_and_preprocess -d 1 -c 2d -npfp 1 -np 1"),
    ("configure", f"configure 1 quick --small {_STEPS}"),
    ("train", "train 1 -c quick -f 0"),
    ("write_report", "report 1"),
    ("evaluate", "evaluate 1 nnUNetTrainerRAMP__nnUNetPlans__quick"),
    ("find_best", "find-best 1 -f 0"),
    ("export", "export 1 -o model.zip"),
    ("predict", "predict 1 front/images -o masks --any-intensity"),
    ("prepare", "prepare 1 front/images -o scans --any-intensity"),
    ("restore", "restore scans masks -o restored"),
    ("complete", "complete 1 -d 3"),
)


def run_timed(function: str, *arguments: str) -> None:
    """Run the command in this process, and print the CPU seconds spent inside its public function."""
    import nnunet_ramp
    from nnunet_ramp.cli import main

    work = getattr(nnunet_ramp, function)

    def timed(*given: Any, **options: Any) -> Any:
        start = _seconds()
        result = work(*given, **options)
        Path("inside").write_text(f"{_seconds() - start:.1f}")
        return result

    setattr(sys.modules[work.__module__], function, timed)
    sys.argv = ["nnunet-ramp", *arguments]
    main()


def _seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(data: Path, count: int, work: Path) -> list[str]:
    """For each command: its CPU seconds, those of its function, and its peak memory."""
    for number, case in enumerate((data / "hippocampus/train.txt").read_text().split()[:count]):
        for part in ("images", "labels"):
            (folder := work / ("front", "back")[number % 2] / part).mkdir(parents=True, exist_ok=True)
            shutil.copy(data / "hippocampus" / part / f"{case}.nii.gz", folder)
    (work / "sources.toml").write_text(SOURCES)
    environment = os.environ | {f"nnUNet_{name}": str(work / name) for name in ("raw", "preprocessed", "results")}
    environment |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    program, cells = "import sys; from benchmarks.commands import run_timed; run_timed(*sys.argv[1:])", []
    for function, line in COMMANDS:
        (work / "inside").write_text("-")
        words = [*([sys.executable, "-c", program, function] if function else []), *shlex.split(line)]
        workers = {"nnUNet_n_proc_DA": "0" if function else "1"}
        with (work / "log").open("w") as log:
            process = subprocess.Popen(words, cwd=work, env=environment | workers, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, (work / "log").read_text()
        inside, peak = (work / "inside").read_text(), usage.ru_maxrss * 1024 / 1e6
        cells.append(f"{usage.ru_utime + usage.ru_stime:.1f} | {inside} | {peak:.0f}")
        print(count, line, cells[-1], file=sys.stderr)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description="CPU seconds of each command and of its function, and its megabytes.")
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("--cases", type=int, nargs="+", default=[12, 120])
    options, columns = parser.parse_args(), []
    # On more cores, work would go to processes that outlive the function, whose time is then not counted.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for count in options.cases:
        with tempfile.TemporaryDirectory() as work:
            columns.append(measure(options.data, count, Path(work)))
    for (_, line), *cells in zip(COMMANDS, *columns, strict=True):
        print(f"| `{line.split()[0]}{' --update' * ('--update' in line)}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
