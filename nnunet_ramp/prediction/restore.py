"""Predicted masks, back on the pixel grids of the scans that `prepare` was given."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nnunet_ramp.errors import Faults, RampError, blaming
from nnunet_ramp.imaging.formats.readers import read_header, read_raster
from nnunet_ramp.imaging.grid import Grid
from nnunet_ramp.imaging.layout import write_file
from nnunet_ramp.imaging.orientation import matching_axes, squared
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.prediction.new_scans import ORIGINALS_FILE
from nnunet_ramp.prediction.prepare import new_folder, visible_files
from nnunet_ramp.storage.folders import read_json


def restore(scans: Path | str, predictions: Path | str, output: Path | str) -> list[Path]:
    """Write each prediction of the prepared folder `scans` to `output`, in its original's size and axes.

    A picture gets a PNG, and any other scan a NIfTI file.
    """
    scans, predictions, output = (Path(own).absolute() for own in (scans, predictions, output))
    if not (scans / ORIGINALS_FILE).is_file():
        raise RampError(f"{scans} has no {ORIGINALS_FILE}. Name the folder that `nnunet-ramp prepare` wrote.")
    if visible_files(output):
        raise RampError(f"{output} is not empty. Name a new folder.")
    originals = read_json(scans / ORIGINALS_FILE)
    with new_folder(output) as staging:

        def restore_case(case: str) -> Faults:
            own, path, faults = originals["cases"][case], predictions / f"{case}{originals['ending']}", Faults()
            grid = squared(Grid(tuple(own["shape"]), np.array(own["affine"]), own["located"]))
            with faults.gathering():
                with blaming(path):
                    prepared = scans / f"{case}_0000{originals['ending']}"
                    labels = _on_grid(path, prepared, grid)
                write_file(staging / f"{case}{'.nii.gz' if grid.located else '.png'}", labels, grid)
            return faults

        results = map_cases(restore_case, list(originals["cases"]), "Restoring", threads=True)
        Faults(fault for own in results for fault in own).raise_any()
    return sorted(output.glob("[!.]*"))


def _on_grid(path: Path, prepared: Path, grid: Grid) -> NDArray[Any]:
    mask = read_raster(path)
    axes = None if grid.is_2d else matching_axes(mask.grid, grid)
    if mask.voxels.shape != read_header(prepared).grid.shape or not (axes or grid.is_2d):
        raise RampError(f"is not on the grid of {prepared}. Name the predictions of that folder.")
    if axes is not None:
        return axes.of_array(mask.voxels)
    # Each pixel takes the label that covers most of it, which leaves no staircase.
    best, labels = np.zeros(grid.shape[1:], np.float32), np.zeros(grid.shape[1:], mask.voxels.dtype)
    for value in np.unique(mask.voxels):
        picture = Image.fromarray((mask.voxels[0] == value).astype(np.float32))
        cover = np.asarray(picture.resize((grid.shape[2], grid.shape[1]), Image.Resampling.BILINEAR))
        labels[cover > best] = value
        best = np.maximum(best, cover)
    return labels[None]
