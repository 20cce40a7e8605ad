"""The drafts folder: a subfolder for each case, with a file for each structure."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_ramp.conversion.drafts.records import RECORDS
from nnunet_ramp.conversion.sources.schema import Sources
from nnunet_ramp.conversion.sources.source_case import SourceCase
from nnunet_ramp.errors import blaming, some_of
from nnunet_ramp.imaging.dicom.headers import is_dicom
from nnunet_ramp.imaging.formats.readers import open_segments, read_raster
from nnunet_ramp.imaging.grid import Header, Raster
from nnunet_ramp.imaging.image_files import ImageFiles
from nnunet_ramp.imaging.mask_placement import Patch, place
from nnunet_ramp.imaging.mask_values import binary_mask
from nnunet_ramp.imaging.names import ENDING, file_name, fits, is_clutter


def drafts_folder(config: Sources, beside: Path) -> Path:
    return beside / os.path.expanduser(config.drafts)


def with_returned(cases: Sequence[SourceCase], folder: Path, notes: list[str]) -> list[SourceCase]:
    """The cases, each with the files in its subfolder."""
    is_ours = (folder / RECORDS).is_dir()
    # A loose pattern for images may match the drafts too.
    cases = [case for case in cases if not (is_ours and ImageFiles.of(case.images[0]).path.is_relative_to(folder))]
    held = {path.name: path for path in folder.glob("[!.]*") if path.is_dir()}
    found = [
        replace(case, drafts=(*case.drafts, *_mask_files(held.pop(case.name)))) if case.name in held else case
        for case in cases
    ]
    if held and is_ours:
        notes.append(f"Folders in {folder} that are named after no case, left out: {some_of(sorted(held))}")
    return found


def read_returned(
    file: Path, structures: Collection[str], scan: Header, notes: set[str]
) -> list[tuple[str, Patch | None]]:
    """The file's outlines of any of these structures. A file with one outline may be named after it instead."""
    stem = ENDING.sub("", file.name).removesuffix(".rtstruct")
    by_file = next((name for name in structures if fits(stem, name) or stem == file_name(name)), None)

    def placed(mask: Raster | None) -> Patch | None:
        return place(scan.slices.adopt(mask) if scan.slices else mask, scan.grid, notes) if mask else None

    with blaming(file):
        if (segments := open_segments(file)) is None:
            if by_file:
                return [(by_file, placed(binary_mask(read_raster(file))))]
            notes.add("Drafts folders with files that are named after no structure, which were left out")
            return []
        found = []
        for index, given in enumerate(segments.names):
            alone = by_file if len(segments.names) == 1 else None
            if name := next((name for name in structures if fits(given, name)), alone):
                found.append((name, placed(segments.draw(index, scan))))
            else:
                notes.add(f"Outlines among the drafts that are named '{given}', which is no structure, left out")
        return found


def _mask_files(folder: Path) -> list[Path]:
    """An editor's project files are none. What a planning system exports may have any name."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and not is_clutter(path.name))
    return [path for path in files if ENDING.search(path.name) or is_dicom(path)]
