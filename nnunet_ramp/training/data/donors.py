"""Choosing the cases that a vicinal example is mixed from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.unions import covered
from nnunet_ramp.recipe.settings import Vicinal
from nnunet_ramp.training.data.preprocessed import Case, Span, Vector


@dataclass(frozen=True)
class Donor:
    case: Case
    structures: tuple[str, ...]


class DonorPool:
    def __init__(self, settings: Vicinal, cases: Sequence[Case], scheme: LabelScheme) -> None:
        self._settings = settings
        self._structures = structures = scheme.structures
        self._unions = scheme.unions
        self._annotating = {name: [case for case in cases if name in case.record.outlined] for name in scheme.outlines}
        self._holding = {name: [case for case in cases if name in case.locations] for name in structures}

    def draw(self, base: Case, start: Vector, stop: Vector, random: np.random.Generator) -> list[Donor]:
        """The base case and the others, for the patch between two relative corners.

        A case supplies every structure that it annotates and that is still missing, and a union if all its parts are.
        A structure that is left without a case is not annotated in the example. Under weak labels (RAMP+), the base
        case also supplies, with an empty mask, what is known to be absent from the patch.
        """
        own = list(base.record.outlined)
        if self._settings.weak_labels:
            own = list(base.record.annotated)
            # The voxels of a union may hold the value of an absent part, and would be taught as that.
            spans = {name: span for name, span in base.spans.items() if name not in covered(own, self._unions)}
            own += [name for name, span in spans.items() if not _overlaps(span, start, stop)]
        donors = [Donor(base, tuple(own))]
        missing = [self._structures[index] for index in random.permutation(len(self._structures))]
        taken = covered(own, self._unions)
        missing = [name for name in missing if name not in taken]
        while missing and len(donors) < self._settings.max_cases:
            unions = [name for name, parts in self._unions.items() if set(parts) <= set(missing)]
            wanted = missing.pop()
            around = [name for name in unions if wanted in self._unions[name]]
            candidates = [case for name in (wanted, *around) for case in self._annotating[name]]
            if self._known_present(wanted, base):
                candidates = [case for case in self._holding[wanted] if self._suits(case, wanted, base, start, stop)]
            if candidates:
                case = candidates[random.integers(len(candidates))]
                supplied = [
                    name
                    for name in (wanted, *missing, *unions)
                    if name in case.record.outlined and self._suits(case, name, base, start, stop)
                ]
                donors.append(Donor(case, tuple(supplied)))
                taken = covered(supplied, self._unions)
                missing = [name for name in missing if name not in taken]
        return donors

    def draw_weights(self, random: np.random.Generator) -> Vector:
        """w ~ Dirichlet(alpha), indexed by label value."""
        count, alpha = len(self._structures), self._settings.alpha
        weights = np.full(count, 1 / count) if np.isinf(alpha) else random.dirichlet(np.full(count, alpha))
        return np.concatenate([[0], weights])

    def _known_present(self, name: str, base: Case) -> bool:
        return self._settings.weak_labels and bool(base.record.presence.get(name))

    def _suits(self, case: Case, name: str, base: Case, start: Vector, stop: Vector) -> bool:
        """A structure that the base case is known to hold needs a case that holds it too, in these slices if known."""
        if not self._known_present(name, base):
            return True
        if (location := case.locations.get(name)) is None:
            return False
        if (span := base.spans.get(name)) is None:
            return True
        return _overlaps(Span(span.axis, location.start[span.axis], location.stop[span.axis]), start, stop)


def _overlaps(span: Span, start: Vector, stop: Vector) -> bool:
    # The margin keeps rounding from joining slices that only touch.
    return bool(min(span.stop, stop[span.axis]) - max(span.start, start[span.axis]) > 1e-9)
