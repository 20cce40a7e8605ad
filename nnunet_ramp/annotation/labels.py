"""The structures of a dataset, and the label values that make up each."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.hierarchy import Hierarchy
from nnunet_ramp.annotation.unions import UNIONS_KEY, covered, within


@dataclass(frozen=True)
class LabelScheme:
    """Structures in the order of the network's outputs (after background, unless they are regions)."""

    values: Mapping[str, tuple[int, ...]]
    ignore: int | None = None
    unions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The parts of each union. Smaller unions come first."""

    @classmethod
    def from_dataset_json(cls, dataset_json: Mapping[str, Any]) -> Self:
        labels = dataset_json["labels"]
        values = {
            name: tuple(int(value) for value in np.atleast_1d(given))
            for name, given in labels.items()
            if name != "ignore"
        }
        values = {name: members for name, members in values.items() if any(members)}
        if all(len(members) == 1 for members in values.values()):
            values = dict(sorted(values.items(), key=lambda item: item[1]))
        unions = sorted(dataset_json.get(UNIONS_KEY, {}).items(), key=lambda item: len(item[1]))
        return cls(values, labels.get("ignore"), {name: tuple(parts) for name, parts in unions})

    @property
    def structures(self) -> tuple[str, ...]:
        return tuple(self.values)

    @property
    def has_regions(self) -> bool:
        return any(len(members) > 1 for members in self.values.values())

    @cached_property
    def outlines(self) -> dict[str, tuple[int, ...]]:
        """All that a case can be annotated for, with its label values: the structures, and then the unions."""
        joined = {name: tuple(self.values[part][0] for part in parts) for name, parts in self.unions.items()}
        return {**self.values, **joined}

    def is_complete(self, annotated: Collection[str]) -> bool:
        return all(name in annotated for name in self.values)

    def with_implied_unions(self, names: Collection[str]) -> set[str]:
        """These outlines, and each union that they make up."""
        finer = {union: within(union, self.unions).intersection(names) for union in self.unions}
        return {*names, *(union for union in finer if covered(finer[union], self.unions) == set(self.unions[union]))}

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy.of_values(self.values)

    @cached_property
    def own_values(self) -> dict[str, set[int]]:
        """The values that show each structure to be outlined. A tumour alone does not show that the liver was."""
        return {
            name: set(members).difference(*(self.values[part] for part in self.hierarchy.inside(name))) or set(members)
            for name, members in self.values.items()
        }

    def outlined_by(self, values: Collection[int]) -> tuple[str, ...]:
        """The structures that a label map with these values shows to be outlined."""
        return tuple(name for name, members in self.own_values.items() if members.intersection(values))

    def membership(self) -> NDArray[np.bool_]:
        """`[value, structure]`: whether the label value, counted from 0 for background, is part of the structure."""
        return self.outline_membership[:, : len(self.values)].copy()

    @cached_property
    def outline_membership(self) -> NDArray[np.bool_]:
        """As `membership`, with a further column for each union."""
        highest = max(max(members) for members in self.values.values())
        return np.array([[value in members for members in self.outlines.values()] for value in range(highest + 1)])

    def possible_values(self, annotated: Collection[str]) -> NDArray[np.bool_]:
        """`[stored, true]`: the values that a voxel might have under full annotation, given its stored value.

        Two values cannot be told apart when the annotated structures agree on them. So an unannotated structure may
        lie anywhere in the background, and an unannotated inner region anywhere inside its parent. The parts of a
        union may lie anywhere inside it, and nowhere else.
        """
        seen = np.packbits(self.outline_membership & [name in annotated for name in self.outlines], axis=1)
        return np.asarray((seen[:, None] == seen[None]).all(axis=2))
