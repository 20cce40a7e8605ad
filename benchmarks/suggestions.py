"""Ways to choose what is outlined next, at equal numbers of outlines: `python -m benchmarks.suggestions --help`."""

import argparse
import contextlib
import io
import json
import os
import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from nnunetv2.run.run_training import get_trainer_from_args

from benchmarks import datasets
from benchmarks.scenarios import CHEST, SCENARIOS, Scan
from benchmarks.tables import with_interval
from nnunet_ramp.conversion.convert import convert
from nnunet_ramp.labelling.spreading import Pair, open_pairs, spread_pairs
from nnunet_ramp.prediction.predictor import Predictor
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.storage.model.choice import DEFAULT_TRAINER, choose_models
from nnunet_ramp.training.configure import configure
from tests.support.stock import plan_and_preprocess

SCENARIO = SCENARIOS["chest-5-64px"]
POOL, HELD_OUT, ROUNDS, PER_ROUND, STEPS = 30, 40, 3, 3, 200
WAYS = ("start", "stratified", "uncertainty", "random pairs", "whole cases")
_TRAINING, _SCORED = 1, 2


class Simulation:
    """One seed: its pool of scans, its first outlines, and the training cases that it holds out for scoring."""

    def __init__(self, data: Path, work: Path, seed: int) -> None:
        self.data, self.work, self.seed = data, work, seed
        draw = random.Random(seed)
        scans = draw.sample(SCENARIO.listed(data, "jsrt", "train"), POOL + HELD_OUT)
        self.pool = {f"jsrt_{scan.name}": scan.name for scan in scans[:POOL]}
        names = [name for name in CHEST for _ in range(draw.randint(1, 4))]
        self.first = [Pair(case, name) for case, name in zip(self.pool, names, strict=False)]
        held_out = datasets.build_scored_set(SCENARIO, scans[POOL:], data, work / "scored", _SCORED)
        self.scored = OpenDataset.find(held_out)

    def scores(self) -> Iterator[tuple[str, list[float]]]:
        """Each way's IoU by structure. Only uncertainty needs a model between the rounds."""
        start = self._convert(self.first)
        table, candidates = start.table, open_pairs(start.table, start.scheme)
        random.Random(self.seed).shuffle(candidates)
        model, outlined = self._train(), list(self.first)
        yield "start", self._score(model)
        for _ in range(ROUNDS):
            outlined += self._most_doubtful(model)
            self._convert(outlined)
            model = self._train()
        yield "uncertainty", self._score(model)

        count = ROUNDS * PER_ROUND
        cases = [pair.case for pair in candidates]
        for way, pairs in {
            "stratified": spread_pairs(table, candidates, count, per_case=1),
            "random pairs": candidates[:count],
            "whole cases": spread_pairs(table, sorted(candidates, key=lambda pair: cases.index(pair.case)), count),
        }.items():
            self._convert(self.first + pairs)
            yield way, self._score(self._train())

    def _most_doubtful(self, model: Predictor) -> list[Pair]:
        """Spread as the stratified draw is, with the review score of `predict` in place of chance."""
        opened, doubts = OpenDataset.find(_TRAINING), {}
        for case in opened.files:
            image, properties, _ = opened.read_case(case)
            doubts[case] = model.predict(image, properties["spacing"]).doubts
        candidates = open_pairs(opened.table, opened.scheme)
        candidates.sort(key=lambda pair: -doubts[pair.case][pair.structure])
        return spread_pairs(opened.table, candidates, PER_ROUND, per_case=1)

    def _convert(self, outlined: Sequence[Pair]) -> OpenDataset:
        scans = [
            Scan("jsrt", scan, tuple(name for name in CHEST if (case, name) in outlined))
            for case, scan in self.pool.items()
        ]
        sources = datasets.write_sources(SCENARIO, scans, self.data, self.work / "sources")
        return OpenDataset.find(convert(sources, _TRAINING, overwrite=True, workers=1).dataset)

    def _train(self) -> Predictor:
        """From the start, with the default recipe and this seed's first weights."""
        plan_and_preprocess(_TRAINING)
        configure(_TRAINING, "short", small=True, epochs=1, steps_per_epoch=STEPS, validation_steps=1, seed=self.seed)
        cpu = torch.device("cpu")
        trainer = get_trainer_from_args(str(_TRAINING), "short", "all", DEFAULT_TRAINER, device=cpu)
        trainer.logger.plot_progress_png, trainer.draws = lambda folder: None, False
        trainer.run_training()
        return Predictor(choose_models(Dataset.find(_TRAINING)), cpu)

    def _score(self, model: Predictor) -> list[float]:
        overlaps = []
        for case in self.scored.files:
            image, properties, truth = self.scored.read_case(case)
            labels = model.predict(image, properties["spacing"]).labels
            masks = [(labels == value, truth.values == value) for (value,) in self.scored.scheme.values.values()]
            overlaps.append([(ours & theirs).sum() / (ours | theirs).sum() for ours, theirs in masks])
        return np.mean(overlaps, axis=0).round(4).tolist()


def print_table(runs: Sequence[dict]) -> None:
    means = {way: np.array([np.mean(run["iou"][way]) for run in runs]) for way in WAYS}
    print(f"| Way, {len(runs)} seeds | IoU | Minus whole cases | Seeds above whole cases |\n|---|---|---|---|")
    for way, own in means.items():
        gains = own - means["whole cases"]
        print(f"| {way} | {own.mean():.3f} | {with_interval(gains.tolist())} | {(gains > 0).sum()} |")


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulate the rounds of docs/how-to/suggest.md. Run again to resume.")
    parser.add_argument("--data", type=Path, default=os.environ.get("NNUNET_RAMP_DATA"), help="or NNUNET_RAMP_DATA")
    parser.add_argument("--seeds", type=int, default=7, help="how many")
    parser.add_argument("--scores", type=Path, default=Path("suggestions.jsonl"), help="the file of finished seeds")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the data folder with --data or NNUNET_RAMP_DATA")
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    runs = list(map(json.loads, options.scores.read_text().splitlines())) if options.scores.exists() else []
    for seed in range(len(runs), options.seeds):
        with tempfile.TemporaryDirectory() as work, contextlib.redirect_stdout(io.StringIO()):
            datasets.use_folders(Path(work))
            runs.append({"seed": seed, "iou": dict(Simulation(options.data, Path(work), seed).scores())})
        with options.scores.open("a") as file:
            print(json.dumps(runs[-1]), file=file)
    print_table(runs)


if __name__ == "__main__":
    main()
