"""nnU-Net's `summary.json`, over annotated structures only."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import MODEL_KEY, AnnotationTable
from nnunet_ramp.atomic import write_json
from nnunet_ramp.evaluation.metrics.overlap import Overlap
from nnunet_ramp.evaluation.references import References
from nnunet_ramp.evaluation.scoring import Counts, overlaps_of, score_cases
from nnunet_ramp.storage.dataset.reader import CaseReader

OVERLAP_METRICS = ("Dice", "IoU", "FP", "TP", "FN", "TN", "n_pred", "n_ref")


def overlap_metrics(overlap: Overlap) -> dict[str, float]:
    values = (overlap.dice, overlap.iou, overlap.fp, overlap.tp, overlap.fn, overlap.tn)
    return dict(zip(OVERLAP_METRICS, (*values, overlap.predicted, overlap.reference), strict=True))


def nnunet_keys(dataset_json: Mapping[str, Any]) -> dict[str, int | tuple[int, ...]]:
    """What nnU-Net calls each structure: its label value, or a region's values as they were declared."""
    scheme = LabelScheme.from_dataset_json(dataset_json)
    return {
        name: members if scheme.has_regions and isinstance(dataset_json["labels"][name], list | tuple) else members[0]
        for name, members in scheme.values.items()
    }


def mean_of(values: Iterable[float]) -> float:
    """The mean of what is not NaN."""
    known = [value for value in values if not math.isnan(value)]
    return fmean(known) if known else math.nan


def summary_of(
    measured: Mapping[str, Mapping[str, Mapping[str, float]]],
    predictions: Mapping[str, Path],
    references: Mapping[str, Path],
    keys: Mapping[str, int | tuple[int, ...]],
    metrics: tuple[str, ...] = OVERLAP_METRICS,
) -> dict[str, Any]:
    """nnU-Net's summary of `measured[case][structure][metric]`. What a case leaves out is NaN, and in no mean."""
    blank = dict.fromkeys(metrics, math.nan)
    cases: list[dict[str, Any]] = [
        {
            "reference_file": str(references[case]),
            "prediction_file": str(predictions[case]),
            "metrics": {key: dict(found.get(name, blank)) for name, key in keys.items()},
        }
        for case, found in measured.items()
    ]
    mean = {
        key: {metric: mean_of(case["metrics"][key][metric] for case in cases) for metric in metrics}
        for key in keys.values()
    }
    foreground = {metric: mean_of(values[metric] for values in mean.values()) for metric in metrics}
    return {"foreground_mean": foreground, "mean": mean, "metric_per_case": cases}


def overlap_summary(
    counts: Counts, predictions: Mapping[str, Path], references: Mapping[str, Path], dataset_json: Mapping[str, Any]
) -> dict[str, Any]:
    measured = {case: {name: overlap_metrics(each) for name, each in found.items()} for case, found in counts.items()}
    return summary_of(measured, predictions, references, nnunet_keys(dataset_json))


def save_summary(summary: Mapping[str, Any], output: Path) -> None:
    def with_text_keys(by_structure: Mapping[Any, Any]) -> dict[str, Any]:
        return {str(key): value for key, value in by_structure.items()}

    cases = [case | {"metrics": with_text_keys(case["metrics"])} for case in summary["metric_per_case"]]
    output.parent.mkdir(parents=True, exist_ok=True)
    write_json(output, {**summary, "mean": with_text_keys(summary["mean"]), "metric_per_case": cases})


def write_summary(
    predictions: Mapping[str, Path],
    references: Mapping[str, Path],
    table: AnnotationTable,
    dataset_json: Mapping[str, Any],
    output: Path,
) -> dict[str, Any]:
    """Score each predicted case on its `scored` structures, and return what `load_summary_json(output)` would."""
    counts: Counts = {}
    if predictions := dict(sorted(predictions.items())):
        reader = CaseReader(dataset_json, references[next(iter(predictions))])
        counts = score_cases(reader, predictions, References(references, table.cases), overlaps_of)
    summary = overlap_summary(counts, predictions, references, dataset_json)
    # A model has one dataset.json, which its latest fold replaces. This keeps what each fold was trained on.
    summary |= {MODEL_KEY: {"table": dataset_json[MODEL_KEY]["table"]}} if MODEL_KEY in dataset_json else {}
    save_summary(summary, output)
    return summary
