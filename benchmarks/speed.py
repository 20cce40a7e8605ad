"""Step time, memory and loader speed as ratios to stock nnU-Net: `python -m benchmarks.speed --help`."""

import argparse
import json
import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.run.run_training import get_trainer_from_args

from benchmarks import datasets
from benchmarks.scenarios import SCENARIOS
from nnunet_ramp.conversion.convert import convert
from nnunet_ramp.storage.folders import ROOTS

STOCK = "nnUNetTrainer"
SUFFIXES = ("_Marginal", "_Vicinal", "_Adversarial", "", "_MeanTeacher", "_ContourNoise")
STEP_SCENARIOS = {1: "chest-50", 2: "hippocampus"}
LOADER_SETS = {3: (3, (256, 256)), 4: (30, (256, 256)), 5: (3, (64, 64, 64)), 6: (30, (64, 64, 64))}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# On a CPU everything runs on one thread, whose time is less disturbed by other programs than the clock is.
now = time.perf_counter if DEVICE.type == "cuda" else time.process_time


@cache
def _trainer(dataset_id: int, configuration: str, name: str) -> Any:
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    torch.backends.cudnn.benchmark = True
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        trainer = get_trainer_from_args(str(dataset_id), configuration, "all", name, device=DEVICE)
        trainer.initialize()
        if name != STOCK:
            # The default's dearest phase, once the teacher has started.
            trainer.kit.steps_done = int(0.4 * trainer.num_epochs * trainer.num_iterations_per_epoch)
        trainer.dataloader_train, _ = trainer.get_dataloaders()
    return trainer


def _timed_step(*which: Any) -> tuple[float, int]:
    """Seconds for one step without loading, and this process's peak memory so far."""
    trainer = _trainer(*which)
    batch = next(trainer.dataloader_train)
    start = now()
    float(trainer.train_step(batch)["loss"])
    seconds = now() - start
    if DEVICE.type == "cuda":
        return seconds, torch.cuda.max_memory_allocated()
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_steps(dataset_id: int, rounds: int) -> None:
    """Each trainer has a process, for its own peak memory, and they take turns."""
    configuration = SCENARIOS[STEP_SCENARIOS[dataset_id]].configuration
    names = [STOCK, *(f"nnUNetTrainerRAMP{suffix}" for suffix in SUFFIXES)]
    results: dict[str, list[tuple[float, int]]] = {name: [] for name in names}
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        for _ in range(rounds + 1):
            for name, pool in pools.items():
                results[name].append(pool.submit(_timed_step, dataset_id, configuration, name).result())
    seconds = {name: median(each[0] for each in steps[1:]) for name, steps in results.items()}
    memory = {name: steps[-1][1] for name, steps in results.items()}
    print(f"\n{configuration}: stock takes {seconds[STOCK]:.2f} s a step, and {memory[STOCK] / 2**30:.2f} GiB")
    for name in names[1:]:
        print(f"| `{name}` | {seconds[name] / seconds[STOCK]:.2f} | {memory[name] / memory[STOCK]:.2f} |", flush=True)


def measure_loader(dataset_id: int, samples: int = 600) -> None:
    structures, shape = LOADER_SETS[dataset_id]
    names = [STOCK, "nnUNetTrainerRAMP", "nnUNetTrainerRAMP_Vicinal"]
    trainers = {name: _trainer(dataset_id, _configuration(shape), name) for name in names}
    seconds = dict.fromkeys(names, 0.0)
    for _ in range(samples // trainers[STOCK].batch_size):
        for name, trainer in trainers.items():
            start = time.process_time()
            next(trainer.dataloader_train)
            seconds[name] += time.process_time() - start
    ratios = " | ".join(f"{seconds[STOCK] / seconds[name]:.2f}" for name in names[1:])
    print(f"| {len(shape)}D, {structures} structures | {ratios} |", flush=True)
    _trainer.cache_clear()


def _configuration(shape: tuple[int, ...]) -> str:
    return "2d" if len(shape) == 2 else "3d_fullres"


def _build_loader_set(dataset_id: int, folder: Path) -> None:
    """Sixty noise images, each labelled for one of the structures, which are slabs."""
    structures, shape = LOADER_SETS[dataset_id]
    names = [f"slab{number}" for number in range(structures)]
    random = np.random.default_rng(0)
    for case in range(60):
        (folder / str(case)).mkdir(parents=True, exist_ok=True)
        mask = np.zeros(shape, np.uint8)
        mask[8:-8, 2 * (case % structures) : 2 * (case % structures) + 4] = 1
        for name, values in (("image", random.normal(size=shape).astype(np.float32)), (names[case % structures], mask)):
            sitk.WriteImage(sitk.GetImageFromArray(values), folder / str(case) / f"{name}.mha")
    lines = ['name = "Slabs"', 'channels = ["MR"]', f"structures = {json.dumps(names)}", "[sources.made]"]
    lines += ['images = "{case}/image.mha"', *(f'masks.{name} = "{{case}}/{name}.mha"' for name in names)]
    (folder / "sources.toml").write_text("\n".join(lines))
    convert(folder / "sources.toml", dataset_id, overwrite=True)
    datasets.plan(dataset_id, _configuration(shape))


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the speed tables of docs/benchmarks.md, on a GPU if any.")
    parser.add_argument("part", choices=("steps", "loader"))
    parser.add_argument("--data", type=Path, default=os.environ.get("NNUNET_RAMP_DATA"), help="or NNUNET_RAMP_DATA")
    parser.add_argument("--work", type=Path, default=Path("benchmark-runs"))
    parser.add_argument("--rounds", type=int, default=50 if DEVICE.type == "cuda" else 5)
    options = parser.parse_args()
    if options.part == "steps" and options.data is None:
        parser.error("name the data folder with --data or NNUNET_RAMP_DATA")
    work = options.work.resolve() / "speed"
    for variable in ROOTS:
        (work / variable).mkdir(parents=True, exist_ok=True)
        os.environ[variable] = str(work / variable)
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    chosen = STEP_SCENARIOS if options.part == "steps" else LOADER_SETS
    for dataset_id in chosen:
        if not (done := work / f"{dataset_id}.done").exists():
            folder = work / str(dataset_id)
            if options.part == "steps":
                datasets.build_training_set(
                    SCENARIOS[STEP_SCENARIOS[dataset_id]], options.data, 0, folder, dataset_id, False
                )
            else:
                _build_loader_set(dataset_id, folder)
            done.touch()
    print(f"On {DEVICE}, with {os.cpu_count()} CPU cores")
    for dataset_id in chosen:
        if options.part == "steps":
            measure_steps(dataset_id, options.rounds)
        else:
            measure_loader(dataset_id)


if __name__ == "__main__":
    main()
