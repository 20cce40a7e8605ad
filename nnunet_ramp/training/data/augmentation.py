"""nnU-Net's augmentation, cut in two so that cases can be mixed after one shared spatial transform."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform
from torch import Tensor

from nnunet_ramp.recipe.settings import RotationLimit


@dataclass(frozen=True)
class Warp:
    """One drawn rotation and scaling. It turns tensors of the roomy shape into patches."""

    transform: Any
    parameters: dict[str, Any]

    def __call__(self, values: Tensor, *, labels: bool = False) -> Tensor:
        # For thick slices nnU-Net warps in the plane only, with the slices as channels.
        axes = len(self.transform.patch_size)
        role = "segmentation" if labels else "image"
        warped = self.transform.apply({role: values.reshape(-1, *values.shape[-axes:])}, **self.parameters)[role]
        return warped.reshape(*values.shape[:-axes], *warped.shape[1:])

    def nearest(self) -> Self:
        """The same warp, in which a voxel takes the label of the nearest one."""
        transform = copy(self.transform)
        transform.mode_seg = "nearest"
        return replace(self, transform=transform)


class Augmentation:
    def __init__(self, stock: Any, roomy_shape: Sequence[int], limit: RotationLimit | None = None) -> None:
        """`stock` is nnU-Net's list of transforms, and `roomy_shape` the crop that leaves room to rotate."""
        self.roomy_shape = tuple(int(size) for size in roomy_shape)
        steps = stock.transforms
        self._spatial = next((step for step in steps if isinstance(step, SpatialTransform)), None)
        if limit and self._spatial:
            # Never wider than nnU-Net's own range, which the roomy shape was sized for.
            angle = min(math.radians(limit.degrees), self._spatial.rotation[1])
            self._spatial.rotation = (-angle, angle)
        spatial = [
            index for index, step in enumerate(steps) if isinstance(step, SpatialTransform | Convert2DTo3DTransform)
        ]
        self.finish = ComposeTransforms(steps[max(spatial, default=-1) + 1 :])

    def draw_warp(self) -> Warp | None:
        """None for the two samples in three that are only cropped, and so need not be read at the roomy shape."""
        if self._spatial is None:
            return None
        shape = self.roomy_shape[-len(self._spatial.patch_size) :]
        parameters = self._spatial.get_parameters(image=torch.empty((1, *shape), device="meta"))
        return None if parameters["grid"] is None else Warp(self._spatial, parameters)
