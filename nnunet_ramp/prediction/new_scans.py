"""The scans in whatever a user points `prepare` at."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nnunet_ramp.errors import Faults, RampError, blaming
from nnunet_ramp.imaging.dicom import headers as dicom
from nnunet_ramp.imaging.names import ENDING, file_name, is_clutter
from nnunet_ramp.imaging.patterns import Finder, check_unique, given_names, pair_channels

ORIGINALS_FILE = "originals.json"
"""In a prepared folder: each case's original path and grid."""


def find_scans(
    inputs: Sequence[str], channels: int, flat: bool, faults: Faults, skipped: list[Path]
) -> dict[str, tuple[Path, ...]]:
    """Each case's image files. `flat` takes each DICOM file for an image, not for a slice."""
    named: list[tuple[str, tuple[Path, ...]]] = []
    if any("{case}" in text for text in inputs):
        if len(inputs) not in (1, channels):
            raise RampError(
                f"The dataset has {channels} channels, and {len(inputs)} patterns were given. Give one each."
            )
        finder = Finder(Path.cwd())
        paired = pair_channels([finder.find(text) for text in inputs], faults)
        named = list(zip(given_names(paired), paired.values(), strict=True))
    else:
        found = [item for text in inputs for item in _walk(Path(text).expanduser().absolute(), flat, faults, skipped)]
        if found and all(re.search(r"._000\d$", name) for name, _ in found) and found[0][0].endswith("_0000"):
            named = _by_channel_suffix(found, channels, faults)
        else:
            named = [(name, (path,)) for name, path in found]
    named = [(file_name(name), paths) for name, paths in named]
    check_unique(((name, paths[0]) for name, paths in named), faults)
    if not named and not faults:
        raise RampError(
            f"There is no scan in {', '.join(inputs)}. Name an image, a folder, or a pattern with {{case}}."
        )
    return dict(named)


def _by_channel_suffix(
    found: list[tuple[str, Path]], channels: int, faults: Faults
) -> list[tuple[str, tuple[Path, ...]]]:
    cases: dict[str, list[tuple[int, Path]]] = {}
    for name, path in found:
        cases.setdefault(name[:-5], []).append((int(name[-1]), path))
    complete = []
    for name, files in cases.items():
        numbers, paths = zip(*sorted(files), strict=True)
        if numbers in ((0,), tuple(range(channels))):
            complete.append((name, paths))
        else:
            faults.append(
                f"{paths[0]} is one of {len(paths)} files numbered like channels, and the dataset has {channels}. "
                "Give a pattern with {case} for each channel."
            )
    return complete


def _walk(top: Path, flat: bool, faults: Faults, skipped: list[Path]) -> list[tuple[str, Path]]:
    if not top.exists():
        raise RampError(f"There is no file or folder {top}. Check the path.")
    if top.is_file():
        return [(ENDING.sub("", top.name), top)]
    found, visited = [], set()
    for where, folders, files in os.walk(top, followlinks=True):
        folder = Path(where)
        if ORIGINALS_FILE in files or folder.resolve() in visited:
            folders.clear()
            continue
        visited.add(folder.resolve())
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        prefix, series = folder.relative_to(top).parts, False
        for path in (folder / name for name in sorted(files) if not is_clutter(name)):
            ending = match[0].lower() if (match := ENDING.search(path.name)) else ""
            with faults.gathering(), blaming(path):
                is_dicom = ending in (".dcm", ".ima") or (not ending and dicom.is_dicom(path))
                if is_dicom and series:
                    continue
                if ending.startswith(".seg") or not (dicom.is_scan(dicom.open_file(path)) if is_dicom else ending):
                    skipped.append(path)
                elif is_dicom and not flat and int(dicom.open_file(path).get("NumberOfFrames") or 1) == 1:
                    series = True
                    found.append(("_".join(prefix) or top.resolve().name, folder))
                else:
                    found.append(("_".join((*prefix, ENDING.sub("", path.name))), path))
    return found
