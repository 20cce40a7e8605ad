"""Structures that a model stops predicting at the sources that never annotate them.

No score can show this, because nothing there is annotated to score against. So the predicted sizes are held against
the annotated sizes at the other sources.
"""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, median

from nnunet_ramp.parallel import shown
from nnunet_ramp.report.models.runs import ValidatedRun
from nnunet_ramp.report.scans import Scans, spread

FEWEST_CASES, MOST_CASES = 5, 30
"""Per source. One with fewer validated cases gets new predictions."""
FOUND_SIZE = 0.5
"""A structure counts as found from this share of its usual size: a few stray voxels are no organ."""
FLAGGED_RATE = 0.5
"""A source is flagged below this share of the rate at which the annotations themselves reach that size."""
OVERSIZED = 2
"""The opposite fault: a typical prediction this many times the largest annotation floods what no label rules out."""
_SEVERAL = 3


@dataclass(frozen=True)
class Usual:
    size: float
    """The median over the annotations that are not empty."""
    rate: float
    """The share of all annotations that would count as found. Low for a tumour that many patients lack."""
    largest: float


@dataclass(frozen=True)
class Finding:
    """One structure at one source, over the cases that do not annotate it."""

    structure: str
    source: str
    sizes: dict[str, float]
    """Each case's predicted size, as a share of the usual one."""
    trained_on: int
    """How many of these cases the model has seen, without this structure's labels."""
    usual: Usual

    @property
    def found(self) -> int:
        return sum(size >= FOUND_SIZE for size in self.sizes.values())

    @property
    def median_size(self) -> float:
        return median(self.sizes.values())

    @property
    def lost(self) -> bool:
        return self.found / len(self.sizes) < FLAGGED_RATE * self.usual.rate

    @property
    def oversized(self) -> bool:
        return self.median_size * self.usual.size > OVERSIZED * self.usual.largest

    @property
    def flagged(self) -> bool:
        return self.lost or self.oversized

    def __str__(self) -> str:
        cases = f"{len(self.sizes)} cases from {self.source} that do not annotate it"
        if self.oversized:
            return f"predicts {self.structure} at {self.median_size:.1f} times its usual size in {cases}"
        return f"finds {self.structure} in {self.found} of {cases}"


def gaps(scans: Scans) -> dict[str, list[str]]:
    """By source, the structures that it never outlines, or leaves open in several cases.

    The latter covers a dataset that was pooled beforehand, and so counts as one source.
    """
    missing: dict[str, list[str]] = {}
    for source, cases in scans.table.sources.items():
        records = [scans.table.cases[case] for case in cases]
        for name in scans.scheme.structures:
            left_open = sum(name not in record.annotated for record in records)
            if left_open >= _SEVERAL or all(name not in record.outlined for record in records):
                missing.setdefault(source, []).append(name)
    return missing


def usual_sizes(scans: Scans) -> dict[str, Usual]:
    """Of the structures in `gaps`. Those that are empty in every case read are left out."""
    records, wanted = scans.table.cases, {name for names in gaps(scans).values() for name in names}
    chosen: dict[str, list[str]] = defaultdict(list)
    for name in wanted:
        for case in spread([case for case, record in records.items() if name in record.outlined], MOST_CASES):
            chosen[case].append(name)
    sizes: dict[str, list[float]] = defaultdict(list)
    for case in shown(chosen, "Measuring annotations"):
        for name, size in scans.sizes(*scans.label_map(scans.files[case].label), chosen[case]).items():
            sizes[name].append(size)
    typical = {name: median(filter(None, found)) for name, found in sizes.items() if any(found)}
    return {
        name: Usual(size, fmean(each >= FOUND_SIZE * size for each in sizes[name]), max(sizes[name]))
        for name, size in typical.items()
    }


def find_dropouts(run: ValidatedRun, usual: dict[str, Usual]) -> list[Finding]:
    """One finding for each structure and source in `gaps`, flagged or not."""
    scans, findings = run.scans, []
    for source, structures in gaps(scans).items():
        chosen = {}
        for name in (name for name in structures if name in usual):
            # A weak label that says "absent" makes an empty prediction right.
            cases = [case for case in scans.table.sources[source] if name not in scans.table.cases[case].annotated]
            validated = spread([case for case in cases if case in run.predictions], MOST_CASES)
            others = [case for case in cases if case not in run.predictions and run.trained_folds]
            chosen[name] = validated + spread(others, max(FEWEST_CASES - len(validated), 0))
        sizes = {}
        for case in shown(sorted({case for cases in chosen.values() for case in cases}), f"Checking {source}"):
            grid = scans.label_map(scans.files[case].label)[1]
            sizes[case] = scans.sizes(run.predicted_labels(case), grid, chosen)
        for name, cases in chosen.items():
            if cases:
                relative = {case: sizes[case][name] / usual[name].size for case in cases}
                seen = sum(run.on_training_cases or case not in run.predictions for case in cases)
                findings.append(Finding(name, source, relative, seen, usual[name]))
    return findings
