"""nnU-Net's cross-entropy and Dice over what is known: the marginal loss of Shi et al. 2021."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nnunet_ramp.functional.target import Target
from nnunet_ramp.functional.voxel_sums import voxel_sums

_SMOOTH = 1e-5
_LEAST_DICE = 1e-20
_MEMORY = 0.95


@dataclass(frozen=True)
class DeepMarginalLoss:
    """Cross-entropy minus soft Dice on each output, in float32. With everything known, it is nnU-Net's loss.

        CE = -log sum_{c allowed} p_c

    For regions it is the binary cross-entropy of each region where that is known. Dice is averaged over the
    structures that are known somewhere. A target in which nothing is known gives 0, and no gradient.
    """

    weights: Sequence[float]
    """Of the outputs of deep supervision, from the finest."""
    batch_dice: bool = False
    sums_regions: bool = False
    """With an ignore label, nnU-Net sums the cross-entropy over the regions where it otherwise averages."""
    rescue_weight: float = 0.0
    rescue_below: float = 1.0
    """The first target adds that weight times the mean `shortfall` from this Dice, over the lost structures in view."""
    over_ranks: Callable[[Tensor], Tensor] = lambda values: values
    """Sums over DDP's ranks, so that each mean is that of the whole batch."""

    def __call__(
        self,
        outputs: Sequence[Tensor],
        targets: Sequence[Target],
        record: Tensor | None = None,
        rescuing: Tensor | bool = True,
    ) -> Tensor:
        """One loss per target. It updates the student's `running_counts`. Without them, all count as lost.

        `rescuing` switches the rescue. As a tensor, it can change without the loss being compiled again.
        """
        weights, per_voxel, per_structure = [], [], []
        for weight, logits in zip(self.weights, outputs, strict=True):
            if weight:
                scaled = [target.downsampled(logits.shape[2:]) for target in targets]
                errors, sums = voxel_sums(logits, scaled)
                averaged = logits.shape[1] if targets[0].book.regions and not self.sums_regions else 1
                weights.append(weight)
                per_voxel.append(torch.stack([errors / averaged, torch.stack([_informative(one) for one in scaled])]))
                per_structure.append(sums)
        # Exchanges between ranks stay outside the loop: `torch.compile` cannot resume inside one.
        sums = torch.stack(per_structure)
        lost = torch.ones_like(sums[0, 0, 0, 0])
        if record is not None:
            overlap, predicted_size, true_size, _ = self.over_ranks(sums[0, 0].detach().sum(1))
            counts = torch.stack([overlap, predicted_size - overlap, true_size - overlap])
            record.copy_(running_counts(record, counts, true_size > 0.5))
            lost = (dice_of(record) < self.rescue_below).float()
        if self.batch_dice:
            terms = self._dice_terms(self.over_ranks(sums.sum(3, keepdim=True)), lost)
        else:
            terms = self.over_ranks(self._dice_terms(sums, lost))
        dice, scored, missing, in_view = terms
        errors, voxels = self.over_ranks(torch.stack(per_voxel, 1))
        losses = errors / voxels.clamp_min(1) - dice / scored.clamp_min(1)
        if self.rescue_weight:
            rescue = self.rescue_weight * rescuing * missing[:, :1] / in_view[:, :1].clamp_min(1)
            losses = torch.cat([losses[:, :1] + rescue, losses[:, 1:]], 1)
        return torch.stack([weight * loss for weight, loss in zip(weights, losses, strict=True)]).sum(0)

    def _dice_terms(self, sums: Tensor, lost: Tensor) -> Tensor:
        """`(4, outputs, targets)`: summed Dice and its count, and the summed shortfall and its count."""
        overlap, predicted_size, true_size, known = sums.unbind(2)
        scored, in_view = known > 0, true_size > 0.5
        sizes = predicted_size + true_size + _SMOOTH
        dice = (2 * overlap + _SMOOTH) / sizes
        missing = lost * shortfall(2 * overlap / sizes, self.rescue_below)
        return torch.stack([dice * scored, scored.float(), missing * in_view, in_view.float()]).sum((3, 4))


def running_counts(record: Tensor, counts: Tensor, told: Tensor) -> Tensor:
    """`(3, K)`: fading sums of each structure's true positives, false positives and false negatives.

    Only those that the batch has `told` something about change, so a rare structure keeps its record.
    """
    return torch.where(told, record * _MEMORY + counts, record)


def dice_of(counts: Tensor) -> Tensor:
    hits, false_alarms, misses = counts
    return 2 * hits / (2 * hits + false_alarms + misses).clamp_min(1e-6)


def shortfall(dice: Tensor, enough: float) -> Tensor:
    """-log(r) + r - 1, where r = min(dice / enough, 1). It and its slope are 0 from `enough` on.

    The gradient of Dice itself is proportional to a structure's probability, so it cannot bring back one that has
    collapsed. The logarithm divides that out: the pull on a lost structure is the same however small it is.
    """
    ratio = (dice / enough).clamp(_LEAST_DICE, 1)
    return ratio - 1 - ratio.log()


def _informative(target: Target) -> Tensor:
    """How many voxels rule out some class. The others stay out of the mean, so unlabelled samples do not dilute it."""
    return target.looked_up(~target.book.allowed.all(1, keepdim=True)).sum().float()
