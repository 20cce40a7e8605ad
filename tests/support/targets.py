"""Targets, made from label maps the way that the loader makes them."""

import torch

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.training.data.batch import Sample, packed, unpacked

AB = LabelScheme({"a": (1,), "b": (2,)})
ABC = LabelScheme({"a": (1,), "b": (2,), "c": (3,)})
LIVER = LabelScheme({"liver": (1, 2), "tumour": (2,)})


def target_of(labels, annotated, scheme, shares=None, absent=None, device="cpu"):
    """`labels` and `shares` are `(B, maps, *space)`. `annotated` and `absent` have an entry per sample."""
    samples = [
        Sample("", row[:1].float(), row, frozenset(names), None if shares is None else shares[index], where)
        for index, (row, names, where) in enumerate(zip(labels, annotated, absent or [{}] * len(labels), strict=True))
    ]
    return unpacked(packed(samples, scheme, len(samples)), torch.device(device)).target


def random_target(scheme, space, blended=False, samples=3, device="cpu"):
    """From torch's generator: each sample annotates some structures, and a slice range rules out some others."""
    annotated = [[name for name in scheme.structures if torch.rand(()) < 0.5] for _ in range(samples)]
    labels = torch.zeros((samples, 1 + blended, *space), dtype=torch.long)
    for row, names in zip(labels, annotated, strict=True):
        values = [0, *(scheme.values[name][0] for name in names), *filter(None, [scheme.ignore])]
        row[:] = torch.tensor(values)[torch.randint(len(values), row.shape)]
    absent = [{name: torch.rand(space) < 0.3 for name in scheme.structures if name not in names} for names in annotated]
    shares = torch.rand(labels.shape).clamp_min(0.3) / 2 if blended else None
    return target_of(labels, annotated, scheme, shares, absent, device)
