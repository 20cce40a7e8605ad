"""nnU-Net's sliding window, which here hands on each slice as soon as no further tile covers it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod

import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import Tensor
from tqdm import tqdm

from nnunet_ramp.prediction.inference.networks import Networks
from nnunet_ramp.prediction.inference.preprocessing import Preprocessed
from nnunet_ramp.prediction.inference.resizing import Box
from nnunet_ramp.prediction.review.agreement import FoldAgreement

_STEP = 0.5
_SIGMA = 1 / 8
_SINGLE_PRECISION_VALUES = 2**27
"""A larger window is kept in half precision, as nnU-Net keeps any."""
_BLANK = 1e-5
"""A tile whose normalised values differ by less is blank, as is the air around a patient once a CT is clipped."""


@dataclass(frozen=True)
class _Span:
    """Where a tile lies along one axis."""

    in_image: slice
    in_tile: slice
    """Less than the whole tile where a small image is padded."""
    share: Tensor
    """Of each voxel's output. The shares of all tiles add up to one."""
    leading: slice
    """The part of the tile in which no other has a greater share."""


def _spans(length: int, patch: int) -> list[_Span]:
    """nnU-Net's Gaussian is a product over the axes, and its tiles form a grid, so each axis can be weighted alone."""
    if length <= patch:
        inside = slice((patch - length) // 2, (patch - length) // 2 + length)
        return [_Span(slice(0, length), inside, torch.ones(length), inside)]
    starts = range(length) if patch == 1 else compute_steps_for_sliding_window([length], [patch], _STEP)[0]
    weights = torch.zeros(len(starts), length)
    for row, start in zip(weights, starts, strict=True):
        row[start : start + patch] = torch.exp(-0.5 * ((torch.arange(patch) - patch // 2) / (patch * _SIGMA)) ** 2)
    shares, leaders = weights / weights.sum(0), weights.argmax(0)
    spans = []
    for index, start in enumerate(starts):
        covered = slice(start, start + patch)
        first = int((leaders < index).sum()) - start
        leading = slice(first, first + int((leaders == index).sum()))
        spans.append(_Span(covered, slice(0, patch), shares[index, covered], leading))
    return spans


@torch.inference_mode()
def logit_slices(networks: Networks, image: Preprocessed, agreement: FoldAgreement) -> Iterator[Tensor]:
    """The `[output, y, x]` logits of each slice in turn. Only one tile's depth of them is held."""
    depth, *plane = image.channels.shape[1:]
    layers, rows, columns = map(_spans, image.channels.shape[1:], networks.patch)
    values = networks.outputs * min(depth, networks.patch[0]) * prod(plane)
    dtype = torch.float32 if values <= _SINGLE_PRECISION_VALUES else torch.float16
    device = networks.device
    if device.type != "cuda" or values * dtype.itemsize > torch.cuda.mem_get_info(device)[0] / 4:
        device = torch.device("cpu")
    window: dict[int, Tensor] = {}
    tiles = _Tiles(networks, image, agreement)
    with tqdm(
        total=len(layers) * len(rows) * len(columns), unit="tile", delay=10, mininterval=2, leave=False
    ) as progress:
        for layer, ending in zip(layers, [*(layer.in_image.start for layer in layers[1:]), depth], strict=True):
            places = range(layer.in_image.start, layer.in_image.stop)
            for place in places:
                if place not in window:
                    window[place] = torch.zeros(networks.outputs, *plane, dtype=dtype, device=device)
            for row, column in product(rows, columns):
                tiles.add((layer, row, column), [window[place] for place in places])
                progress.update()
            for place in range(places.start, ending):
                yield window.pop(place)


class _Tiles:
    def __init__(self, networks: Networks, image: Preprocessed, agreement: FoldAgreement) -> None:
        self._networks, self._image, self._agreement = networks, image, agreement
        self._blank: tuple[Tensor, Tensor] | None = None
        """The values of a blank tile, and its logits. The next one like it needs no network."""

    def add(self, spans: tuple[_Span, ...], slices: list[Tensor]) -> None:
        """Add a tile's share of the logits to the slices that it covers."""
        layer, row, column = spans
        in_image, in_tile, leading = zip(*((span.in_image, span.in_tile, span.leading) for span in spans), strict=True)
        logits = self._logits(self._content(in_image), in_tile, leading)
        share = torch.outer(row.share, column.share).to(logits.device)
        for own, total, weight in zip(logits.unbind(1), slices, layer.share.tolist(), strict=True):
            total[:, row.in_image, column.in_image] += (own * (share * weight)).to(total)

    def _content(self, box: Box) -> Tensor:
        device, earlier = self._networks.device, self._image.earlier
        content = self._image.channels[:, *box].to(device)
        if earlier is None:
            return content
        values = torch.tensor(self._networks.labels.foreground_labels, device=device)
        return torch.cat([content, earlier[box].to(device) == values[:, None, None, None]])

    def _logits(self, content: Tensor, in_tile: Box, leading: Box) -> Tensor:
        networks, (low, high) = self._networks, content.flatten(1).aminmax(dim=1)
        blank = bool((high - low < _BLANK).all())
        if blank and self._blank and (self._blank[0] - low).abs().max() < _BLANK:
            return self._blank[1]
        tile = content.new_zeros(len(content), *networks.patch)
        tile[:, *in_tile] = content
        votes: list[Tensor] = []

        def watch(output: Tensor) -> None:
            if len(networks.folds) > 1:
                votes.append(self._agreement.vote(output[:, *leading]))

        logits = networks.logits(tile, watch)[:, *in_tile]
        self._agreement.count(votes)
        if blank and logits.numel() <= _SINGLE_PRECISION_VALUES:
            self._blank = low, logits
        return logits
