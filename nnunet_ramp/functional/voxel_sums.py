"""All that a loss needs from the voxels, for several targets under one softmax, with the gradient written out.

Autograd would keep several tensors of the logits' size per target. This keeps only the logits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from nnunet_ramp.functional.target import Target
from nnunet_ramp.functional.voxel_runs import rows_of, softmax_of, voxel_runs


class _TargetRun:
    """A target on one run of voxels, in the order of the network's outputs."""

    def __init__(self, flat: "_FlatTarget", run: slice) -> None:
        self.flat, self.codes = flat, flat.codes[:, run]
        self.blend = [values[..., run] for values in flat.blend]
        self.known = rows_of(flat.known, self.codes)
        self.truth = self._blended(rows_of(flat.inside, self.codes))

    def dice_sums(self, predicted: Tensor) -> Tensor:
        """`(4, B, outputs)`: the overlap, the predicted size where known, the true size, and the voxels known."""
        parts = predicted * self.truth, predicted * self.known, self.truth, self.known
        return torch.stack([part.sum(2) for part in parts])

    def cross_entropy(self, logits: Tensor, log_probabilities: Tensor) -> Tensor:
        """Summed over the run."""
        # Any allowed class has log p - log(its posterior) = log(p summed over all allowed), and this never underflows.
        some = rows_of(self.flat.some_allowed_class, self.codes)
        log_posterior = softmax_of(rows_of(self.flat.barrier, self.codes).add_(logits), logarithm=True)
        errors = log_posterior.gather(1, some) - log_probabilities.gather(1, some)
        if not self.blend:
            return errors.sum()
        classes, shares, remainder = self.blend
        return (errors * remainder).sum() - (shares * log_probabilities.gather(1, classes)).sum()

    def posterior(self, logits: Tensor) -> Tensor:
        """The softmax among the allowed classes. The gradient of the cross-entropy is the plain softmax less this."""
        return self._blended(softmax_of(rows_of(self.flat.barrier, self.codes).add_(logits)))

    def _blended(self, of_codes: Tensor) -> Tensor:
        if not self.blend:
            return of_codes
        classes, shares, remainder = self.blend
        return of_codes.mul_(remainder).scatter_add_(1, classes, shares)


class _FlatTarget:
    """What all runs of a target share."""

    def __init__(self, target: Target) -> None:
        book, blend = target.book, target.blend
        self.codes = target.codes.flatten(1).long()
        self.barrier = book.barrier
        self.known, self.inside = book.per_output(book.known), book.per_output(book.inside)
        self.some_allowed_class = book.allowed.float().argmax(1, keepdim=True)
        maps = (blend.classes.long(), blend.shares, target.remainder) if blend else ()
        self.blend = [values.flatten(2) for values in maps]


class _VoxelSums(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Sequence[_FlatTarget], regions: bool) -> tuple[Tensor, Tensor]:
        context.save_for_backward(logits)
        context.targets, context.regions = targets, regions
        errors = logits.new_zeros(len(targets), dtype=torch.float32)
        sums = logits.new_zeros((len(targets), 4, *logits.shape[:2]), dtype=torch.float32)
        for run, values in voxel_runs(logits):
            here = [_TargetRun(target, run) for target in targets]
            if regions:
                predicted = values.sigmoid()
                each = [binary_cross_entropy_with_logits(values, one.truth, one.known, reduction="sum") for one in here]
            else:
                predicted, log_probabilities = softmax_of(values), softmax_of(values, logarithm=True)
                each = [one.cross_entropy(values, log_probabilities) for one in here]
            errors = errors + torch.stack(each)
            sums = sums + torch.stack([one.dice_sums(predicted) for one in here])
        return errors, sums

    @staticmethod
    def backward(context: Any, by_errors: Tensor, by_sums: Tensor) -> tuple[Tensor, None, None]:
        (logits,) = context.saved_tensors
        gradient = torch.empty_like(logits.flatten(2))
        for run, values in voxel_runs(logits):
            predicted = values.sigmoid() if context.regions else softmax_of(values)
            by_logits, by_predicted = torch.zeros_like(values), torch.zeros_like(values)
            for index, target in enumerate(context.targets):
                one, (by_overlap, by_size) = _TargetRun(target, run), by_sums[index, :2, :, :, None]
                by_predicted.addcmul_(one.truth, by_overlap).addcmul_(one.known, by_size)
                excess = (
                    (one.truth - predicted).mul_(one.known)
                    if context.regions
                    else one.posterior(values).sub_(predicted)
                )
                by_logits.addcmul_(excess, -by_errors[index])
            by_predicted *= predicted
            pulled = by_predicted if context.regions else by_predicted.sum(1, keepdim=True)
            gradient[..., run] = by_logits.add_(by_predicted).addcmul_(predicted, pulled, value=-1)
        return gradient.reshape(logits.shape), None, None


def voxel_sums(logits: Tensor, targets: Sequence[Target]) -> tuple[Tensor, Tensor]:
    """For T targets: `(T,)` the summed cross-entropy, and `(T, 4, B, K)` the sums of `_TargetRun.dice_sums`."""
    regions = targets[0].book.regions
    errors, sums = _VoxelSums.apply(logits, [_FlatTarget(target) for target in targets], regions)
    return errors, sums if regions else sums[..., 1:]


def overlap_counts(logits: Tensor, target: Target) -> Tensor:
    """`(3, K)`: the true positives, false positives and false negatives of a hard prediction, where it is known."""
    flat, regions = _FlatTarget(target), target.book.regions
    one_hot = torch.eye(logits.shape[1], device=logits.device)
    sums = logits.new_zeros((4, logits.shape[1]), dtype=torch.float32)
    for run, values in voxel_runs(logits):
        predicted = (values > 0).float() if regions else rows_of(one_hot, values.max(1).indices)
        sums = sums + _TargetRun(flat, run).dice_sums(predicted).sum(1)
    hits, predicted_size, true_size, _ = sums if regions else sums[:, 1:]
    return torch.stack([hits, predicted_size - hits, true_size - hits])
