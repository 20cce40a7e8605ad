"""nnU-Net's resampling as one matrix per axis, which is much faster and can be applied to a part of an array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from scipy import ndimage
from torch import Tensor

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Resizing:
    weights: tuple[Tensor | None, ...]
    """Per axis `[new, old]`, or None where the length stays."""
    thick_axis: int | None = None
    """The axis that nnU-Net resamples apart from the others, since its slices lie far apart."""

    @classmethod
    def between(
        cls,
        old: Sequence[int],
        new: Sequence[int],
        old_spacing: Sequence[float],
        new_spacing: Sequence[float],
        settings: Mapping[str, Any],
    ) -> Self:
        """`settings` are the plans' arguments for the resampling function."""
        apart, axis = determine_do_sep_z_and_axis(settings.get("force_separate_z"), old_spacing, new_spacing)
        thick = int(axis) if apart and axis is not None else None
        orders = [settings.get("order_z", 0) if own == thick else settings.get("order", 1) for own in range(3)]
        return cls(tuple(map(_weights, old, new, orders)), thick)

    def needs(self, axis: int, part: slice) -> slice:
        """The old voxels along an axis that a part of the new ones is computed from."""
        if (weights := self.weights[axis]) is None:
            return part
        used = weights[part].any(dim=0).nonzero()
        return slice(int(used[0]), int(used[-1]) + 1)

    def of_part(self, values: Tensor, old: Box, new: Box) -> Tensor:
        """The box `new` of the result, from the `[channel, z, y, x]` values in the box `old` that it needs."""
        for axis, weights in enumerate(self.weights):
            if weights is not None:
                values = _along(values, axis + 1, weights[new[axis], old[axis]].to(values.device))
        return values

    def of_channel(self, values: Tensor) -> Tensor:
        """A whole `[z, y, x]` image. As in nnU-Net, no value leaves the range of those that it comes from."""
        together = [axis for axis in range(3) if axis != self.thick_axis]
        low, high = values.amin(together, keepdim=True), values.amax(together, keepdim=True)
        for axis in together:
            values = _along(values, axis, self.weights[axis])
        values = values.clamp_(low, high)
        return values if self.thick_axis is None else _along(values, self.thick_axis, self.weights[self.thick_axis])


def _weights(old: int, new: int, order: int) -> Tensor | None:
    """Spline interpolation is linear in the values, so interpolating each unit vector gives its matrix."""
    if old == new:
        return None
    places = [old / new * (np.arange(new) + 0.5) - 0.5]
    columns = np.array([ndimage.map_coordinates(unit, places, order=order, mode="nearest") for unit in np.eye(old)])
    # A cubic spline's far weights are so small that a CPU slows down on them.
    return torch.from_numpy(np.where(np.abs(columns) < 1e-9, 0, columns).T.astype(np.float32, order="C"))


def _along(values: Tensor, axis: int, weights: Tensor | None) -> Tensor:
    if weights is None:
        return values
    if axis == values.ndim - 1:
        return values @ weights.T
    return (weights @ values.flatten(axis + 1)).unflatten(-1, values.shape[axis + 1 :])
