"""All that a loss needs from the voxels, for several targets under one softmax, with the gradient written out.

Autograd would keep several tensors of the logits' size per target. This keeps only the logits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, embedding

from nnunet_ramp.functional.target import Target, voxel_major, voxel_runs


class FlatTarget:
    """A target that is read a run of voxels at a time, as `(B, voxels, outputs)`."""

    def __init__(self, target: Target) -> None:
        book = target.book
        self.codes = target.codes.flatten(1)
        self.barrier = book.barrier
        self._known, self._inside = book.per_output(book.known), book.per_output(book.inside)
        self._some_allowed_class = book.allowed.float().argmax(1, keepdim=True)
        self._blend = target.blend and (
            voxel_major(target.blend.classes).long(),
            voxel_major(target.blend.shares),
            voxel_major(target.remainder),
        )

    def known(self, run: slice) -> Tensor:
        return embedding(self.codes[:, run], self._known)

    def truth(self, run: slice) -> Tensor:
        return self._blended(embedding(self.codes[:, run], self._inside), run)

    def posterior(self, logits: Tensor, run: slice) -> Tensor:
        """The softmax among the allowed classes. The gradient of the cross-entropy is the plain softmax less this."""
        return self._blended(embedding(self.codes[:, run], self.barrier).add_(logits).softmax(2), run)

    def cross_entropy(self, logits: Tensor, log_probabilities: Tensor, run: slice) -> Tensor:
        """Summed over the run."""
        # Any allowed class has log p - log(its posterior) = log(p summed over all allowed), and this never underflows.
        some = embedding(self.codes[:, run], self._some_allowed_class)
        log_posterior = embedding(self.codes[:, run], self.barrier).add_(logits).log_softmax(2)
        errors = log_posterior.gather(2, some) - log_probabilities.gather(2, some)
        if self._blend is None:
            return errors.sum()
        classes, shares, remainder = (values[:, run] for values in self._blend)
        return (errors * remainder).sum() - (shares * log_probabilities.gather(2, classes)).sum()

    def dice_sums(self, predicted: Tensor, run: slice) -> Tensor:
        """`(4, B, outputs)`: the overlap, the predicted size where known, the true size, and the voxels known."""
        known, truth = self.known(run), self.truth(run)
        return torch.stack([(predicted * truth).sum(1), (predicted * known).sum(1), truth.sum(1), known.sum(1)])

    def _blended(self, of_codes: Tensor, run: slice) -> Tensor:
        if self._blend is None:
            return of_codes
        classes, shares, remainder = (values[:, run] for values in self._blend)
        return (of_codes * remainder).scatter_add(2, classes, shares)


class _VoxelSums(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Sequence[FlatTarget], regions: bool) -> tuple[Tensor, Tensor]:
        context.save_for_backward(logits)
        context.targets, context.regions = targets, regions
        errors = logits.new_zeros(len(targets), dtype=torch.float32)
        sums = logits.new_zeros((len(targets), 4, *logits.shape[:2]), dtype=torch.float32)
        for run, values in voxel_runs(logits):
            if regions:
                predicted = values.sigmoid()
                each = [
                    binary_cross_entropy_with_logits(values, target.truth(run), target.known(run), reduction="sum")
                    for target in targets
                ]
            else:
                predicted, log_probabilities = values.softmax(2), values.log_softmax(2)
                each = [target.cross_entropy(values, log_probabilities, run) for target in targets]
            errors = errors + torch.stack(each)
            sums = sums + torch.stack([target.dice_sums(predicted, run) for target in targets])
        return errors, sums

    @staticmethod
    def backward(context: Any, by_errors: Tensor, by_sums: Tensor) -> tuple[Tensor, None, None]:
        (logits,) = context.saved_tensors
        gradient = torch.empty_like(voxel_major(logits))
        for run, values in voxel_runs(logits):
            predicted = values.sigmoid() if context.regions else values.softmax(2)
            by_logits, by_predicted = torch.zeros_like(values), torch.zeros_like(values)
            for index, target in enumerate(context.targets):
                known, truth = target.known(run), target.truth(run)
                by_predicted.addcmul_(truth, by_sums[index, 0, :, None]).addcmul_(known, by_sums[index, 1, :, None])
                missed = (predicted - truth) * known if context.regions else predicted - target.posterior(values, run)
                by_logits.addcmul_(missed, by_errors[index])
            by_predicted *= predicted
            pulled = by_predicted if context.regions else by_predicted.sum(2, keepdim=True)
            gradient[:, run] = by_logits.add_(by_predicted).addcmul_(predicted, pulled, value=-1)
        return gradient.transpose(1, 2).reshape(logits.shape), None, None


def voxel_sums(logits: Tensor, targets: Sequence[Target]) -> tuple[Tensor, Tensor]:
    """For T targets: `(T,)` the summed cross-entropy, and `(T, 4, B, K)` the sums of `FlatTarget.dice_sums`."""
    regions = targets[0].book.regions
    errors, sums = _VoxelSums.apply(logits, [FlatTarget(target) for target in targets], regions)
    return errors, sums if regions else sums[..., 1:]


def overlap_counts(logits: Tensor, target: Target) -> Tensor:
    """`(3, K)`: the true positives, false positives and false negatives of a hard prediction, where it is known."""
    flat, regions = FlatTarget(target), target.book.regions
    one_hot = torch.eye(logits.shape[1], device=logits.device)
    sums = logits.new_zeros((4, logits.shape[1]), dtype=torch.float32)
    for run, values in voxel_runs(logits):
        predicted = (values > 0).float() if regions else embedding(values.max(2).indices, one_hot)
        sums = sums + flat.dice_sums(predicted, run).sum(1)
    hits, predicted_size, true_size, _ = sums if regions else sums[:, 1:]
    return torch.stack([hits, predicted_size - hits, true_size - hits])
