"""New scans as a folder for `nnUNetv2_predict`, read as the training scans were."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

from nnunet_ramp.annotation.table import Reading
from nnunet_ramp.atomic import write_json
from nnunet_ramp.errors import Faults, RampError
from nnunet_ramp.imaging.channels import BYTES_PER_VOXEL, read_channels, scan_header
from nnunet_ramp.imaging.formats.readers import PICTURES
from nnunet_ramp.imaging.grid import MAX_PIXELS, Grid
from nnunet_ramp.imaging.layout import Layout, side
from nnunet_ramp.imaging.orientation import coded_axes
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.prediction.new_scans import ORIGINALS_FILE, find_scans
from nnunet_ramp.storage.dataset.stored_layout import layout_of
from nnunet_ramp.storage.folders import Dataset, read_json

_FAR_OFF = 1.5


@dataclass(frozen=True)
class Prepared:
    cases: dict[str, Path]
    """Each case's name, and its original."""
    skipped: list[Path]
    """The files that are no scans."""


def prepare(
    dataset: int | str,
    input: Path | str | Sequence[Path | str],
    output: Path | str,
    *,
    size: tuple[int, int] | None = None,
    any_size: bool = False,
    orientation: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
) -> Prepared:
    """Write the scans in `input` to the new folder `output`. Needs the dataset, or only a model trained on it.

    `input` is an image, a DICOM folder, a folder of either, or a pattern with `{case}`; one pattern per channel.
    Where a 2D dataset was not scaled, images far from its size need `size`, or `any_size` to stay as they are.
    A model that does not say how its training volumes were stored needs their `orientation`, such as 'RAS'.
    """
    layout, channels = layout_of(Dataset.find(dataset))
    layout = _with_options(layout, size, orientation)
    output = Path(output).absolute()
    _check_output(output, overwrite)
    faults = Faults()
    skipped: list[Path] = []
    inputs = [str(own) for own in ([input] if isinstance(input, Path | str) else input)]
    scans = find_scans(inputs, len(channels), layout.reading.dimensions == 2, faults, skipped)
    checked = map_cases(partial(_check, layout, any_size), list(scans.values()), "Reading headers", workers=workers)
    faults += [own for own in checked if isinstance(own, str)]
    faults.raise_any()
    grids = {case: grid for case, grid in zip(scans, checked, strict=True) if isinstance(grid, Grid)}
    with new_folder(output) as staging:
        results = map_cases(
            partial(_write, layout, channels, staging),
            [(case, scans[case], grid) for case, grid in grids.items()],
            "Preparing",
            workers=workers,
            bytes_each=max(prod(grid.shape) for grid in grids.values()) * BYTES_PER_VOXEL * len(channels),
        )
        Faults(fault for own in results for fault in own).raise_any()
        originals = {
            case: {
                "path": str(scans[case][0]),
                "shape": grid.shape,
                "affine": grid.affine.tolist(),
                "located": grid.located,
            }
            for case, grid in grids.items()
        }
        write_json(staging / ORIGINALS_FILE, {"ending": layout.ending, "channels": len(channels), "cases": originals})
    return Prepared({case: paths[0] for case, paths in scans.items()}, skipped)


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Yield a hidden folder that takes the place of `output` once the block has succeeded."""
    output = output.resolve()
    staging = (output if output.exists() else output.parent) / f".unfinished-{uuid.uuid4().hex[:8]}"
    staging.mkdir(parents=True)
    try:
        yield staging
        if staging.parent != output:
            staging.rename(output)
            return
        # The folder itself stays, as it may be a mount point or a shell's working directory.
        for old in output.iterdir():
            if not old.name.startswith("."):
                old.unlink()
        for new in staging.iterdir():
            shutil.move(new, output)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def visible_files(folder: Path) -> set[str]:
    if folder.exists() and not folder.is_dir():
        raise RampError(f"{folder} is a file. Name a new folder.")
    return {path.name for path in folder.glob("[!.]*")}


def _with_options(layout: Layout, size: tuple[int, int] | None, orientation: str | None) -> Layout:
    reading = layout.reading
    if reading.dimensions == 3 and layout.ending in PICTURES:
        raise RampError("The dataset is of 3D TIFF files, which cannot be written. Name the scans as nnU-Net asks.")
    if size is not None:
        if reading.sides is None or min(size) < 1 or prod(size) > MAX_PIXELS:
            raise RampError("--size takes the rows and columns for a 2D dataset with no `size` or spacing of its own.")
        reading = Reading(dimensions=2, size=size)
    if reading.dimensions == 3 and reading.stack_axes is None and not layout.reorients:
        if orientation is None:
            raise RampError(
                "The model does not say in which orientation its training volumes were stored, and in another one its "
                "masks would be wrong. Ask its maker, and pass it, such as --orientation RAS."
            )
        reading = coded_axes(orientation)
    elif orientation is not None:
        raise RampError("--orientation is for a 3D model that does not say how to turn its scans. Leave it out here.")
    return replace(layout, reading=reading)


def _check_output(output: Path, overwrite: bool) -> None:
    if not (present := visible_files(output)):
        return
    if ORIGINALS_FILE in present:
        earlier = read_json(output / ORIGINALS_FILE)
        suffixes = [f"_{index:04d}{earlier['ending']}" for index in range(earlier["channels"])]
        if present <= {ORIGINALS_FILE, *(case + suffix for case in earlier["cases"] for suffix in suffixes)}:
            if overwrite:
                return
            raise RampError(f"{output} holds scans that were prepared earlier. Name a new folder, or pass --overwrite.")
    raise RampError(f"{output} holds other files, which nnU-Net might take for scans. Name a new or empty folder.")


def _check(layout: Layout, any_size: bool, paths: tuple[Path, ...]) -> Grid | str:
    """The scan's grid, or its fault."""
    try:
        grid = scan_header(paths).grid
    except RampError as error:
        return str(error)
    if grid.is_2d != (layout.reading.dimensions == 2):
        kinds = ("2D image", "3D volumes") if grid.is_2d else ("3D volume", "2D images")
        return f"{paths[0]} is a {kinds[0]} ({grid.size}), and the dataset is of {kinds[1]}. Leave it out."
    if layout.needs_spacing and grid.has_blank_header:
        return (
            f"{paths[0]} gives no pixel spacing, by which nnU-Net scales this dataset's images. "
            "Pass the DICOM file, or save it as NIfTI or NRRD with its spacing."
        )
    sides = None if any_size else layout.reading.sides
    if sides is not None and not sides[0] / _FAR_OFF <= side(grid) <= sides[1] * _FAR_OFF:
        return (
            f"{paths[0]} is {grid.size} pixels, and the training images were about {sides[0]} to {sides[1]} a side. "
            "Scale it with --size ROWS COLUMNS, or pass --any-size if its pixels are as fine as theirs."
        )
    return grid


def _write(layout: Layout, channels: Sequence[str], folder: Path, job: tuple[str, tuple[Path, ...], Grid]) -> Faults:
    case, paths, grid = job
    faults = Faults()
    with faults.gathering():
        for index, voxels in enumerate(read_channels(paths, channels, grid)):
            try:
                layout.write(folder / f"{case}_{index:04d}", layout.image(voxels, grid), layout.grid(grid))
            except RampError as error:
                raise RampError(f"{paths[0]} {error}") from None
    return faults
