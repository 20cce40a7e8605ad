"""nnU-Net's cross-entropy and Dice over what is known: the marginal loss of Shi et al. 2021."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nnunet_ramp.functional.target import Target
from nnunet_ramp.functional.voxel_sums import voxel_sums

_SMOOTH = 1e-5
_LEAST_DICE = 1e-20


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
    """The first target adds that weight times the mean `shortfall` from this Dice, over the structures in view."""
    over_ranks: Callable[[Tensor], Tensor] = lambda values: values
    """Sums over DDP's ranks, so that each mean is that of the whole batch."""

    def __call__(self, outputs: Sequence[Tensor], targets: Sequence[Target]) -> Tensor:
        """One loss per target."""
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
        if self.batch_dice:
            terms = self._dice_terms(self.over_ranks(sums.sum(3, keepdim=True)))
        else:
            terms = self.over_ranks(self._dice_terms(sums))
        dice, scored, missing, in_view = terms
        errors, voxels = self.over_ranks(torch.stack(per_voxel, 1))
        losses = errors / voxels.clamp_min(1) - dice / scored.clamp_min(1)
        if self.rescue_weight:
            rescue = self.rescue_weight * missing[:, :1] / in_view[:, :1].clamp_min(1)
            losses = torch.cat([losses[:, :1] + rescue, losses[:, 1:]], 1)
        return torch.stack([weight * loss for weight, loss in zip(weights, losses, strict=True)]).sum(0)

    def _dice_terms(self, sums: Tensor) -> Tensor:
        """`(4, outputs, targets)`: summed Dice and its count, and the summed shortfall and its count."""
        overlap, predicted_size, true_size, known = sums.unbind(2)
        scored, in_view = known > 0, true_size > 0.5
        sizes = predicted_size + true_size + _SMOOTH
        dice = (2 * overlap + _SMOOTH) / sizes
        missing = shortfall(2 * overlap / sizes, self.rescue_below)
        return torch.stack([dice * scored, scored.float(), missing * in_view, in_view.float()]).sum((3, 4))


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
