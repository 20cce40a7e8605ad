"""Samples as loader workers send them, and as a step takes them.

Workers send label maps, whose size does not depend on the number of structures. The dense target is built on the
training device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.functional.target import Target, exclusive_target, region_target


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
    space = samples[0].labels.shape[1:]
    maps = max(len(sample.labels) for sample in samples)
    labels = torch.zeros((len(samples), maps, *space), dtype=torch.int16)
    batch: dict[str, Any] = {
        "data": torch.stack([sample.image for sample in samples]),
        "labels": labels,
        "known": torch.tensor([[name in sample.known for name in scheme.structures] for sample in samples]),
        "keys": [sample.key for sample in samples],
        "size": size,
        "open": open_samples,
    }
    for row, sample in zip(labels, samples, strict=True):
        row[: len(sample.labels)] = sample.labels
    if any(sample.shares is not None for sample in samples):
        batch["shares"] = torch.ones(labels.shape)
        for row, sample in zip(batch["shares"], samples, strict=True):
            if sample.shares is not None:
                row[: len(sample.shares)] = sample.shares
    if masks := [where for sample in samples for where in sample.absent.values()]:
        # One tensor, since each that a worker shares holds a file descriptor.
        batch["absent"] = torch.stack(masks)
        batch["absent_for"] = [
            (row, scheme.structures.index(name)) for row, sample in enumerate(samples) for name in sample.absent
        ]
    if scheme.has_regions:
        membership = scheme.membership().T[:, None]
        possible = np.stack([scheme.possible_values(sample.known) for sample in samples])[:, None]
        batch["inside"] = torch.from_numpy(~(possible & ~membership).any(3))
        batch["outside"] = torch.from_numpy(~(possible & membership).any(3))
    return batch


def unpacked(batch: dict[str, Any], scheme: LabelScheme, device: torch.device) -> Batch:
    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    labels = moved(batch["labels"])
    if scheme.has_regions:
        target = region_target(labels, moved(batch["inside"]), moved(batch["outside"]), scheme.ignore)
    else:
        known = moved(batch["known"]).view(len(labels), -1, *[1] * (labels.ndim - 2))
        target = exclusive_target(labels, moved(batch["shares"]) if "shares" in batch else None, known, scheme.ignore)
    if "absent" in batch:
        known = target.known.expand_as(target.probabilities).clone()
        members = [set(values) for values in scheme.values.values()]
        for (row, structure), where in zip(batch["absent_for"], moved(batch["absent"]), strict=True):
            for inner in (index for index, values in enumerate(members) if values <= members[structure]):
                known[row, inner] |= where
        target = replace(target, known=known)
    return Batch(moved(batch["data"]), target, batch["size"], batch["open"])
