"""Which cases make up a batch, and in which role."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.ingredients.context import rounded_at_random
from nnunet_ramp.recipe.settings import Recipe
from nnunet_ramp.training.data.batch import packed
from nnunet_ramp.training.data.donors import DonorPool
from nnunet_ramp.training.data.patches import PatchCutter
from nnunet_ramp.training.data.preprocessed import Case, Vector


class _Loader:
    """An endless iterator of packed batches, in the form that nnU-Net's augmenters run in workers."""

    def __init__(
        self, cutter: PatchCutter, cases: Sequence[Case], scheme: LabelScheme, foreground: Sequence[bool]
    ) -> None:
        """`foreground` says for each place in a batch whether nnU-Net would centre it on a structure."""
        self._cutter = cutter
        self._cases = cases
        self._scheme = scheme
        self._foreground = foreground
        self._threads: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_threads": None}

    def set_thread_id(self, thread_id: int) -> None:
        """Called once in each worker, after NumPy was seeded there. A forked worker would share torch's seed."""
        torch.manual_seed(np.random.randint(2**31))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        self._threads = self._threads or ThreadpoolController()
        with torch.no_grad(), self._threads.limit(limits=1):
            return self._batch(np.random.default_rng(np.random.randint(2**31, size=2)))

    def _batch(self, random: np.random.Generator) -> dict[str, Any]:
        raise NotImplementedError


class ValidationLoader(_Loader):
    """Knows only what may be scored."""

    def _batch(self, random: np.random.Generator) -> dict[str, Any]:
        cases = _drawn(self._cases, len(self._foreground), random)
        samples = [
            self._cutter.real(case, foreground, case.record.scored, with_spans=False)
            for case, foreground in zip(cases, self._foreground, strict=True)
        ]
        return packed(samples, self._scheme, len(samples))


class TrainingLoader(_Loader):
    """Puts the open samples, drawn for the teacher's sake, before the labelled and the vicinal ones."""

    def __init__(
        self,
        cutter: PatchCutter,
        cases: Sequence[Case],
        scheme: LabelScheme,
        foreground: Sequence[bool],
        recipe: Recipe,
    ) -> None:
        super().__init__(cutter, cases, scheme, foreground)
        self._recipe = recipe
        self._labelled = [case for case in cases if case.record.outlined]
        self._chances = balanced_chances(self._labelled, recipe.balance.power) if recipe.balance else None
        self._unlabelled = [case for case in cases if not case.record.outlined]
        self._weakly_labelled = [case for case in self._unlabelled if case.record.annotated or case.spans]
        self._incomplete = [case for case in cases if not scheme.is_complete(case.record.annotated)]
        self._donors = DonorPool(recipe.vicinal, self._labelled, scheme) if recipe.vicinal else None
        self.progress = torch.zeros((), dtype=torch.float64).share_memory_()
        """Set by the trainer, and read by the workers."""

    def _batch(self, random: np.random.Generator) -> dict[str, Any]:
        size, progress = len(self._foreground), float(self.progress)
        completion, vicinal = self._recipe.completion, self._recipe.vicinal
        completing = completion is not None and progress >= completion.start
        pool, share = self._open_pool(completing)
        open_count = rounded_at_random(share * size, random)
        # Shuffled, or the labelled half of a batch of two would always be the one centred on a structure.
        foreground = random.permutation(self._foreground).tolist()
        cases = _drawn(pool, open_count, random) + _drawn(self._labelled, size - open_count, random, self._chances)
        mixed = rounded_at_random(vicinal.share * size, random) if vicinal and progress < vicinal.until else 0
        samples = [
            self._cutter.vicinal(case, foreground[place], self._donors, vicinal.epsilon, random)
            if vicinal and self._donors and place >= max(open_count, size - mixed)
            else self._cutter.real(case, foreground[place], case.record.annotated)
            for place, case in enumerate(cases)
        ]
        # From the first step, since a worker's batch may be used some steps later.
        if size == 1 and completion and completion.mixing:
            (lender,) = _drawn(pool if random.random() < share else self._labelled, 1, random)
            samples.append(self._cutter.real(lender, foreground[0], lender.record.annotated))
        return packed(samples, self._scheme, size, open_count)

    def _open_pool(self, completing: bool) -> tuple[Sequence[Case], float]:
        """The cases for the open samples, and their share of a batch, which is capped however many there are."""
        limit = 1 - self._recipe.teacher.labelled_share if self._recipe.teacher else 0.5
        if self._recipe.consistency:
            return self._incomplete or self._cases, limit
        # Until a teacher fills them in, only their weak labels make cases without masks worth a place.
        pool = self._unlabelled if completing else self._weakly_labelled
        return pool, min(limit, len(pool) / (len(pool) + len(self._labelled)))


def balanced_chances(cases: Sequence[Case], power: float) -> Vector | None:
    """Each case's chance, in proportion to n^-power, where n cases outline its rarest structure. None if all equal."""
    counts = Counter(name for case in cases for name in case.record.outlined)
    weights = np.array([min(counts[name] for name in case.record.outlined) for case in cases], float) ** -power
    return weights / weights.sum() if len(set(weights)) > 1 else None


def _drawn(cases: Sequence[Case], count: int, random: np.random.Generator, chances: Vector | None = None) -> list[Case]:
    return [cases[index] for index in random.choice(len(cases), count, p=chances)] if count else []
