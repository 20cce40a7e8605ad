"""A copy of every draft, by which it is known again under any name, in any folder and in any format."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from nnunet_ramp.atomic import replacing
from nnunet_ramp.errors import blaming
from nnunet_ramp.imaging.channels import read_channels, scan_signature
from nnunet_ramp.imaging.grid import Grid
from nnunet_ramp.imaging.image_files import Image
from nnunet_ramp.imaging.mask_placement import Patch, cut_out
from nnunet_ramp.imaging.orientation import Axes, matching_axes
from nnunet_ramp.storage.folders import RAW

RECORDS = ".draft_records"
_NEIGHBOURS = 1.5
"""In voxels. It takes in the diagonals within a slice, and the next slice only where slices are thin."""


class Draft(NamedTuple):
    structure: str
    patch: Patch | None


@dataclass(frozen=True)
class ScanDrafts:
    """All that were ever written for one scan, on its grid."""

    grid: Grid
    drafts: Sequence[Draft] = ()

    def matching(self, patch: Patch | None) -> set[str]:
        """The structures with a draft that this outline is no correction of."""
        return {draft.structure for draft in self.drafts if is_unchanged(patch, draft.patch, self.grid)}


@dataclass(frozen=True)
class DraftRecords:
    folders: tuple[Path, ...] = ()

    @classmethod
    def of(cls, drafts: Path) -> Self:
        """Kept twice: the drafts folder travels with the sources, and `nnUNet_raw` outlives the drafts folder."""
        return cls(tuple(Path(own, RECORDS) for own in (drafts, os.environ.get(RAW)) if own))

    def add(self, signature: str, grid: Grid, draft: Draft) -> None:
        voxels = np.zeros(grid.shape, bool)
        if draft.patch:
            voxels[draft.patch.box] = draft.patch.voxels
        digest = hashlib.sha256(draft.structure.encode() + np.packbits(voxels).tobytes()).hexdigest()[:16]
        for folder in self.folders:
            (folder / _size(grid)).mkdir(parents=True, exist_ok=True)
            with replacing(folder / _size(grid) / f"{signature[:32]}-{digest}.npz") as scratch:
                np.savez_compressed(scratch, structure=draft.structure, voxels=voxels, affine=grid.affine)

    def for_scan(self, images: Sequence[Image], channels: Sequence[str], grid: Grid) -> ScanDrafts:
        """The scan is known by its voxels, which are read only if a scan of its size has a draft."""
        if not (folders := [own for folder in self.folders if (own := folder / _size(grid)).is_dir()]):
            return ScanDrafts(grid)
        signature = scan_signature(read_channels(images, channels, grid)[0])
        files = {path.name: path for folder in folders for path in folder.glob(f"{signature[:32]}-*.npz")}
        return ScanDrafts(grid, [_read(path, grid) for path in files.values()])


def is_unchanged(first: Patch | None, second: Patch | None, grid: Grid) -> bool:
    """Whether each mask lies within a voxel of the other. Some editors move an outline so far as they save it."""
    if first is None or second is None:
        return first is second
    starts = np.array([[side.start for side in own.box] for own in (first, second)])
    stops = np.add(starts, [first.voxels.shape, second.voxels.shape])
    if max(np.ptp(starts, axis=0).max(), np.ptp(stops, axis=0).max()) > 1:
        return False
    one, other = (
        np.pad(own.voxels, np.transpose([start - starts.min(axis=0), stops.max(axis=0) - stop]))
        for own, start, stop in zip((first, second), starts, stops, strict=True)
    )
    sides = 1 if grid.is_2d else np.where(grid.spacing > _NEIGHBOURS * np.median(grid.spacing), 2, 1)
    steps = np.moveaxis(np.indices((3, 3, 3)) - 1, 0, -1) * sides
    near = np.linalg.norm(steps, axis=-1) <= _NEIGHBOURS
    return not any((a & ~ndimage.binary_dilation(b, near)).any() for a, b in ((one, other), (other, one)))


def _size(grid: Grid) -> str:
    return "x".join(map(str, sorted(grid.shape)))


def _read(path: Path, grid: Grid) -> Draft:
    with blaming(path), np.load(path) as stored:
        voxels = stored["voxels"]
        # The scan may since have been saved in another orientation.
        axes = matching_axes(Grid(voxels.shape, stored["affine"], grid.located), grid) or Axes()
        return Draft(str(stored["structure"]), cut_out(axes.of_array(voxels)))
