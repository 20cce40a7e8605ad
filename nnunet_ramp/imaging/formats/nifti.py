"""NIfTI, through nibabel: unlike ITK, it accepts slightly skew axes, and notices a truncated file or a full disk."""

import gzip
import os
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import UPRIGHT, Grid, Header, Raster, file_grid
from nnunet_ramp.imaging.orientation import is_sheared

_FLIP_RAS = np.diag([-1.0, -1, 1, 1])
_MILLIMETRES = {1: 1000.0, 3: 0.001}


def read_header(path: Path) -> Header:
    image: Any = nibabel.load(path, mmap=False)
    shape = tuple(int(length) for length in (*image.shape, 1, 1)[2::-1])
    header = image.header
    forms = [form for form, code in (header.get_sform(coded=True), header.get_qform(coded=True)) if code]
    pixdim = np.diag([*(*header.get_zooms(), 1, 1)[:3], 1.0])
    affines = [_FLIP_RAS @ form for form in forms] or [pixdim]
    used = 2 if shape[0] == 1 else 3
    scales = np.linalg.norm(affines[0][:3, :used], axis=0)
    two_spacings = not np.allclose(scales, pixdim.diagonal()[:used], rtol=0.01)
    if two_spacings and np.allclose(scales, 1, atol=1e-3):
        # ACDC's sform, for one, is a placeholder. ITK, and so nnU-Net, takes the spacing from pixdim.
        affines = affines[1:] or [affines[0] @ pixdim]
    for affine in affines:
        affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1)
        if shape[0] == 1 and not affine[:3, 2].any():
            affine[:3, 2] = np.cross(affine[:3, 0], affine[:3, 1])
    in_doubt = two_spacings or not np.allclose(affines[0], affines[-1], atol=0.02 * np.abs(affines[0][:3, :3]).max())
    grid = file_grid(shape, affines[0] @ UPRIGHT, spacing_only=not forms)
    # Only an sform can hold a tilt, so the others are no second opinion on it.
    if in_doubt and not is_sheared(grid):
        grid = replace(grid, in_doubt=True, qform=affines[-1] @ UPRIGHT)
    dtype = image.get_data_dtype()
    if dtype.kind not in "uif" and not (dtype.names and shape[0] == 1):
        raise RampError("holds colours or complex numbers. Save each channel as a file of its own.")
    scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)
    shown = np.dtype(np.uint8 if dtype.names else np.float32 if scaled else dtype).newbyteorder("=")
    return Header(grid, shown, time_points=prod(image.shape[3:4]), channels=prod(image.shape[4:]))


def read(path: Path, time: int = 0, channel: int = 0) -> Raster:
    header = read_header(path)
    image: Any = nibabel.load(path, mmap=False)
    stored = image.dataobj
    voxels = np.empty(header.grid.shape, stored.dtype if stored.dtype.names else header.dtype)
    # Slice by slice, as nibabel's own reading holds the volume twice, and scales in double precision.
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        file.seek(stored.offset + (channel * header.time_points + time) * voxels.size * stored.dtype.itemsize)
        for plane in voxels:
            values = np.frombuffer(file.read(plane.size * stored.dtype.itemsize), stored.dtype).reshape(plane.shape)
            plane[...] = values if (stored.slope, stored.inter) == (1, 0) else values * stored.slope + stored.inter
        # Only reading past the end makes gzip compare its checksum.
        file.read(1)
    if voxels.dtype.names:
        voxels = np.stack([voxels[name] for name in voxels.dtype.names], axis=-1)
    return Raster(voxels, header.grid)


def write(path: Path, voxels: NDArray[Any], grid: Grid) -> None:
    affine = _FLIP_RAS @ grid.affine @ UPRIGHT.T
    image = nibabel.Nifti1Image((voxels[0] if grid.needs_no_depth else voxels).T, affine, dtype=voxels.dtype)
    image.set_qform(affine, code=1)
    image.set_sform(affine, code=1)
    image.header.set_xyzt_units("mm")
    nibabel.save(image, path)


def check_whole(path: Path) -> None:
    """Raise if the file is shorter than its header says, or fails its checksum. No volume is held."""
    image: Any = nibabel.load(path, mmap=False)
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        if file.seek(0, os.SEEK_END) < image.dataobj.offset + prod(image.shape) * image.dataobj.dtype.itemsize:
            raise EOFError(path)
