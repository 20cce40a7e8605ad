"""Samples as loader workers send them, and as a step takes them.

Workers send a code per voxel, whose size does not depend on the number of structures, and the table of those codes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.functional.target import Blend, Codebook, Target
from nnunet_ramp.ingredients.context import sent
from nnunet_ramp.training.data.codes import Classes


@dataclass(frozen=True)
class Sample:
    key: str
    image: Tensor
    labels: Tensor
    """`(M, *space)`: one map, or one per case of a vicinal example."""
    known: frozenset[str]
    shares: Tensor | None = None
    """`(M, *space)`: how much each map counts, if not fully."""
    absent: dict[str, Tensor] = field(default_factory=dict)
    """For structures outside `known`: `(*space)`, where a slice range says that they are not."""


@dataclass(frozen=True)
class Batch:
    images: Tensor
    target: Target
    size: int
    """How many samples the student trains on. A further one only lends boxes to a batch of one."""
    open: int = 0
    """How many of the leading samples were drawn for what their labels leave open."""


def packed(samples: Sequence[Sample], scheme: LabelScheme, size: int, open_samples: int = 0) -> dict[str, Any]:
    """A dict of tensors, which nnU-Net's loader processes can share and pin."""
    classes = Classes.of(scheme)
    blended = any(sample.shares is not None for sample in samples)
    maps = max(len(sample.labels) for sample in samples)
    codes = torch.empty((len(samples), 1, *samples[0].labels.shape[1:]), dtype=torch.int32)
    blend_classes = torch.zeros((len(samples), maps * blended, *codes.shape[2:]), dtype=torch.int16)
    shares = torch.zeros(blend_classes.shape)
    tables = [classes.ignored]
    for row, sample in enumerate(samples):
        labels = classes.of_values(sample.labels)
        counted = (labels >= 0).all(0)
        labels = labels * counted
        if sample.shares is not None:
            blend_classes[row, : len(labels)] = labels
            shares[row, : len(labels)] = sample.shares * (labels > 0)
            labels = _taken_by_unions(labels, shares[row, : len(labels)], classes, sample.known)
        own_codes, table = classes.coded(labels[0], sample.known, sample.absent)
        codes[row, 0] = (own_codes + sum(len(earlier.allowed) for earlier in tables)) * counted
        tables.append(table)
    # Slice ranges add codes. Rounding their number up leaves `torch.compile` only a few shapes.
    rows, plain = sum(len(table.allowed) for table in tables[1:]), len(samples) * len(classes.membership)
    tables += [classes.ignored] * (plain * 4 ** max(0, math.ceil(math.log(rows / plain, 4))) - rows)
    batch = {
        "data": torch.stack([sample.image for sample in samples]),
        "codes": codes,
        "allowed": torch.from_numpy(np.concatenate([table.allowed for table in tables])),
        "known": torch.from_numpy(np.concatenate([table.known for table in tables])),
        "membership": torch.from_numpy(classes.membership).float(),
        "regions": scheme.has_regions,
        "keys": [sample.key for sample in samples],
        "size": size,
        "open": open_samples,
    }
    return batch | {"blend_classes": blend_classes, "shares": shares} if blended else batch


def _taken_by_unions(labels: Tensor, shares: Tensor, classes: Classes, known: frozenset[str]) -> Tensor:
    """`(1, *space)`: the stand-in with the largest share, or 0. The shares of unions fall to the code."""
    if known.isdisjoint(classes.scheme.unions):
        return torch.zeros_like(labels[:1])
    in_union = classes.stand_ins(known)[labels.long()]
    largest = (shares * in_union).max(0, keepdim=True)
    shares *= ~in_union
    return labels.gather(0, largest.indices) * (largest.values > 0)


def unpacked(batch: dict[str, Any], device: torch.device) -> Batch:
    here: dict[str, Any] = batch | {key: sent(part, device) for key, part in batch.items() if isinstance(part, Tensor)}
    book = Codebook(here["allowed"], here["known"], here["membership"], here["regions"])
    blend = Blend(here["blend_classes"], here["shares"]) if "shares" in here else None
    return Batch(here["data"], Target(here["codes"], book, blend), here["size"], here["open"])
