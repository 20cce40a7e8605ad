"""Predicted masks, back on the scans that `prepare` was given."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.errors import Faults, RampError, blaming
from nnunet_ramp.imaging.formats.readers import read_header, read_raster
from nnunet_ramp.imaging.orientation import matching_axes, squared
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.prediction.new_scans import ORIGINALS_FILE
from nnunet_ramp.prediction.originals import Original, parse_formats
from nnunet_ramp.prediction.prepare import new_folder, visible_files
from nnunet_ramp.storage.folders import read_json


def restore(
    scans: Path | str, predictions: Path | str, output: Path | str, *, formats: str | Sequence[str] = ()
) -> list[Path]:
    """Write each prediction of the prepared folder `scans` to `output`, in its original's size and axes.

    `formats` are those of `predict`. By default a picture gets a PNG, and any other scan a NIfTI file.

    Example:
        restore("scans", "predictions", "contours", formats="rtstruct")
    """
    wanted = parse_formats(formats)
    scans, predictions, output = (Path(own).absolute() for own in (scans, predictions, output))
    if not (scans / ORIGINALS_FILE).is_file():
        raise RampError(f"{scans} has no {ORIGINALS_FILE}. Name the folder that `nnunet-ramp prepare` wrote.")
    if visible_files(output):
        raise RampError(f"{output} is not empty. Name a new folder.")
    record = read_json(scans / ORIGINALS_FILE)
    if "labels" not in record and not {"nifti", "png"}.issuperset(wanted):
        raise RampError(f"{scans} does not name the structures. Run `nnunet-ramp prepare` again, with --overwrite.")
    scheme = LabelScheme.from_dataset_json({"labels": record.get("labels", {})})
    with new_folder(output) as staging:

        def restore_case(case: str) -> Faults:
            original, faults = Original.from_json(record["cases"][case]), Faults()
            path = predictions / f"{case}{record['ending']}"
            with faults.gathering():
                original.check(wanted)
                with blaming(path):
                    labels = _on_grid(path, scans / f"{case}_0000{record['ending']}", original)
                    if scheme.values and labels.max() >= len(scheme.membership()):
                        raise RampError(f"holds the value {labels.max()}, which {record['dataset']} has no label for.")
                for name in wanted or [original.plain_format]:
                    original.write(staging / case, labels, name, scheme, record.get("dataset", ""))
            return faults

        results = map_cases(restore_case, list(record["cases"]), "Restoring", threads=True)
        Faults(fault for own in results for fault in own).raise_any()
    return sorted(output.glob("[!.]*"))


def _on_grid(path: Path, prepared: Path, original: Original) -> NDArray[Any]:
    mask, flat = read_raster(path), original.grid.is_2d
    axes = None if flat else matching_axes(mask.grid, squared(original.grid))
    if mask.voxels.shape != read_header(prepared).grid.shape or not (axes or flat):
        raise RampError(f"is not on the grid of {prepared}. Name the predictions of that folder.")
    labels = mask.voxels.astype(np.min_scalar_type(int(mask.voxels.max())))
    return original.on_grid(labels) if axes is None else axes.of_array(labels)
