"""Proof that an image file is whole. SimpleITK reports no failed write, so a full disk would go unnoticed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.imaging.formats import nifti


def verify_written(path: Path, voxels: NDArray[Any], read: Callable[[Path], NDArray[Any]]) -> None:
    """Raise an `OSError` unless `read` gets these voxels back from the file."""
    try:
        if path.name.endswith((".nii", ".nii.gz")):
            nifti.check_whole(path)  # ITK reads a truncated one as if it ended in zeros.
        same = np.array_equal(np.squeeze(read(path)), np.squeeze(voxels))
    except MemoryError:
        raise
    except Exception:  # Each library fails in its own way.
        same = False
    if not same:
        raise OSError(f"{path.name} does not read back as it was written, so the disk may be full")
