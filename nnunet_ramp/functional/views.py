"""What the student sees: boxes from other samples, moved voxels, and changed intensities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from nnunet_ramp.functional.target import Target


@dataclass(frozen=True)
class Boxes:
    """Each sample takes one region from another, at the same place, as that was before any pasting."""

    sources: Tensor
    """`(B,)`: the other sample."""
    inside: Tensor
    """`(B, 1, *space)`: the region, which may be empty."""

    @classmethod
    def listed(cls, table: Tensor, space: Sequence[int]) -> Self:
        """A row of `table` has a sample's starts on each axis, its stops as in a slice, and its source."""
        starts, stops, sources = table[:, : len(space)], table[:, len(space) : -1], table[:, -1]
        inside = sources.new_ones((len(sources), 1), dtype=torch.bool)
        for axis, side in enumerate(space):
            places = torch.arange(side, device=sources.device)
            along = (starts[:, axis, None] <= places) & (places < stops[:, axis, None])
            inside = inside[..., None] & along.view(-1, *[1] * (axis + 1), side)
        return cls(sources, inside)

    def of_values(self, values: Tensor) -> Tensor:
        return torch.where(self.inside, values.index_select(0, self.sources), values)


@dataclass(frozen=True)
class Movement:
    """Each voxel takes the values of another one, whole, so that labels stay exactly on their image."""

    origins: Tensor
    """`(B, 1, voxels)`: the flat index of that voxel."""
    inside: Tensor
    """`(B, 1, *space)`: False where it lies beyond the patch. There the image is 0, and the labels are ignored."""

    @classmethod
    def along(cls, field: Tensor) -> Self:
        """`field` is `(B, axes, *space)`: how far away each voxel's origin lies, as a share of the patch's side."""
        origins = torch.zeros_like(field[:, 0], dtype=torch.long)
        inside = torch.ones_like(origins, dtype=torch.bool)
        for axis, side in enumerate(field.shape[2:]):
            places = torch.arange(side, device=field.device).view(-1, *[1] * (field.ndim - 3 - axis))
            wanted = (field[:, axis] * side).round().long() + places
            nearest = wanted.clamp(0, side - 1)
            inside &= wanted == nearest
            origins = origins * side + nearest
        return cls(origins.flatten(1)[:, None], inside[:, None])

    def of_values(self, values: Tensor) -> Tensor:
        origins = self.origins[: len(values)].expand(-1, values.shape[1], -1)
        return values.flatten(2).gather(2, origins).view(values.shape) * self.inside[: len(values)]


@dataclass(frozen=True)
class ChannelScales:
    """How the scans were normalised, so that a strength means the same under any scheme. Each is per channel."""

    mean: Tensor
    deviation: Tensor
    masked: Tensor
    """Whether the channel is 0 outside nnU-Net's nonzero mask, as prediction will see it."""

    def within(self, images: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        """The images, with the change made to the z-scores of their scans.

        Further channels hold the previous stage's labels in a cascade.
        """
        scans, further = images[:, : len(self.mean)], images[:, len(self.mean) :]
        changed = change((scans - self.mean) / self.deviation) * self.deviation + self.mean
        return torch.cat([torch.where(self.masked & (scans == 0), 0, changed), further], 1)


@dataclass(frozen=True)
class DrawnDistortion:
    """Per sample. The changes of intensity are per channel too, for the leading channels, which are scans."""

    movement: Tensor
    """The field of `Movement.along`, on a coarse grid."""
    shading: Tensor
    """On a coarse grid."""
    gamma: Tensor
    gain: Tensor
    noise: Tensor
    chosen: Tensor
    """The samples that it applies to."""


def student_view(
    images: Tensor,
    targets: Sequence[Target],
    leading: Sequence[Tensor],
    boxes: Tensor | None,
    distortion: DrawnDistortion | None,
    scales: ChannelScales,
) -> tuple[Tensor, Sequence[Target], Sequence[Tensor]]:
    """The images with the table of boxes pasted and then distorted, and all else as it lies on them.

    `leading` are maps of the first few samples, which must take no box.
    """
    space = images.shape[2:]
    if boxes is not None:
        pasted = Boxes.listed(boxes, space).of_values
        images, targets = pasted(images), [target.changed(pasted) for target in targets]
    if distortion is not None:
        moved = Movement.along(smooth_field(distortion.movement * distortion.chosen, space)).of_values
        images, targets = moved(images), [target.changed(moved) for target in targets]
        leading = [moved(values) for values in leading]
        shading, others = smooth_field(distortion.shading, space), (distortion.gamma, distortion.gain, distortion.noise)
        changed = scales.within(images, lambda scans: changed_intensities(scans + shading, *others))
        images = torch.where(distortion.chosen, changed, images)
    return images, targets, leading


def smooth_field(coarse: Tensor, space: Sequence[int]) -> Tensor:
    """`(B, C, *space)`, linear between the values of a coarse grid whose corners are the patch's."""
    return interpolate(coarse, tuple(space), mode="bilinear" if len(space) == 2 else "trilinear", align_corners=True)


def changed_intensities(images: Tensor, gamma: Tensor, gain: Tensor, noise: Tensor) -> Tensor:
    """gain * (x with its own range bent by gamma) + noise, per sample and channel. The parameters broadcast."""
    space = tuple(range(2, images.ndim))
    low = images.amin(space, keepdim=True)
    span = (images.amax(space, keepdim=True) - low).clamp_min(1e-7)
    return (((images - low) / span) ** gamma * span + low) * gain + noise


def clamped_noise(field: Tensor, scale: float) -> Tensor:
    """A standard Gaussian field, scaled, and cut off at two standard deviations as in UA-MT."""
    return field.clamp(-2, 2) * scale
