"""A model's probabilities on the image's own grid, one small box at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnunet_ramp.errors import RampError
from nnunet_ramp.prediction.inference.networks import Networks
from nnunet_ramp.prediction.inference.preprocessing import preprocess
from nnunet_ramp.prediction.inference.resizing import Box, Resizing
from nnunet_ramp.prediction.inference.window import logit_slices
from nnunet_ramp.prediction.review.agreement import FoldAgreement

_LEAST_ODDS = math.log(1e-3)
"""An output that stays below these odds in a whole box is left out there. Few structures lie near any one box."""


@dataclass(frozen=True)
class Piece:
    """The probabilities in a box of an image: a softmax over background and structures, or a sigmoid per region."""

    box: Box
    outputs: NDArray[np.intp]
    """The network's outputs that have any chance here, in rising order. The first is always among them."""
    probabilities: NDArray[np.float32]
    """`[len(outputs), z, y, x]`."""

    @classmethod
    def mean(cls, pieces: Sequence[Self]) -> Self:
        outputs = np.unique(np.concatenate([piece.outputs for piece in pieces]))
        total = np.zeros((len(outputs), *pieces[0].probabilities.shape[1:]), np.float32)
        for piece in pieces:
            total[np.searchsorted(outputs, piece.outputs)] += piece.probabilities
        total /= len(pieces)
        return cls(pieces[0].box, outputs, total)

    @classmethod
    def of_background(cls, box: Box, regions: bool) -> Self:
        shape = [side.stop - side.start for side in box]
        return cls(box, np.zeros(1, np.intp), np.full((1, *shape), not regions, np.float32))


def cuts(shape: Sequence[int], crop: Box, first_axis: int) -> list[list[slice]]:
    """Per axis, the sides of boxes that tile an image, each of them wholly inside or outside `crop`."""
    steps = [16 if axis == first_axis else 256 if 1 in shape else 64 for axis in range(3)]
    edges = [{*range(0, n, step), side.start, side.stop, n} for n, step, side in zip(shape, steps, crop, strict=True)]
    return [[slice(*pair) for pair in pairwise(sorted(own))] for own in edges]


@torch.inference_mode()
def model_pieces(
    networks: Networks,
    image: NDArray[Any],
    spacing: Sequence[float],
    earlier: NDArray[Any] | None,
    crop: Box,
    sides: list[list[slice]],
    agreement: FoldAgreement,
) -> Iterator[Piece]:
    """A piece for each box that `sides` span. `earlier` holds the labels of a cascade's stage before."""
    ready = preprocess(networks, image[:, *crop], spacing, None if earlier is None else earlier[crop])
    regions, undo = networks.labels.has_regions, np.argsort(networks.order).tolist()
    layers, rows, columns = (
        [_Side.within(crop[axis], side, ready.back, place) for side in sides[axis]]
        for place, axis in enumerate(networks.order)
    )
    coming = logit_slices(networks, ready, agreement)
    held: dict[int, Tensor] = {}
    taken = 0
    for layer in layers:
        if layer.needs is not None:
            held = {place: own for place, own in held.items() if place >= layer.needs.start}
            for place in range(taken, layer.needs.stop):
                held[place], taken = next(coming), place + 1
        for row, column in product(rows, columns):
            box = tuple((layer, row, column)[place].in_image for place in undo)
            if layer.needs is None or row.needs is None or column.needs is None:
                yield Piece.of_background(box, regions)
                continue
            places = range(layer.needs.start, layer.needs.stop)
            logits = torch.stack([held[place][:, row.needs, column.needs] for place in places], 1).float()
            outputs = _with_a_chance(logits, regions)
            if len(outputs) == 1 and not regions:
                yield Piece.of_background(box, regions)
                continue
            parts = (layer.needs, row.needs, column.needs), (layer.in_crop, row.in_crop, column.in_crop)
            logits = ready.back.of_part(logits[outputs], *parts)
            probabilities = (logits.sigmoid() if regions else logits.softmax(0)).cpu().numpy()
            yield Piece(box, outputs.cpu().numpy(), probabilities.transpose(0, *(place + 1 for place in undo)))


@dataclass(frozen=True)
class _Side:
    in_image: slice
    in_crop: slice
    needs: slice | None
    """The network's voxels that it is interpolated from. None outside the crop."""

    @classmethod
    def within(cls, crop: slice, side: slice, back: Resizing, axis: int) -> Self:
        in_crop = slice(side.start - crop.start, side.stop - crop.start)
        return cls(side, in_crop, back.needs(axis, in_crop) if crop.start <= side.start < crop.stop else None)


def _with_a_chance(logits: Tensor, regions: bool) -> Tensor:
    odds = (logits if regions else logits - logits.amax(0)).flatten(1).amax(1)
    if not odds.isfinite().all():
        raise RampError("makes the network put out NaN or infinite values. Check its intensities, and the training.")
    odds[0] = 0
    return (odds > _LEAST_ODDS).nonzero()[:, 0]
