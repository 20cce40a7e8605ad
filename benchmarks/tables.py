"""The accuracy tables and plot of docs/reference/benchmarks.md, from the runs that have finished.

It takes the options of `benchmarks.accuracy`, prints Markdown, and saves accuracy.png in the work folder.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from scipy import stats

from benchmarks.accuracy import parse_options, planned_runs
from benchmarks.runs import Run
from benchmarks.scenarios import SCENARIOS

Results = dict[str, dict[str, dict[int, Any]]]
"""By scenario, method and seed."""
_TIMED = ("chest-5-64px", "heart", "atrium")
_EPOCHS = (3, 5, 10, 15, 20, 30, 100)
_PLOTTED = {"oracle": "nnU-Net, every label", "RAMP": "nnUNetTrainerRAMP, partial labels"}


def on_shared_seeds(*methods: dict[int, Any]) -> list[list[float]]:
    """For each seed that all of the methods have, their scores."""
    return [[each[seed]["score"] for each in methods] for seed in methods[0] if all(seed in each for each in methods)]


def with_interval(values: list[float], form: str = "+.3f") -> str:
    """The mean over seeds, with its 95% t interval."""
    if not values:
        return "not run"
    if len(values) == 1:
        return f"{values[0]:{form}} (one seed)"
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return f"{np.mean(values):{form}} ({low:{form}} to {high:{form}})"


def paired_difference(ours: dict[int, Any], theirs: dict[int, Any]) -> str:
    return with_interval([own - other for own, other in on_shared_seeds(ours, theirs)])


def print_tables(results: Results, methods: list[str]) -> None:
    def table(header: list[str], rows: list[list[str]]) -> None:
        print("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), end="\n\n")

    def scores(by_seed: dict[int, Any]) -> str:
        return f"{np.mean([each['score'] for each in by_seed.values()]):.3f} ({len(by_seed)})" if by_seed else "-"

    table(["Method", *results], [[method, *(scores(runs[method]) for runs in results.values())] for method in methods])
    others = ("ceiling", "oracle", "Marginal")
    table(
        ["Scenario", *(f"RAMP minus {other}" for other in others)],
        [[name, *(paired_difference(runs["RAMP"], runs[other]) for other in others)] for name, runs in results.items()],
    )


def plot_time(options: argparse.Namespace, path: Path) -> None:
    """Score against training time, for each length that has been run on seed 0. Each dot is a whole run."""
    figure = Figure(figsize=(4 * len(_TIMED), 3.6), layout="constrained")
    for panel, name in zip(figure.subplots(1, len(_TIMED)), _TIMED, strict=True):
        for method, label in _PLOTTED.items():
            runs = {
                100 * epochs: Run(name, 0, f"{method} epochs={epochs}", options.data, options.work)
                for epochs in _EPOCHS
            }
            found = {
                steps: own for steps, run in runs.items() if (own := options.scores.of(run)) and own.get("seconds")
            }
            dots = {steps: (own["seconds"], own["score"]) for steps, own in found.items()}
            panel.semilogx(*zip(*dots.values(), strict=True), "o-", label=label)
            for steps, (seconds, score) in dots.items():
                panel.annotate(
                    f"{steps:,}", (seconds, score), (0, -12), textcoords="offset points", ha="center", size=8
                )
                print(f"| {name} | {method} | {steps:,} | {seconds:.0f} | {score:.3f} |")
        metric = "IoU" if SCENARIOS[name].metric == "iou" else "Dice"
        panel.set(title=name, xlabel="Seconds of training on one core", ylabel=f"Mean {metric}")
        panel.margins(0.12)
        panel.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
        panel.grid(alpha=0.3)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    options = parse_options()
    results: Results = defaultdict(lambda: defaultdict(dict))
    for run in planned_runs(options):
        if result := options.scores.of(run):
            results[run.scenario_name][run.method][run.seed] = result
    if not results:
        raise SystemExit(f"No run with these options has finished in {options.work}.")
    methods = list(dict.fromkeys(method for runs in results.values() for method in runs))
    print_tables(results, methods)
    plot_time(options, options.work / "accuracy.png")


if __name__ == "__main__":
    main()
