"""A case's missing structures, from a model's probabilities and within what its labels allow."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import CaseRecord, SliceRange
from nnunet_ramp.prediction.predictor import Piece
from nnunet_ramp.storage.dataset.reader import Labels


@dataclass(frozen=True)
class OpenLabels:
    """A case's given labels, and the values that each voxel may still take."""

    given: Labels
    record: CaseRecord
    scheme: LabelScheme
    regions_class_order: Sequence[int] = ()

    @cached_property
    def missing(self) -> list[str]:
        return [name for name in self.scheme.structures if name not in self.record.annotated]

    @cached_property
    def _changes(self) -> NDArray[np.bool_]:
        """`[given, new]`: whether the new value changes no annotated structure and takes no given voxel away.

        Voxels with the ignore label stay as they are: filling them would mix a model's labels into given structures.
        """
        membership = self.scheme.membership()
        size = len(membership)
        changes = np.zeros((max(size, (self.scheme.ignore or 0) + 1), size), bool)
        keeps_given = (membership[:, None] <= membership[None]).all(axis=2) | (not self.scheme.has_regions)
        changes[:size] = self.scheme.possible_values(self.record.annotated) & keeps_given
        return changes

    def allows(self, value: int, box: Sequence[slice]) -> NDArray[np.bool_]:
        """Where in the box the given labels and the slice ranges allow `value`."""
        given = self.given[tuple(box)]
        allowed = self._changes[:, value][given]
        for name, label in self.record.presence.items():
            if isinstance(label, SliceRange) and name in self.missing and value in self.scheme.values[name]:
                numbers = np.arange(self.given.shape[label.axis])[box[label.axis]]
                np.moveaxis(allowed, label.axis, 0)[(numbers < label.start) | (numbers >= label.stop)] = False
        return np.asarray(allowed if value in self._open_values else allowed | (given == value))

    def decide(self, piece: Piece) -> tuple[Labels, Piece]:
        """The labels of the piece's box, and the model's probabilities once the given labels are known."""
        return self._paint_regions(piece) if self.scheme.has_regions else self._choose_likeliest(piece)

    def accept(self, filled: Labels, changed: Labels) -> Labels:
        """`filled`, with those of the changes that the given labels allow."""
        accepted = filled.copy()
        for value in np.unique(changed[changed != filled]).tolist():
            accepted[(changed == value) & self.allows(value, [slice(None)] * 3)] = value
        return accepted

    def settled(self, filled: Labels, spacing: Sequence[float]) -> tuple[Labels, list[str]]:
        """Voxels of a union in which the model gave none of its parts a chance take the nearest part.

        Also returns the parts of each union in which it found none at all. That one keeps its stand-in.
        """
        guessed: list[str] = []
        for value, box in enumerate(ndimage.find_objects(self.given, len(self.scheme.values)), 1):
            if box is None or value not in self._open_values:
                continue
            area, inside = filled[box], self.given[box] == value
            holes, found = inside & (area == 0), inside & (area > 0)
            if not found.any():
                area[holes] = value
                guessed += [self.scheme.structures[part - 1] for part in np.flatnonzero(self._changes[value])]
            elif holes.any():
                nearest = ndimage.distance_transform_edt(~found, spacing, return_distances=False, return_indices=True)
                area[holes] = area[tuple(nearest[:, holes])]
            allowed = {part: self.allows(part, box) for part in np.flatnonzero(self._changes[value]).tolist()}
            beyond_range = holes & ~np.any([(area == part) & where for part, where in allowed.items()], axis=0)
            for part, where in allowed.items():
                area[beyond_range & where] = part
        return filled, guessed

    @cached_property
    def _open_values(self) -> list[int]:
        """Without regions, those of the missing structures. The given labels hold one only as a union's stand-in."""
        return [] if self.scheme.has_regions else [self.scheme.values[name][0] for name in self.missing]

    def _choose_likeliest(self, piece: Piece) -> tuple[Labels, Piece]:
        in_union = np.isin(given := self.given[piece.box], self._open_values)
        filled = given * ~in_union
        beliefs, highest = np.zeros_like(piece.probabilities), piece.probabilities[0] * ~in_union
        beliefs[0] = highest + np.finfo(np.float32).tiny
        for row, value in enumerate(piece.outputs.tolist()):
            if value in self._open_values:
                beliefs[row] = piece.probabilities[row] * self.allows(value, piece.box)
                wins = beliefs[row] > highest
                filled[wins], highest[wins] = value, beliefs[row][wins]
        return filled, Piece(piece.box, piece.outputs, beliefs / beliefs.sum(axis=0))

    def _paint_regions(self, piece: Piece) -> tuple[Labels, Piece]:
        """In order and from a half, as nnU-Net does."""
        given = self.given[piece.box]
        filled, beliefs = given.copy(), np.zeros_like(piece.probabilities)
        for row, output in enumerate(piece.outputs.tolist()):
            if (name := self.scheme.structures[output]) in self.missing:
                members, value = self.scheme.values[name], self.regions_class_order[output]
                filled[(piece.probabilities[row] > 0.5) & self.allows(value, piece.box)] = value
                allowed = np.logical_or.reduce([self.allows(member, piece.box) for member in members])
                beliefs[row] = np.where(np.isin(given, members, kind="sort"), 1, piece.probabilities[row] * allowed)
        return filled, Piece(piece.box, piece.outputs, beliefs)
