"""A dataset in a few tables: who annotates what, the folds, and what each source's scans are like."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from textwrap import indent
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import AnnotationTable, CaseRecord
from nnunet_ramp.errors import some_of
from nnunet_ramp.tables import aligned


@dataclass(frozen=True)
class ScanFacts:
    """One stored scan. Axes are in array order: (slices,) rows, columns."""

    shape: tuple[int, ...]
    spacing: tuple[float, ...] | None
    """Millimetres, or None where only pixels are known."""
    orientation: str | None
    """Such as 'LPS'. None for a 2D image."""
    intensity: tuple[tuple[float, ...], ...]
    """Per channel, the percentiles 0.5, 50 and 99.5."""

    @classmethod
    def measure(
        cls, channels: Sequence[NDArray[Any]], spacing: Sequence[float] | None, orientation: str | None
    ) -> Self:
        shape = channels[0].shape
        thinned = (slice(None, None, int((prod(shape) / 1e6) ** (1 / len(shape))) + 1),) * len(shape)
        return cls(
            shape=shape[1:] if len(shape) == 3 and shape[0] == 1 else shape,
            spacing=None if spacing is None else tuple(float(step) for step in spacing),
            orientation=orientation,
            intensity=tuple(tuple(np.percentile(channel[thinned], [0.5, 50, 99.5]).tolist()) for channel in channels),
        )


def summarise(
    table: AnnotationTable,
    scheme: LabelScheme,
    splits: Sequence[Mapping[str, Sequence[str]]],
    scans: Mapping[str, ScanFacts],
) -> str:
    """Plain text. `scans` maps case names to their facts, and may be empty."""
    sources, outlines = table.sources, list(scheme.outlines)
    unions = [f"{name} is a union of {', '.join(parts)}." for name, parts in scheme.unions.items()]
    parts = ["\n".join([_annotation(table, outlines, sources), *unions]), _folds(table, outlines, splits)]
    if scans:
        parts.append(_scans({source: [scans[c] for c in cases if c in scans] for source, cases in sources.items()}))
    return "\n\n".join(parts)


def _annotation(table: AnnotationTable, structures: Sequence[str], sources: Mapping[str, list[str]]) -> str:
    records = [[table.cases[case] for case in cases] for cases in sources.values()]
    rows = [["", *sources], ["cases", *(str(len(at_source)) for at_source in records)]]
    rows += [[name, *(_count(name, at_source) for at_source in records)] for name in structures]
    return _layout("Annotated cases per source", rows)


def _count(name: str, records: Sequence[CaseRecord]) -> str:
    annotated = [record for record in records if name in record.annotated]
    details = {
        "absent": sum(name not in record.marked for record in annotated),
        "model-labelled": sum(name in record.model_labelled for record in annotated),
        "more known present": sum(name in record.presence and name not in record.annotated for record in records),
    }
    detail = ", ".join(f"{count} {word}" for word, count in details.items() if count)
    return f"{len(annotated)} ({detail})" if detail else str(len(annotated) or "-")


def _folds(table: AnnotationTable, structures: Sequence[str], splits: Sequence[Mapping[str, Sequence[str]]]) -> str:
    if not splits:
        return "No folds: no patient can be held out without losing a structure from training. Train fold 'all'."
    folds = [
        [[table.cases[case] for case in split[side] if case in table.cases] for side in ("train", "val")]
        for split in splits
    ]
    rows = [["", *(f"fold {number}" for number in range(len(folds)))]]
    rows.append(["cases", *(f"{len(train)} / {len(val)}" for train, val in folds)])
    unvalidated = []
    for name in structures:
        trained = [sum(name in record.marked for record in train) for train, _ in folds]
        scored = [sum(name in record.marked and name in record.scored for record in val) for _, val in folds]
        rows.append([name, *(f"{a} / {b}" for a, b in zip(trained, scored, strict=True))])
        if not any(scored):
            unvalidated.append(name)
    lines = [_layout("Cases that show each structure, in training / validation", rows)]
    if unvalidated:
        lines.append(f"Not validated, as no patient can be spared from training: {some_of(unvalidated, 30)}.")
    if len(folds) < 5:
        lines.append(f"The cases give only {len(folds)} of five folds. Train those, or fold 'all'.")
    return "\n".join(lines)


def _scans(sources: Mapping[str, list[ScanFacts]]) -> str:
    rows = [["", "size", "spacing", "orientation", "intensity (0.5%, median, 99.5%)"]]
    for source, scans in sources.items():
        if not scans:
            continue
        spacings = [scan.spacing for scan in scans if scan.spacing]
        spacing = f"{_median(spacings, ' x ', '.3g')} mm" if spacings else "unknown (pixels)"
        if 0 < len(spacings) < len(scans):
            spacing += f" in {len(spacings)} cases"
        orientations = Counter(scan.orientation for scan in scans if scan.orientation)
        channels = zip(*(scan.intensity for scan in scans), strict=True)
        rows.append(
            [
                source,
                _median([scan.shape for scan in scans], " x ", ".0f"),
                spacing,
                ", ".join(f"{code} ({count})" for code, count in orientations.most_common()) or "-",
                "; ".join(_median(percentiles, ", ", ".5g") for percentiles in channels),
            ]
        )
    return _layout("Scans per source (medians)", rows)


def _median(rows: Sequence[Sequence[float]], separator: str, style: str) -> str:
    return separator.join(format(value, style) for value in np.median(rows, axis=0))


def _layout(title: str, rows: Sequence[Sequence[str]]) -> str:
    return f"{title}\n{indent(aligned(rows, gap=3), '  ')}"
