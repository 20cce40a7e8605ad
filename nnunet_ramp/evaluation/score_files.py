"""An evaluation as JSON, for nnU-Net and scripts, and as CSV, for people."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nnunet_ramp.errors import RampError
from nnunet_ramp.evaluation.comparison import Comparison
from nnunet_ramp.evaluation.nnunet_summary import OVERLAP_METRICS, overlap_metrics, save_summary, summary_of
from nnunet_ramp.evaluation.scores import METRICS, Evaluation, GroupScore
from nnunet_ramp.storage.folders import VALIDATION
from nnunet_ramp.tables import ENCODING, write_csv

HEADERS = {
    "": ("case", "source", "structure", *METRICS.values(), "unit", "reference_voxels", "predicted_voxels"),
    "_summary": (
        *("source", "structure", "cases", "missed", "spurious", "rightly_empty", "unit"),
        *(name + part for name in METRICS.values() for part in ("", "_low", "_high")),
    ),
    "_comparison": (
        *("case", "source", "structure", "unit"),
        *(name + part for name in METRICS.values() for part in ("_first", "_second", "_difference")),
    ),
}
"""Of each CSV file, by what it adds to the JSON file's name."""
ALL = "(all)"


def check_scores_path(output: Path) -> None:
    """Before the work: the files can be written, and would replace nothing but an earlier evaluation."""
    if output.suffix.lower() != ".json" or output.is_dir():
        raise RampError(f"The output is {output}. Expected a file name that ends in .json; the CSV files go beside it.")
    if output.name == "summary.json" and output.resolve().parent.name == VALIDATION:
        raise RampError(f"{output} is the trainer's record of that validation. Choose another name.")
    starts = {output: '{"foreground_mean"'} | {_csv(output, part): ",".join(HEADERS[part]) for part in HEADERS}
    for path, start in starts.items():
        if path.exists():
            with path.open(encoding=ENCODING, errors="replace") as file:
                if not "".join(file.read(1000).split()).startswith(start):
                    raise RampError(f"{path} exists and is no earlier evaluation. Choose another name for the output.")
    output.parent.mkdir(parents=True, exist_ok=True)


def save_evaluation(evaluation: Evaluation, output: Path) -> None:
    """Write `output`, which nnU-Net's `load_summary_json` reads, and the CSV files beside it."""
    comparison = evaluation.comparison
    save_summary(_summary(evaluation, comparison), output)
    tables = {"": _case_rows(evaluation), "_summary": _group_rows(evaluation)}
    if comparison is None:
        _csv(output, "_comparison").unlink(missing_ok=True)  # It would pass for a part of this evaluation.
    else:
        tables["_comparison"] = _pair_rows(comparison)
    for part, rows in tables.items():
        write_csv(_csv(output, part), HEADERS[part], rows)


def _csv(output: Path, part: str) -> Path:
    return output.with_name(f"{output.stem}{part}.csv")


def _summary(evaluation: Evaluation, comparison: Comparison | None) -> dict[str, Any]:
    """nnU-Net's keys hold one unit, since it takes means over them; ours are under `ramp`."""
    unit = evaluation.overall.unit
    extra = {metric: name for metric, name in METRICS.items() if name not in OVERLAP_METRICS and unit}
    measured: dict[str, dict[str, dict[str, float]]] = {case: {} for case in evaluation.predictions}
    for score in evaluation.scores:
        values = {name: score.value(metric, unit) for metric, name in extra.items()}
        measured[score.case][score.structure] = overlap_metrics(score.overlap) | values
    metrics = (*OVERLAP_METRICS, *extra.values())
    summary = summary_of(measured, evaluation.predictions, evaluation.references, evaluation.keys, metrics)
    ours = {
        "unit": unit,
        "tolerance": evaluation.tolerance,
        "notes": evaluation.notes,
        "overall": asdict(evaluation.overall),
        "structures": {name: asdict(group) for name, group in evaluation.structures.items()},
        "sources": {
            source: {name: asdict(group) for name, group in groups.items()}
            for source, groups in evaluation.sources.items()
        },
    }
    if comparison is not None:
        structures = {name: asdict(difference) for name, difference in comparison.structures.items()}
        ours["comparison"] = {"overall": asdict(comparison.overall), "structures": structures}
    return summary | {"ramp": ours}


def _case_rows(evaluation: Evaluation) -> Iterator[tuple[object, ...]]:
    for score in evaluation.scores:
        values = (score.value(metric) for metric in METRICS)
        sizes = score.overlap.reference, score.overlap.predicted
        yield (score.case, score.source, score.structure, *values, score.unit, *sizes)


def _group_rows(evaluation: Evaluation) -> Iterator[tuple[object, ...]]:
    def row(source: str, structure: str, group: GroupScore) -> tuple[object, ...]:
        values = (getattr(getattr(group, metric), part) for metric in METRICS for part in ("mean", "low", "high"))
        return (source, structure, group.cases, group.missed, group.spurious, group.rightly_empty, group.unit, *values)

    yield row(ALL, ALL, evaluation.overall)
    for source, groups in ((ALL, evaluation.structures), *evaluation.sources.items()):
        yield from (row(source, name, group) for name, group in groups.items())


def _pair_rows(comparison: Comparison) -> Iterator[tuple[object, ...]]:
    for pair in comparison.pairs:
        values = (value for metric in METRICS for value in (*pair.values(metric), pair.difference(metric)))
        yield (pair.first.case, pair.first.source, pair.first.structure, pair.first.unit, *values)
