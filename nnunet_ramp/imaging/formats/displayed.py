"""An image file's values as the intensities that a viewer shows, one array per channel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import Raster
from nnunet_ramp.imaging.mask_values import without_nan
from nnunet_ramp.imaging.names import are_colours


def as_displayed(raster: Raster, notes: set[str]) -> NDArray[Any]:
    voxels = raster.voxels if raster.palette is None else raster.palette[raster.voxels]
    if (filled := without_nan(voxels)) is not voxels:
        notes.add("Images with NaN outside their field of view, which became their lowest intensity")
        voxels = filled
    if raster.white is not None:
        voxels = raster.white - voxels
    if voxels.dtype == np.float16:
        return voxels.astype(np.float32)
    return voxels


def split_colours(voxels: NDArray[Any], names: Sequence[str]) -> list[NDArray[Any]]:
    count = len(names)
    if voxels.ndim == 3:
        if count > 1 and (len(voxels) > 1 or not are_colours(names)):
            raise RampError(f"holds one channel, and the dataset has {count}. Give one pattern per channel.")
        return [voxels] * count
    if count == 1:
        colours = voxels[..., :3]
        # Compression and burnt-in markers colour a few pixels of a grey image.
        if (np.ptp(colours, axis=-1) > 0.03 * float(colours.max())).mean() > 0.01:
            raise RampError(
                'is in colour, where one channel was expected. Set channels = ["R", "G", "B"], or save it in grey.'
            )
        return [np.median(colours, axis=-1).astype(voxels.dtype)]
    if not 3 <= count <= voxels.shape[-1]:
        raise RampError(f"holds {voxels.shape[-1]} colour channels, and the dataset has {count}. Mend `channels`.")
    return [voxels[..., index] for index in range(count)]
