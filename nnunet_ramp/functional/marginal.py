"""nnU-Net's cross-entropy and Dice over what is known: the marginal loss of Shi et al. 2021."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad
from torch.utils.checkpoint import checkpoint

from nnunet_ramp.functional.target import Target

_SMOOTH = 1e-5


def open_logits(logits: Tensor, known: Tensor) -> Tensor:
    """The logits of background and of the structures that are not known, with the others out of any softmax's reach."""
    return logits.add(pad(known, (0, 0) * (known.ndim - 2) + (1, 0), value=False), alpha=-1e9)


@dataclass(frozen=True)
class DeepMarginalLoss:
    """Cross-entropy minus soft Dice on each output, in float32. With everything known, it is nnU-Net's loss.

        CE = -sum_{k known} y_k log p_k - (1 - sum_k y_k) log(p_0 + sum_{k not known} p_k)

    For regions it is the binary cross-entropy of each region where that is known. Dice is averaged over the
    structures that are known somewhere. A target in which nothing is known gives 0, and no gradient.
    """

    weights: Sequence[float]
    """Of the outputs of deep supervision, from the finest."""
    pool: Callable[[Tensor], Tensor] | None = None
    """For batch Dice, sums a `(3 statistics + 1 flag, B, ...)` tensor over the batch. None scores each sample."""

    def __call__(self, outputs: Sequence[Tensor], target: Target, recompute: bool = False) -> Tensor:
        """With `recompute`, no per-voxel result is kept for the backward pass.

        With many structures, those of two losses on one output would take a large part of a GPU.
        """
        weights, cross_entropies, per_output = [], [], []
        for weight, logits in zip(self.weights, outputs, strict=True):
            if weight:
                over_voxels = _recomputed_over_voxels if recompute else _over_voxels
                cross_entropy, sums = over_voxels(logits, target.downsampled(logits.shape[2:]))
                weights.append(weight)
                cross_entropies.append(cross_entropy)
                per_output.append(sums)
        # Pooled outside the loop: `torch.compile` cannot resume inside one after an exchange between ranks.
        sums = torch.stack(per_output, -1)
        overlap, predicted_size, true_size, is_known = sums if self.pool is None else self.pool(sums)
        dice = ((2 * overlap + _SMOOTH) / (predicted_size + true_size + _SMOOTH)).flatten(0, -2)
        scored = (is_known > 0).flatten(0, -2)
        losses = torch.stack(cross_entropies) - (dice * scored).sum(0) / scored.sum(0).clamp_min(1)
        return torch.stack([weight * loss for weight, loss in zip(weights, losses, strict=True)]).sum()


def _recomputed_over_voxels(logits: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    return checkpoint(lambda each: _over_voxels(each, target), logits, use_reentrant=False, preserve_rng_state=False)


def _over_voxels(logits: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    """The cross-entropy, and the sums that Dice needs."""
    logits = logits.float()
    supervised = target.supervised
    if target.regions:
        predicted = logits.sigmoid()
        errors = binary_cross_entropy_with_logits(logits, target.probabilities, reduction="none")
        # With an ignore label, nnU-Net sums over the regions where it otherwise averages.
        errors = (errors * supervised).sum(1, keepdim=True) / (logits.shape[1] if target.counted is None else 1)
    else:
        log_probabilities = logits.log_softmax(1)
        predicted = logits.softmax(1)[:, 1:]
        # A log-sum-exp over the open classes, in a form that needs one fused kernel.
        log_remainder = log_probabilities[:, :1] - open_logits(logits, target.known).log_softmax(1)[:, :1]
        errors = -(target.probabilities * log_probabilities[:, 1:]).sum(1, keepdim=True)
        errors = errors - target.remainder * log_remainder
    # Voxels with nothing known stay out of the mean, so that unlabelled samples do not dilute it.
    informative = supervised.amax(1, keepdim=True).expand_as(errors)
    cross_entropy = (errors * informative).sum() / informative.sum().clamp_min(1)
    space = tuple(range(2, predicted.ndim))
    truth = target.probabilities if target.counted is None else target.probabilities * target.counted
    sums = [(predicted * truth).sum(space), (predicted * supervised).sum(space), truth.sum(space)]
    return cross_entropy, torch.stack([*sums, supervised.flatten(2).amax(2).float()])


def overlap_counts(logits: Tensor, target: Target) -> Tensor:
    """`(3, K)`: the true positives, false positives and false negatives of a hard prediction, where it is known."""
    if target.regions:
        predicted = logits > 0
    else:
        structures = torch.arange(1, logits.shape[1], device=logits.device).view(-1, *[1] * (logits.ndim - 2))
        predicted = logits.max(1, keepdim=True).indices == structures
    predicted = predicted & target.supervised
    truth = (target.probabilities > 0.5) & target.supervised
    axes = (0, *range(2, logits.ndim))
    return torch.stack([mask.sum(axes) for mask in (predicted & truth, predicted & ~truth, ~predicted & truth)])
