"""What a teacher may say where labels leave a voxel open, and how sure it is."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from nnunet_ramp.functional.target import Target
from nnunet_ramp.functional.voxel_runs import rows_of, softmax_of, voxel_runs


def constrained(logits: Tensor, target: Target) -> Tensor:
    """The teacher's probabilities, in the layout of its outputs, among only the classes that the labels allow."""
    if target.book.regions:
        return torch.where(target.known, target.probabilities, logits.float().sigmoid())
    return target.blended((logits.float() + target.looked_up(target.book.barrier)).softmax(1))


def open_voxels(target: Target) -> Tensor:
    """`(B, 1, *space)`: where the labels leave the teacher a choice."""
    has_choice = target.looked_up(target.book.allowed.sum(1, keepdim=True) > 1)
    return has_choice & target.counted & (target.remainder > 0.5)


def completed(logits: Tensor, target: Target, confidence: float, learnt: Tensor | None = None) -> Target:
    """The target, narrowed to the teacher's choice wherever it is at least that confident. A real label always wins.

    `learnt` is `(K,)`: the structures that the teacher may settle, by default all. Classes that differ only in the
    others stay allowed together. So "background" from a teacher means "none of the structures that I have learnt".
    """
    book = target.book
    learnt = torch.ones_like(book.known[0]) if learnt is None else learnt
    seen = book.membership * learnt
    alike = seen @ (1 - seen).T + (1 - seen) @ seen.T == 0
    # Two more blocks of codes: each old one where the teacher finds nothing, and then each class that it may find.
    settled = book.allowed.sum(1, keepdim=True) == 1
    nothing_found = book.allowed & (alike[0] | settled)
    allowed = torch.cat([book.allowed, nothing_found, alike])
    known = torch.cat([book.known, book.known | learnt, learnt.expand(len(alike), -1)])
    if book.regions:
        # A region's own sigmoid learns only where it is known, so all that follows from the classes must count.
        known = (allowed.float() @ book.membership) * (allowed.float() @ (1 - book.membership)) == 0
    count = len(book.allowed)
    old = torch.arange(count, device=logits.device, dtype=target.codes.dtype)[:, None]
    found = 2 * count + torch.arange(len(alike), device=logits.device, dtype=target.codes.dtype)
    obeys_labels = (~book.allowed).float() @ alike.float() == 0
    by_code_and_choice = torch.where(alike[0] | settled, count + old, torch.where(obeys_labels, found, old))

    best, choice = _best_allowed(logits, target)
    # A voxel that soft labels fill is settled whatever the teacher thinks.
    sure = ((best >= confidence) | (target.remainder < 1e-6)) & target.counted
    choice = torch.where(target.remainder < 1e-6, 0, choice)
    narrowed = by_code_and_choice.take(target.codes * len(alike) + choice)
    codes = torch.where(sure, narrowed, target.codes)
    return replace(target, codes=codes, book=replace(book, allowed=allowed, known=known))


def _best_allowed(logits: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    """`(B, 1, *space)` each: the probability of the likeliest class among the allowed ones, and that class."""
    book, codes, barrier = target.book, target.codes.flatten(1), target.book.barrier
    best, choice = [], []
    for run, values in voxel_runs(logits):
        # Under independent sigmoids, the log-odds of a combination of regions is the sum of theirs.
        per_class = book.membership @ values if book.regions else values
        likeliest = softmax_of(rows_of(barrier, codes[:, run]).add_(per_class)).max(1)
        best.append(likeliest.values)
        choice.append(likeliest.indices)
    return torch.cat(best, 1).view(target.codes.shape), torch.cat(choice, 1).view(target.codes.shape)


def uncertainty(probabilities: Tensor, regions: bool) -> Tensor:
    """`(B, 1, *space)`: the entropy in nats (second paper, equation 3); for regions, that of the least certain one."""
    probabilities = probabilities.clamp(0, 1)
    if regions:
        return (torch.special.entr(probabilities) + torch.special.entr(1 - probabilities)).amax(1, keepdim=True)
    return torch.special.entr(probabilities).sum(1, keepdim=True)


def ramp_up(progress: float) -> float:
    """UA-MT's schedule, exp(-5 (1 - p)^2)."""
    return math.exp(-5 * (1 - progress) ** 2)


def uncertainty_limit(progress: float) -> float:
    """H. It ends at ln 2 for any number of classes, since at ln C a tie between two of them would always pass."""
    return (0.75 + 0.25 * ramp_up(progress)) * math.log(2)


def squared_error(student: Tensor, teacher: Tensor) -> Tensor:
    """`(B, 1, *space)`: the squared difference, averaged over classes (second paper, equation 4)."""
    return (student - teacher).square().mean(1, keepdim=True)


def share_of(passed: Tensor, among: Tensor) -> Tensor:
    """The share of the voxels in `among` that passed; NaN if there are none."""
    return (passed & among).sum() / among.sum()
