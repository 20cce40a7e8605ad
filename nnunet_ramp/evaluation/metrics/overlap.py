"""Dice and IoU."""

import math
from dataclasses import dataclass

import numpy as np

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.storage.dataset.reader import Labels


@dataclass(frozen=True)
class Overlap:
    """Voxel counts of one structure. Dice and IoU are NaN where neither map holds it, as in nnU-Net."""

    tp: int
    fp: int
    fn: int
    tn: int

    @property
    def predicted(self) -> int:
        return self.tp + self.fp

    @property
    def reference(self) -> int:
        return self.tp + self.fn

    @property
    def rightly_empty(self) -> bool:
        return not (self.predicted or self.reference)

    @property
    def dice(self) -> float:
        return math.nan if self.rightly_empty else 2 * self.tp / (self.predicted + self.reference)

    @property
    def iou(self) -> float:
        return math.nan if self.rightly_empty else self.tp / (self.tp + self.fp + self.fn)


def overlaps(prediction: Labels, reference: Labels, scheme: LabelScheme) -> dict[str, Overlap]:
    """Every structure's and union's counts, in one pass. Voxels with the ignore label count nowhere."""
    membership = scheme.outline_membership
    size = len(membership)
    rows = max(size, (scheme.ignore or 0) + 1)
    confusion = np.zeros(rows * size, np.int64)
    for predicted, true in zip(prediction, reference, strict=True):  # By slice, as the indices take 8 bytes a voxel.
        confusion += np.bincount((true.astype(np.intp) * size + predicted).ravel(), minlength=rows * size)
    table = confusion.reshape(rows, size)[:size]
    found = {}
    for name, inside in zip(scheme.outlines, membership.T, strict=True):
        tp = int(table[inside][:, inside].sum())
        fp, fn = int(table[:, inside].sum()) - tp, int(table[inside].sum()) - tp
        found[name] = Overlap(tp, fp, fn, int(table.sum()) - tp - fp - fn)
    return found
