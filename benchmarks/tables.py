"""The accuracy tables and plot of docs/reference/benchmarks.md, from the runs that have finished.

It takes the options of `benchmarks.accuracy`, prints Markdown, and saves accuracy.png in the work folder.
"""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from benchmarks.accuracy import parse_options, planned_runs
from benchmarks.scenarios import SCENARIOS

Results = dict[str, dict[str, dict[int, Any]]]
"""By scenario, method and seed."""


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


def closed_gap(ours: dict[int, Any], stock: dict[int, Any], oracle: dict[int, Any]) -> str:
    return with_interval([(own - low) / (high - low) for own, low, high in on_shared_seeds(ours, stock, oracle)], ".0%")


def print_tables(results: Results, methods: list[str]) -> None:
    def table(header: list[str], rows: list[list[str]]) -> None:
        print("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), end="\n\n")

    def scores(by_seed: dict[int, Any]) -> str:
        return f"{np.mean([each['score'] for each in by_seed.values()]):.3f} ({len(by_seed)})" if by_seed else "-"

    table(["Method", *results], [[method, *(scores(runs[method]) for runs in results.values())] for method in methods])
    others = ("oracle", "Marginal")
    table(
        ["Scenario", *(f"RAMP minus {other}" for other in others)],
        [[name, *(paired_difference(runs["RAMP"], runs[other]) for other in others)] for name, runs in results.items()],
    )
    if "atrium" in results:
        measured = {method: runs[0]["metrics"] for method, runs in results["atrium"].items() if 0 in runs}
        rows = [[method, *(f"{value:.3f}" for value in metrics.values())] for method, metrics in measured.items()]
        table(["Atrium", "Dice", "Jaccard", "95HD (voxels)", "ASD (voxels)"], rows)
        print(
            "Share of the gap closed:", closed_gap(*(results["atrium"][name] for name in ("RAMP", "stock", "oracle")))
        )


def plot(results: Results, methods: list[str], path: Path) -> None:
    columns = min(len(results), 4)
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(1.2 + 2.3 * columns, rows * (0.9 + 0.22 * len(methods))), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for spare in panels[len(results) :]:
        spare.remove()
    for panel, (name, runs) in zip(panels, results.items(), strict=False):
        for row, method in enumerate(methods):
            if method == "stock" and name != "atrium":
                continue  # On partial labels it fails, and would squeeze the others into a corner.
            scores = [result["score"] for result in runs[method].values()]
            panel.plot(scores, [row] * len(scores), "o", color="C3" if method == "RAMP" else "C0", alpha=0.7)
        panel.set(title=name, xlabel="mean IoU" if SCENARIOS[name].metric == "iou" else "mean Dice")
        panel.locator_params(axis="x", nbins=4)
        panel.grid(alpha=0.3)
    panels[0].set_yticks(range(len(methods)), methods)
    panels[0].invert_yaxis()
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
    plot(results, methods, options.work / "accuracy.png")


if __name__ == "__main__":
    main()
