"""What a teacher may say where labels leave a voxel open, and how sure it is."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from nnunet_ramp.functional.marginal import open_logits
from nnunet_ramp.functional.target import Target


def constrained(logits: Tensor, target: Target) -> Tensor:
    """The teacher's probabilities, in the layout of its outputs, among only the classes that the labels allow.

    A real label always wins: the teacher shares out the remainder among background and the unknown structures.
    """
    if target.regions:
        return torch.where(target.known, target.probabilities, logits.float().sigmoid())
    probabilities = open_logits(logits.float(), target.known).softmax(1).mul_(target.remainder)
    probabilities[:, 1:] += target.probabilities
    return probabilities


def open_voxels(target: Target) -> Tensor:
    """`(B, 1, *space)`: where the labels leave the teacher a choice."""
    is_open = ~target.known.amin(1, keepdim=True)
    is_open = is_open.expand_as(target.probabilities[:, :1]) if target.regions else is_open & (target.remainder > 0.5)
    return is_open if target.counted is None else is_open & target.counted


def completed(logits: Tensor, target: Target, confidence: float, learnt: Tensor | None = None) -> Target:
    """The target with the teacher's hard labels wherever it is at least that confident. Elsewhere it is unchanged.

    `learnt` is `(K,)`: the structures that the teacher may settle. By default it may settle all.
    """
    may = True if learnt is None else learnt.view(-1, *[1] * (logits.ndim - 2))
    if target.regions:
        probabilities = constrained(logits, target)
        sure = target.known | ((torch.maximum(probabilities, 1 - probabilities) >= confidence) & may)
        return replace(target, probabilities=((probabilities > 0.5) & sure).float(), known=sure)
    remainder = target.remainder
    best, choice = open_logits(logits.float(), target.known).softmax(1).max(1, keepdim=True)
    # A voxel that real labels fill is settled whatever the teacher thinks.
    sure = (best >= confidence) | (remainder < 1e-6)
    filled = torch.zeros_like(logits, dtype=torch.float32).scatter_(1, choice, remainder * sure)
    return replace(target, probabilities=target.probabilities + filled[:, 1:] * may, known=target.known | (sure & may))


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


def gated_squared_error(student: Tensor, teacher: Tensor, gate: Tensor) -> Tensor:
    """The squared difference, averaged over classes and the voxels in `gate` (second paper, equation 4); 0 if none."""
    return ((student - teacher).square().mean(1, keepdim=True) * gate).sum() / gate.sum().clamp_min(1)


def share_of(passed: Tensor, among: Tensor) -> Tensor:
    """The share of the voxels in `among` that passed; NaN if there are none."""
    return (passed & among).sum() / among.sum()
