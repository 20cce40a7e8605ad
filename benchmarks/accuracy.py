"""The accuracy benchmark: `python -m benchmarks.accuracy --help`. Run it again to resume."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from joblib.externals.loky import get_reusable_executor

from benchmarks.runs import Run
from benchmarks.scenarios import SCENARIOS, WITHOUT_TUNING
from benchmarks.scores import Scores


def planned_runs(options: argparse.Namespace) -> list[Run]:
    runs = []
    for name in options.scenarios or SCENARIOS:
        scenario = SCENARIOS[name]
        for seed in options.seeds or range(scenario.seeds):
            methods = options.methods or scenario.methods + (scenario.further_methods if seed == 0 else ())
            folders = options.data.resolve(), options.work.resolve()
            runs += [Run(name, seed, method, *folders, options.full_size) for method in methods]
    return runs


def _execute_logged(run: Run, scores: Scores) -> None:
    # nnU-Net opens pools of 12 processes to list files. Spawned as this one was, each would import everything again.
    multiprocessing.set_start_method(None, force=True)
    run.folder.mkdir(parents=True, exist_ok=True)
    with (run.work / f"{run.name}.log").open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
        try:
            scores.add(run, run.execute(scores.split))
        finally:
            # Or this process would wait up to five minutes for the idle workers that converted its cases.
            get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train and score the scenarios of docs/reference/benchmarks.md.")
    parser.add_argument("scenarios", nargs="*", help=f"any of {', '.join(SCENARIOS)}; all by default")
    parser.add_argument("--methods", nargs="+", help="such as stock oracle Marginal RAMP 'RAMP vicinal=off'")
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--on", choices=("test", "tuning"), default="test", help="choose settings only on tuning cases")
    parser.add_argument("--data", type=Path, default=os.environ.get("NNUNET_RAMP_DATA"), help="or NNUNET_RAMP_DATA")
    parser.add_argument("--work", type=Path, default=Path("benchmark-runs"))
    parser.add_argument("--scores", type=Path, help="the file of finished runs; scores.jsonl in --work by default")
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side, each on one core")
    parser.add_argument("--full-size", action="store_true", help="for a GPU: nothing reduced, 1,000 epochs")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the data folder with --data or NNUNET_RAMP_DATA")
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario {', '.join(unknown)}")
    if options.on == "tuning" and set(options.scenarios or SCENARIOS).intersection(WITHOUT_TUNING):
        parser.error(f"no setting is chosen on {', '.join(WITHOUT_TUNING)}; name other scenarios")
    options.scores = Scores((options.scores or options.work / "scores.jsonl").resolve(), options.on)
    return options


def main() -> None:
    options = parse_options()
    runs = planned_runs(options)
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        waiting = {run.name: run for run in runs if not options.scores.of(run)}
        jobs = {name: pool.submit(_execute_logged, run, options.scores) for name, run in waiting.items()}
        for run in runs:
            if run.name in jobs:
                jobs[run.name].result()
            result = options.scores.of(run)
            structures = " ".join(f"{value:.3f}" for value in result["structures"].values())
            print(f"{run.scenario_name} seed {run.seed}: {result['score']:.3f} ({structures}) {run.method}", flush=True)


if __name__ == "__main__":
    main()
