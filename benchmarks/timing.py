"""Timing the steps and the loaders of trainers that take turns, so that a busy machine slows them alike."""

import multiprocessing
import os
import resource
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from statistics import median
from typing import Any

import torch
from nnunetv2.run.run_training import get_trainer_from_args
from torch.utils.data._utils.pin_memory import pin_memory

STOCK = "nnUNetTrainerBenchmarkOracle"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
_BATCHES = 4


@dataclass(frozen=True)
class Subject:
    dataset_id: int
    configuration: str
    trainer: str


def step_costs(subjects: Sequence[Subject], rounds: int, jobs: int) -> dict[Subject, tuple[float, int]]:
    """Median seconds a step and peak bytes. Each subject has a process, and `jobs` of them compile side by side."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {subject: stack.enter_context(ProcessPoolExecutor(1, context)) for subject in subjects}
        with ThreadPoolExecutor(jobs) as threads:
            list(threads.map(lambda subject: pools[subject].submit(_compile, subject).result(), subjects))
        turns = [[pool.submit(_turn, subject).result() for subject, pool in pools.items()] for _ in range(rounds + 1)]
    return {
        subject: (median(seconds for seconds, _ in own), max(memory for _, memory in own))
        for subject, *own in zip(subjects, *turns[1:], strict=True)
    }


def loader_seconds(subjects: Sequence[Subject], samples: int = 600) -> dict[Subject, float]:
    """CPU seconds for loading that many samples."""
    trainers = {subject: _trainer(subject) for subject in subjects}
    seconds = dict.fromkeys(subjects, 0.0)
    for _ in range(samples // trainers[subjects[0]].batch_size):
        for subject, trainer in trainers.items():
            start = time.process_time()
            next(trainer.dataloader_train)
            seconds[subject] += time.process_time() - start
    return seconds


def _trainer(subject: Subject) -> Any:
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    torch.backends.cudnn.benchmark = True
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        names = str(subject.dataset_id), subject.configuration, "all", subject.trainer
        trainer = get_trainer_from_args(*names, device=DEVICE)
        trainer.initialize()
        if subject.trainer != STOCK:
            # The default's dearest phase, once the teacher has started.
            trainer.kit.steps_done = int(0.4 * trainer.kit.steps)
        trainer.dataloader_train, _ = trainer.get_dataloaders()
    return trainer


@cache
def _loaded(subject: Subject) -> tuple[Any, Iterator[dict[str, Any]]]:
    """The trainer and an endless round of a few batches, pinned for a GPU as nnU-Net's loader pins them."""
    trainer = _trainer(subject)
    batches = [next(trainer.dataloader_train) for _ in range(_BATCHES)]
    return trainer, cycle(pin_memory(batches) if ON_GPU else batches)


def _step(subject: Subject, steps: int) -> None:
    trainer, batches = _loaded(subject)
    for batch in islice(batches, steps):
        loss = trainer.train_step(batch)["loss"]
    float(loss)  # Waits for the GPU.


def _compile(subject: Subject) -> None:
    _loaded(subject)
    if ON_GPU:
        # With other processes at work, cuDNN would choose its kernels by wrong timings. It chooses afresh in the first
        # turn, since it keeps its choices apart by `deterministic`.
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
            _step(subject, _BATCHES)
        torch.cuda.empty_cache()


def _turn(subject: Subject) -> tuple[float, int]:
    """Seconds a step without loading, and peak bytes."""
    if not ON_GPU:
        # One thread's user time. The kernel's time for fresh memory varies by a third of a step for the same trainer.
        start = resource.getrusage(resource.RUSAGE_SELF).ru_utime
        _step(subject, 2)  # The teacher predicts in one of them.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return (usage.ru_utime - start) / 2, usage.ru_maxrss * 1024
    _step(subject, 2)  # Wakes the GPU, and takes back the memory that the others had meanwhile.
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    _step(subject, 2 * _BATCHES)
    seconds = (time.perf_counter() - start) / (2 * _BATCHES)
    torch.cuda.empty_cache()
    return seconds, torch.cuda.max_memory_allocated()
