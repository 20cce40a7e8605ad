"""The mean and deviation of each preprocessed channel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nnunet_ramp.functional.views import ChannelScales

_STANDARDISING = ("ZScoreNormalization", "CTNormalization")
_MEASURED_CASES = 8


def channel_scales(configuration: Any, files: Any, keys: Sequence[str], device: torch.device) -> ChannelScales:
    """Measured on some of the cases in nnU-Net's `files`, for the channels whose normalisation does not settle them."""
    settled = np.array([scheme in _STANDARDISING for scheme in configuration.normalization_schemes])
    mean, deviation = np.zeros(len(settled)), np.ones(len(settled))
    if not settled.all():
        chosen = sorted(keys)[:: -(-len(keys) // _MEASURED_CASES)]
        images = (np.asarray(files.load_case(key)[0][:]).reshape(len(settled), -1) for key in chosen)
        means, deviations = np.mean([(image.mean(1), image.std(1)) for image in images], axis=0)
        mean, deviation = np.where(settled, 0, means), np.where(settled | (deviations == 0), 1, deviations)
    shape = (-1, *[1] * len(configuration.patch_size))
    mean_and_deviation = torch.tensor(np.stack([mean, deviation]), dtype=torch.float32, device=device)
    masked = torch.tensor(configuration.use_mask_for_norm, device=device)
    return ChannelScales(mean_and_deviation[0].view(shape), mean_and_deviation[1].view(shape), masked.view(shape))
