"""Whether a continued run reaches a fresh one's accuracy in a third of the steps, on the tuning cases.

python -m benchmarks.continuing DATA WORK [--seeds 0 1] [--settings "muon.learning_rate=0.005"]
"""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import datasets
from benchmarks.runs import Run
from nnunet_ramp.conversion.convert import convert
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.training.configure import configure

_SCENARIO, _GROWING, _AT_FIRST = "chest-5-64px", 5, 3
_FULL_LENGTH = "RAMP epochs=9"


@dataclass(frozen=True)
class GrowingRun(Run):
    """A run on the dataset that starts with three cases per structure, and is updated to the scenario's five."""

    name_in_plans: str = "first"

    @property
    def dataset_id(self) -> int:
        return _GROWING

    @property
    def configuration(self) -> str:
        return self.name_in_plans

    def _prepare(self, split: str) -> None:
        scenario, continues = self.scenario, self.configuration != "first"
        if not (done := self.folder / "sources" / f"{_GROWING}-{'grown' if continues else 'first'}.done").exists():
            scans = scenario.training_scans(self.data, self.seed)
            groups = [[scan for scan in scans if name in scan.annotated] for name in scenario.structures]
            scans = scans if continues else [scan for group in groups for scan in group[:_AT_FIRST]]
            sources = datasets.write_sources(scenario, scans, self.data, self.folder / "sources" / str(_GROWING))
            convert(sources, _GROWING, **{"update" if continues else "overwrite": True})
            datasets.plan(_GROWING, scenario.configuration)
            done.touch()
        if not any(Dataset.find(_GROWING).results.glob(f"*__{self.configuration}/*/*.pth")):
            if continues:
                configure(
                    _GROWING, self.configuration, "first", settings=["continue_from=first", *self.method.split()[1:]]
                )
            else:
                configure(_GROWING, "first", scenario.configuration, self.narrow, self.settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--settings", nargs="*", default=[""], help="One continued run for each text of settings.")
    arguments = parser.parse_args()
    places = arguments.data, arguments.work
    torch.set_num_threads(1)
    for seed in arguments.seeds:
        runs = {
            "fresh, 900 steps": Run(_SCENARIO, seed, _FULL_LENGTH, *places),
            "fresh, 300 steps": Run(_SCENARIO, seed, "RAMP epochs=3", *places),
            "predecessor, 900 steps": GrowingRun(_SCENARIO, seed, _FULL_LENGTH, *places),
        }
        for settings in arguments.settings:
            name = "_".join(["continued", *settings.replace("=", "-").split()])
            runs[f"continued {settings}"] = GrowingRun(_SCENARIO, seed, f"RAMP {settings}", *places, name_in_plans=name)
        for title, run in runs.items():
            os.environ["nnUNet_n_proc_DA"] = "1"  # noqa: SIM112 - planning fails at the 0 that training leaves.
            print(f"Result: seed {seed}, {title}: IoU {run.execute('tuning')['score']:.3f}", flush=True)


if __name__ == "__main__":
    main()
