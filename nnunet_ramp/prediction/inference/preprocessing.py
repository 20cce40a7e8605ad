"""An image as the network takes it: transposed, cropped, normalised and resampled as its plans say."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.cropping.cropping import create_nonzero_mask
from nnunetv2.preprocessing.normalization import default_normalization_schemes
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from numpy.typing import NDArray
from torch import Tensor

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import MAX_VOXELS
from nnunet_ramp.prediction.inference.networks import Networks
from nnunet_ramp.prediction.inference.resizing import Box, Resizing


@dataclass(frozen=True)
class Preprocessed:
    channels: Tensor
    earlier: Tensor | None
    """In a cascade, the labels of the stage before."""
    back: Resizing
    """From the network's voxels to those of the cropped and transposed image."""


def nonzero_box(image: NDArray[Any]) -> Box:
    """What nnU-Net crops an image to. Outside it, all is background."""
    filled = np.asarray((image != 0).any(axis=0))
    sides = [np.flatnonzero(filled.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    if not sides[0].size:
        return tuple(slice(0, length) for length in filled.shape)
    return tuple(slice(int(side[0]), int(side[-1]) + 1) for side in sides)


def preprocess(
    networks: Networks, image: NDArray[Any], spacing: Sequence[float], earlier: NDArray[Any] | None
) -> Preprocessed:
    """`image` is `[channel, z, y, x]` and already cropped to its `nonzero_box`, like the labels `earlier`."""
    settings, order = networks.configuration.configuration, networks.order
    old_spacing = [float(spacing[axis]) for axis in order]
    new_spacing = [old_spacing[0], *settings["spacing"]][-3:]
    old = [image.shape[axis + 1] for axis in order]
    new = compute_new_shape(old, old_spacing, new_spacing).tolist()
    if not 0 < prod(new) <= MAX_VOXELS:
        raise RampError(
            f"would have {' x '.join(map(str, new))} voxels at the model's spacing. Check the spacing in its header."
        )
    labels = None
    if earlier is None and _has_only_default_steps(settings):
        resizing = Resizing.between(old, new, old_spacing, new_spacing, settings["resampling_fn_data_kwargs"])
        channels = _default_steps(networks, image.transpose(0, *(axis + 1 for axis in order)), resizing)
    else:
        data, seg, _ = networks.configuration.preprocessor_class(verbose=False).run_case_npy(
            image,
            None if earlier is None else earlier[None].astype(np.int16),
            {"spacing": list(spacing)},
            networks.plans,
            networks.configuration,
            networks.dataset_json,
        )
        channels = torch.as_tensor(data, dtype=torch.float32)
        labels = None if earlier is None else torch.as_tensor(seg[0])
    back = Resizing.between(
        channels.shape[1:], old, new_spacing, old_spacing, settings["resampling_fn_probabilities_kwargs"]
    )
    return Preprocessed(channels, labels, back)


def _has_only_default_steps(settings: dict[str, Any]) -> bool:
    return (
        settings["preprocessor_name"] == "DefaultPreprocessor"
        and settings["resampling_fn_data"] == "resample_data_or_seg_to_shape"
        and all(hasattr(default_normalization_schemes, name) for name in settings["normalization_schemes"])
    )


def _default_steps(networks: Networks, image: NDArray[Any], resizing: Resizing) -> Tensor:
    """nnU-Net's default preprocessor, less the mask that it fills and resamples for nothing."""
    masked = networks.configuration.use_mask_for_norm
    inside = create_nonzero_mask(image).astype(np.int8) - 1 if any(masked) else None
    channels = []
    for index, name in enumerate(networks.configuration.normalization_schemes):
        properties = networks.plans.foreground_intensity_properties_per_channel[str(index)]
        scheme = getattr(default_normalization_schemes, name)(masked[index], properties)
        normalised = scheme.run(image[index].astype(np.float32, order="C"), inside)
        channels.append(resizing.of_channel(torch.from_numpy(normalised)))
    return torch.stack(channels)
