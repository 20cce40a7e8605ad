"""Masks painted into one label map, where they may overlap."""

from collections.abc import Sequence

import numpy as np

from nnunet_ramp.annotation.unions import within
from nnunet_ramp.conversion.sources.schema import Sources
from nnunet_ramp.imaging.mask_placement import Patch


class Canvas:
    """The smaller of two structures wins, and an inner region wins over those around it."""

    def __init__(self, shape: Sequence[int], config: Sources) -> None:
        self.labels = np.zeros(shape, np.uint8)
        self.overlaps: dict[tuple[str, str], tuple[int, float]] = {}
        """By winner and loser: the voxels in common, and their share of the winner."""
        self._config = config
        self._sizes: dict[str, int] = {}
        self._names = dict(enumerate(config.structures, 1))

    def absorb(self, outer: str, patch: Patch) -> None:
        """Add the voxels to an outer region, where no structure has them."""
        area = self.labels[patch.box]
        area[patch.voxels & (area == 0)] = self._config.value(outer)
        self._sizes.setdefault(outer, int(np.count_nonzero(patch.voxels)))

    def paint(self, structure: str, patch: Patch, stand_in: str | None = None) -> None:
        """Outer regions must be painted first. A union comes after its parts, and takes the value of its `stand_in`."""
        config, area = self._config, self.labels[patch.box]
        size = self._sizes[structure] = int(np.count_nonzero(patch.voxels))
        under = sum(np.bincount(plane[mask], minlength=256) for plane, mask in zip(area, patch.voxels, strict=True))
        result = np.full(256, config.value(stand_in or structure), np.uint8)
        self._names[int(result[0])] = structure
        parts = within(structure, config.unions) if stand_in else ()
        for value in np.flatnonzero(under).tolist():
            if value == 0 or structure in config.inside(other := self._names[value]):
                continue
            if other in parts:
                result[value] = value
                continue
            wins = size < self._sizes[other]
            winner, loser = (structure, other) if wins else (other, structure)
            common = int(np.asarray(under)[value])
            self.overlaps[winner, loser] = (common, common / self._sizes[winner])
            if not wins:
                result[value] = value
        for plane, mask in zip(area, patch.voxels, strict=True):
            plane[mask] = result[plane[mask]]
