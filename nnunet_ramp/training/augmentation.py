"""nnU-Net's augmentation, cut in two so that cases can be mixed after one shared spatial transform."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform
from numpy.typing import NDArray
from torch import Tensor

from nnunet_ramp.recipe.settings import Warping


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


class Augmentation:
    def __init__(self, stock: Any, roomy_shape: Sequence[int], warping: Warping | None = None) -> None:
        """`stock` is nnU-Net's list of transforms, and `roomy_shape` the crop that leaves room to rotate."""
        self.roomy_shape = tuple(int(size) for size in roomy_shape)
        self._shift = warping.shift if warping else 0
        steps = stock.transforms
        self._spatial = next((step for step in steps if isinstance(step, SpatialTransform)), None)
        if warping and self._spatial:
            # Never wider than nnU-Net's own range, which the roomy shape was sized for.
            angle = min(math.radians(warping.degrees), self._spatial.rotation[1])
            self._spatial.rotation = (-angle, angle)
            self._spatial.p_rotation = self._spatial.p_scaling = warping.share
        spatial = [
            index for index, step in enumerate(steps) if isinstance(step, SpatialTransform | Convert2DTo3DTransform)
        ]
        self.finish = ComposeTransforms(steps[max(spatial, default=-1) + 1 :])

    def draw_shift(self, shape: Sequence[int]) -> NDArray[np.int64]:
        """Whole voxels per axis. Where a patch covers the image, nnU-Net would show most structures in one place."""
        reach = (np.array(shape) * self._shift).astype(int)
        return np.random.randint(-reach, reach + 1)

    def draw_warp(self) -> Warp | None:
        """None for the two samples in three that are only cropped, and so need not be read at the roomy shape."""
        if self._spatial is None:
            return None
        shape = self.roomy_shape[-len(self._spatial.patch_size) :]
        parameters = self._spatial.get_parameters(image=torch.empty((1, *shape), device="meta"))
        return None if parameters["grid"] is None else Warp(self._spatial, parameters)
