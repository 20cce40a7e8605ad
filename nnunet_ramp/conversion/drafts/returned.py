"""Which of a case's outlines are a person's, and which are drafts that nobody has changed."""

from collections.abc import Callable, Collection
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import SliceRange
from nnunet_ramp.annotation.unions import covered
from nnunet_ramp.conversion.drafts.folder import read_returned
from nnunet_ramp.conversion.drafts.records import is_unchanged
from nnunet_ramp.conversion.sources.schema import Sources
from nnunet_ramp.conversion.sources.source_case import SourceCase
from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import Header
from nnunet_ramp.imaging.image_files import Image
from nnunet_ramp.imaging.mask_placement import Patch

Drawn = tuple[Patch | None, bool]
"""A structure's voxels, and whether no part of it is empty or missing."""


class CaseDrafts:
    """The source's own outline comes before a corrected draft, and that before an untouched one."""

    def __init__(self, case: SourceCase, scan: Header, config: Sources, notes: set[str]) -> None:
        self._case, self._config, self._notes = case, config, notes
        self._written = case.records.for_scan(case.images, config.channels, scan.grid)
        self._returned: dict[str, list[tuple[Image, Patch | None]]] = {}
        self._untouched: dict[str, Patch] = {}
        self.model_labelled = set(case.model_labelled)
        if case.drafts and not self._written.drafts:
            raise RampError(
                f"{case.drafts[0]} lies among the drafts, but there is no record of a draft for the scan of "
                f"{case.name}, so a correction cannot be told from a model's outline. Restore the scan or "
                f"{case.records.folders[0]}, or move the file away."
            )
        for file in case.drafts:
            for name, patch in read_returned(file, config.structures, scan, notes):
                self._returned.setdefault(name, []).append((file, patch))

    def by_a_person(self, name: str, drawn: Drawn | None) -> Drawn | None:
        """The outline to take in place of `drawn`, which is the source's. An untouched draft waits for `fill`."""
        if not self._written.drafts:
            return drawn
        if drawn is not None:
            if drawn[0] and name in self.model_labelled:
                self._untouched[name], drawn = drawn[0], None
            elif self._is_untouched(name, self._case.file_of(name), drawn[0]):
                drawn = None
        corrected = self._correction(name)
        if (
            drawn is not None
            and name not in self.model_labelled
            and (drawn[1] or self._case.outlines[name].empty != "unknown")
        ):
            if corrected and not is_unchanged(corrected[0], drawn[0], self._written.grid):
                self._notes.add(f"Corrected drafts of {name} that the source has an outline for, left out")
            return drawn
        if corrected:
            self._notes.add(f"Corrected drafts of {name}, taken as real labels")
            self.model_labelled.discard(name)
        return corrected or drawn

    def fill(
        self,
        labels: NDArray[np.uint8],
        annotated: Collection[str],
        scheme: LabelScheme,
        scaled: Callable[[Patch], Patch],
    ) -> list[str]:
        """Paint the untouched drafts wherever they change no other outline. Returns all that is annotated then."""
        membership, known = scheme.membership(), list(annotated)
        for name in scheme.structures:
            if name in covered(known, scheme.unions) or name not in self._untouched or not self._fits_weak_label(name):
                continue
            patch, value, free = scaled(self._untouched[name]), self._config.value(name), np.zeros(256, bool)
            free[: len(membership)] = scheme.possible_values(known)[:, value] & (membership <= membership[value]).all(1)
            area = labels[patch.box]
            if (taken := patch.voxels & free[area]).any():
                area[taken] = value
                known.append(name)
                self.model_labelled.add(name)
                self._notes.add(f"Drafts of {name} that nobody changed by more than a voxel, kept as model-labelled")
        for name in self._untouched.keys() - known:
            self._notes.add(f"Untouched drafts of {name} that give way to a union or to other labels, left out")
        return [name for name in scheme.outlines if name in known]

    def _correction(self, name: str) -> Drawn | None:
        was_drafted = any(draft.structure == name for draft in self._written.drafts)
        changed = [
            (file, patch)
            for file, patch in self._returned.get(name, ())
            if not self._is_untouched(name, file, patch) and (patch or was_drafted)
        ]
        for (one, first), (other, second) in combinations(changed, 2):
            if not is_unchanged(first, second, self._written.grid):
                raise RampError(f"{one} and {other} hold different corrections of {name}. Remove one of them.")
        return (changed[0][1], changed[0][1] is not None) if changed else None

    def _is_untouched(self, name: str, file: Image, patch: Patch | None) -> bool:
        matching, hierarchy = self._written.matching(patch), self._config.hierarchy
        # An outer region's draft may hold no more than the inner one that a person drew.
        related = self._config.unions.get(name) or [*hierarchy.inside(name), *hierarchy.around(name)]
        strangers = matching.difference([name], related)
        if patch and strangers and name not in matching:
            raise RampError(
                f"{file} is read as {name}, but holds the model's draft of {min(strangers)}. Put it back into the "
                "drafts folder, under its own name."
            )
        if name in matching and patch:
            self._untouched[name] = patch
        elif name in matching:
            self._notes.add(f"Empty drafts of {name} that nobody changed, left unlabelled")
        return name in matching

    def _fits_weak_label(self, name: str) -> bool:
        label, box = self._case.weak.get(name), self._untouched[name].box
        return (
            not isinstance(label, SliceRange)
            or label.start <= box[label.axis].start < box[label.axis].stop <= label.stop
        )
