"""Whether the review's score finds the worst masks: `python -m benchmarks.review MODEL CASES`."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from nnunet_ramp import OpenDataset, predict
from nnunet_ramp.storage.model.trained_model import Model


def scores_and_errors(model: Model, cases: OpenDataset) -> NDArray[np.float64]:
    """`[case, structure, 2]`: the score, and one minus the Dice. NaN where a structure is not annotated."""
    os.environ["nnUNet_results"] = str(model.folder.parents[1])  # noqa: SIM112
    table = np.full((len(cases.files), len(cases.scheme.structures), 2), np.nan)
    with tempfile.TemporaryDirectory() as folder:
        result = predict(model.folder.parent.name, cases.folder / "imagesTr", folder, model.configuration)
        assert not result.failures, result.failures
        for row, review in zip(table, result.review, strict=True):
            found, truth = (
                cases.reader.prediction(result.files[review.case][0]).values,
                cases.labels(review.case).values,
            )
            for mask in (own for own in review.masks if own.structure in cases.table.cases[review.case].marked):
                ours, theirs = (np.isin(own, cases.scheme.values[mask.structure]) for own in (found, truth))
                error = 1 - 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum())
                row[cases.scheme.structures.index(mask.structure)] = mask.score, error
    return table


def correlations(table: NDArray[np.float64]) -> dict[str, float]:
    def spearman(pairs: NDArray[np.float64]) -> Any:
        return stats.spearmanr(pairs[~np.isnan(pairs[:, 0])]).statistic

    return {
        "all masks": spearman(table.reshape(-1, 2)),
        "within a structure": np.mean([spearman(own) for own in table.swapaxes(0, 1)]),
        "scans": spearman(np.nanmean(table, axis=1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank correlations of the review's score with one minus the Dice.")
    parser.add_argument("model", type=Path, help="a trained model's folder, such as one of the accuracy benchmark")
    parser.add_argument("cases", type=Path, help="the raw dataset of the cases to score")
    options = parser.parse_args()
    table = scores_and_errors(Model(options.model.resolve()), OpenDataset(options.cases))
    draws = np.random.default_rng(0).integers(len(table), size=(500, len(table)))
    again = [correlations(table[draw]) for draw in draws]
    print(f"{len(table)} scans, mean Dice {1 - np.nanmean(table[..., 1]):.3f}")
    for name, value in correlations(table).items():
        low, high = np.nanpercentile([own[name] for own in again], (2.5, 97.5))
        print(f"{name}: {value:.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
