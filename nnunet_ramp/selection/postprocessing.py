"""Choosing nnU-Net's largest-component steps without harming what the annotations cannot see."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.postprocessing.remove_connected_components import (
    remove_all_but_largest_component_from_segmentation as keep_largest,
)

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import CaseRecord
from nnunet_ramp.errors import some_of
from nnunet_ramp.evaluation.nnunet_summary import mean_of
from nnunet_ramp.evaluation.references import References
from nnunet_ramp.evaluation.scoring import Counts, overlaps_of, score_cases
from nnunet_ramp.storage.dataset.reader import CaseReader, Labels

FOREGROUND = "all structures together"


@dataclass(frozen=True)
class Step:
    """Keep the largest connected component of `values`, and give the others the value `replacement`."""

    name: str
    values: tuple[int, ...]
    replacement: int = 0

    @property
    def arguments(self) -> dict[str, Any]:
        """For nnU-Net's own function, so that the steps run without this package."""
        return {"labels_or_regions": list(self.values), "background_label": self.replacement}

    def touched(self, scheme: LabelScheme) -> set[str]:
        """The structures whose masks this can change."""
        return {
            name
            for name, members in scheme.values.items()
            if any((value in members) != (self.replacement in members) for value in self.values)
        }


@dataclass(frozen=True)
class Decision:
    step: Step
    adopted: bool
    reason: str


def apply_steps(steps: Iterable[Step], labels: Labels) -> Labels:
    for step in steps:
        labels = keep_largest(labels, **step.arguments)
    return labels


def candidate_steps(dataset_json: Mapping[str, Any]) -> list[Step]:
    """nnU-Net's, in its order. But an inner region's stray parts go back to its parent, not to background."""
    scheme = LabelScheme.from_dataset_json(dataset_json)
    order = dataset_json["regions_class_order"] if scheme.has_regions else [each[0] for each in scheme.values.values()]
    written = dict(zip(scheme.structures, map(int, order), strict=True))
    steps = []
    for name, members in scheme.values.items():
        parent = next((outer for outer in scheme.hierarchy.around(name) if written[outer] not in members), None)
        steps.append(Step(name, members, 0 if parent is None else written[parent]))
    everything = tuple(sorted({value for step in steps for value in step.values}))
    if any(set(step.values) == set(everything) for step in steps):
        return steps
    return [Step(FOREGROUND, everything), *steps]


def mean_dice(counts: Counts, structures: Iterable[str]) -> dict[str, float]:
    return {name: mean_of(found[name].dice for found in counts.values() if name in found) for name in structures}


def validated_structures(counts: Counts) -> set[str]:
    """Those that some reference holds. Cases that lack a structure cannot show that it was lost."""
    return {name for found in counts.values() for name, overlap in found.items() if overlap.reference}


def choose_steps(
    reader: CaseReader,
    predictions: Mapping[str, Path],
    references: References,
    counts: Counts,
    dataset_json: Mapping[str, Any],
) -> list[Decision]:
    """Adopt a step if it raises one structure's Dice and lowers none, and the annotations can show what it removes."""
    scheme, validated = reader.scheme, validated_structures(counts)
    steps, decisions = candidate_steps(dataset_json), {}
    for step in steps:
        if reason := _blind_spot(step, scheme, validated, references.records):
            decisions[step] = Decision(step, False, reason)
    dice, adopted = mean_dice(counts, scheme.structures), list[Step]()
    for together in _independent_groups([step for step in steps if step not in decisions], scheme):
        trial = partial(apply_steps, [*adopted, *together])
        tried = score_cases(reader, predictions, references, overlaps_of, trial, "Trying postprocessing")
        after = mean_dice(tried, scheme.structures)
        for step in together:
            touched = [name for name in scheme.structures if name in step.touched(scheme)]
            worse = [name for name in touched if after[name] < dice[name]]
            shown = worse or [name for name in touched if after[name] > dice[name]]
            changes = some_of(f"{name} {dice[name]:.4f} to {after[name]:.4f}" for name in shown)
            decisions[step] = Decision(step, bool(shown) and not worse, f"Dice of {changes}" if shown else "no gain")
            if decisions[step].adopted:
                adopted.append(step)
                dice |= {name: after[name] for name in touched}
    return [decisions[step] for step in steps]


def _blind_spot(step: Step, scheme: LabelScheme, validated: set[str], records: Mapping[str, CaseRecord]) -> str | None:
    if unseen := [name for name in scheme.structures if name in step.touched(scheme) - validated]:
        return f"no validation case holds {some_of(unseen)}, so harm to it would go unseen"
    # A model may predict only each source's own structure. This step then looks harmless, until a scan gets several.
    if step.name == FOREGROUND and not all(scheme.is_complete(record.scored) for record in records.values()):
        return "partly annotated cases cannot show that the structures touch"
    return None


def _independent_groups(steps: Sequence[Step], scheme: LabelScheme) -> list[list[Step]]:
    """Runs of steps on separate structures, which one pass over the cases can try at once."""
    groups: list[list[Step]] = []
    for step in steps:
        if groups and not any(
            step.touched(scheme) & other.touched(scheme) or np.isin(step.values, other.values).any()
            for other in groups[-1]
        ):
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups
