"""What the student sees: boxes from other samples, moved voxels, and changed intensities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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

    def of_target(self, target: Target) -> Target:
        """A box brings its labels with it, and also what is known about them."""
        counted = None if target.counted is None else self.of_values(target.counted)
        probabilities = self.of_values(target.probabilities)
        return replace(target, probabilities=probabilities, known=self.of_values(target.known), counted=counted)


@dataclass(frozen=True)
class Movement:
    """Each voxel takes the values of another one, whole, so that labels stay exactly on their image."""

    origins: Tensor
    """`(B, 1, voxels)`: the flat index of that voxel."""
    inside: Tensor
    """`(B, 1, *space)`: False where it lies beyond the patch. There image and labels are 0, as in nnU-Net's padding."""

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
        return self._gathered(values).mul_(self.inside)

    def of_target(self, target: Target) -> Target:
        counted = None if target.counted is None else self._gathered(target.counted)
        probabilities = self.of_values(target.probabilities)
        return replace(target, probabilities=probabilities, known=self._gathered(target.known), counted=counted)

    def _gathered(self, values: Tensor) -> Tensor:
        if values.shape[2:].numel() == 1:
            return values
        return values.flatten(2).gather(2, self.origins.expand(-1, values.shape[1], -1)).view(values.shape)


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


def student_view(
    images: Tensor, targets: Sequence[Target | None], boxes: Tensor | None, distortion: DrawnDistortion | None
) -> tuple[Tensor, Sequence[Target | None]]:
    """The images with the table of boxes pasted and then distorted, and each target as it lies on them."""
    space = images.shape[2:]
    changes: list[Boxes | Movement] = [] if boxes is None else [Boxes.listed(boxes, space)]
    if distortion is not None:
        changes.append(Movement.along(smooth_field(distortion.movement, space)))
    for change in changes:
        images = change.of_values(images)
        targets = [None if target is None else change.of_target(target) for target in targets]
    if distortion is not None:
        channels = distortion.shading.shape[1]
        shaded = images[:, :channels] + smooth_field(distortion.shading, space)
        scans = changed_intensities(shaded, distortion.gamma, distortion.gain, distortion.noise)
        images = torch.cat([scans, images[:, channels:]], 1)
    return images, targets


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
