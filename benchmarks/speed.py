"""Step time, memory and loader speed as ratios to stock nnU-Net: `python -m benchmarks.speed --help`."""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import datasets, timing
from benchmarks.scenarios import SCENARIOS
from benchmarks.slabs import build_slabs
from benchmarks.timing import ON_GPU, STOCK, Subject
from nnunet_ramp import configure

_OURS = "nnUNetTrainerRAMP"


@dataclass(frozen=True)
class Setting:
    name: str
    dataset_id: int
    configuration: str
    build: Callable[[Path, int], None]

    def subject(self, trainer: str) -> Subject:
        return Subject(self.dataset_id, self.configuration, trainer)


def _public(name: str, dataset_id: int, data: Path, full_size: bool = False) -> Setting:
    scenario = replace(SCENARIOS[name], reduced=None) if full_size else SCENARIOS[name]
    build = partial(datasets.build_training_set, scenario, data, 0, every_label=False)
    return Setting(name + " at full size" * full_size, dataset_id, scenario.configuration, build)


def _slabs(dataset_id: int, structures: int, shape: tuple[int, ...], cases: int = 60) -> Setting:
    name = f"{' x '.join(map(str, shape))}, {structures} structures"
    build = partial(build_slabs, structures=structures, shape=shape, cases=cases)
    return Setting(name, dataset_id, "2d" if len(shape) == 2 else "3d_fullres", build)


def step_settings(data: Path) -> list[Setting]:
    hippocampus = _public("hippocampus", 2, data)
    if ON_GPU:
        return [_public("chest-50", 7, data, full_size=True), hippocampus, _slabs(8, 15, (128, 128, 128), cases=15)]
    return [_public("chest-50", 1, data), hippocampus]


def structure_settings() -> list[Setting]:
    """On the small network, beside which the cost of the outputs shows most."""

    def build(structures: int, folder: Path, dataset_id: int) -> None:
        build_slabs(folder, dataset_id, structures, (64, 64, 64), cases=6)
        configure(dataset_id, "small", "3d_fullres", small=True)

    return [Setting(f"{count} structures", 100 + count, "small", partial(build, count)) for count in (3, 30, 117)]


def loader_settings() -> list[Setting]:
    flat, solid = (256, 256), (64, 64, 64)
    return [_slabs(3, 3, flat), _slabs(4, 30, flat), _slabs(5, 3, solid), _slabs(6, 30, solid)]


def print_steps(settings: list[Setting], trainers: list[str], rounds: int, jobs: int) -> None:
    costs = timing.step_costs([each.subject(name) for each in settings for name in (STOCK, *trainers)], rounds, jobs)
    for setting in settings:
        stock_seconds, stock_memory = costs[setting.subject(STOCK)]
        print(f"\n{setting.name}: stock takes {stock_seconds:.3g} s a step, and {stock_memory / 2**30:.2f} GiB")
        for name in trainers:
            seconds, memory = costs[setting.subject(name)]
            print(f"| `{name}` | {seconds / stock_seconds:.2f} | {memory / stock_memory:.2f} |", flush=True)


def print_precision(settings: list[Setting], rounds: int) -> None:
    for setting in settings:
        configure(setting.dataset_id, "float32", setting.configuration, bfloat16=False)
        subjects = [setting.subject(_OURS), Subject(setting.dataset_id, "float32", _OURS)]
        (mixed, _), (single, _) = timing.step_costs(subjects, rounds, 1).values()
        print(f"{setting.name}: a step in bfloat16 takes {mixed / single:.2f} of the time in float32", flush=True)


def print_loader(settings: list[Setting]) -> None:
    for setting in settings:
        subjects = [setting.subject(name) for name in (STOCK, _OURS, f"{_OURS}_Vicinal")]
        stock, *ours = timing.loader_seconds(subjects).values()
        print(f"| {setting.name} | {' | '.join(f'{stock / seconds:.2f}' for seconds in ours)} |", flush=True)


def main() -> None:
    suffixes = ("_Marginal", "_Vicinal", "_Adversarial", "", "_MeanTeacher", "_ContourNoise")
    parser = argparse.ArgumentParser(
        description="Measure the speed tables of docs/reference/benchmarks.md, on a GPU if any."
    )
    parser.add_argument("part", choices=("steps", "precision", "structures", "loader"))
    parser.add_argument("--data", type=Path, default=os.environ.get("NNUNET_RAMP_DATA"), help="or NNUNET_RAMP_DATA")
    parser.add_argument("--work", type=Path, default=Path("benchmark-runs"))
    parser.add_argument("--trainers", nargs="+", default=[_OURS + suffix for suffix in suffixes])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=1, help="trainers that compile side by side, before the timing")
    options = parser.parse_args()
    if options.part in ("steps", "precision") and options.data is None:
        parser.error("name the data folder with --data or NNUNET_RAMP_DATA")
    work = options.work.resolve() / "speed"
    datasets.use_folders(work)
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    made_up = {"structures": structure_settings, "loader": loader_settings}
    settings = made_up[options.part]() if options.part in made_up else step_settings(options.data)
    for setting in settings:
        if not (done := work / f"{setting.dataset_id}.done").exists():
            setting.build(work / str(setting.dataset_id), setting.dataset_id)
            done.touch()
    print(f"On {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}, with {os.cpu_count()} CPU cores", flush=True)
    if options.part == "loader":
        print_loader(settings)
    elif options.part == "precision":
        print_precision(settings, options.rounds)
    else:
        print_steps(settings, options.trainers, options.rounds, options.jobs)


if __name__ == "__main__":
    main()
