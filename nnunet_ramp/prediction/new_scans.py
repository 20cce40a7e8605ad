"""The scans in whatever a user points `predict` or `prepare` at."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_ramp.arguments import as_list
from nnunet_ramp.errors import Faults, RampError
from nnunet_ramp.imaging.channels import scans_in
from nnunet_ramp.imaging.dicom.index import Series, files_below, index_files
from nnunet_ramp.imaging.dicom.series_choice import SeriesFilter, choose_scans, describe
from nnunet_ramp.imaging.image_files import Image, ImageFiles
from nnunet_ramp.imaging.names import ENDING, file_name
from nnunet_ramp.imaging.patterns import Finder, check_unique, given_names, pair_channels
from nnunet_ramp.storage.folders import PREDICTIONS_FILE

ORIGINALS_FILE = "originals.json"
"""In a prepared folder: each case's original path and grid."""
"""In a folder that `predict` wrote: the model and its labels."""

_Named = list[tuple[str, tuple[Image, ...]]]


@dataclass
class NewScans:
    """`flat` takes each DICOM file for an image, not for a slice. `anonymous` names no DICOM series by its path."""

    channels: Sequence[str]
    flat: bool
    anonymous: bool
    descriptions: Sequence[str] = ()
    """For each channel, what its DICOM series' description must fit."""
    cases: dict[str, tuple[Image, ...]] = field(default_factory=dict)
    skipped: list[Path] = field(default_factory=list)
    """The files that are no scans, or none for these channels."""
    faults: Faults = field(default_factory=Faults)

    def find(self, inputs: Path | str | Sequence[Path | str]) -> None:
        texts = [str(own) for own in as_list(inputs)]
        if len(self.descriptions) not in (0, len(self.channels)):
            raise RampError(f"Give one --series for each of the channels {', '.join(self.channels)}.")
        named: _Named = []
        if any("{case}" in text for text in texts):
            named = self._expanded(self._by_patterns(texts))
        else:
            images, others = [], []
            for top in (Path(text).expanduser().absolute() for text in texts):
                files = self._files(top)
                images += [(_path_name(top, path), path) for path in files if _is_image_file(path)]
                others.append((top, [path for path in files if not _is_image_file(path)]))
            named = self._expanded(self._by_channel_suffix(images))
            for top, files in others:
                named += self._series(top, files)
        named = [(file_name(name), images) for name, images in named]
        check_unique(((name, images[0]) for name, images in named), self.faults)
        if not named and not self.faults:
            raise RampError(
                f"There is no scan in {', '.join(texts)}. Name an image, a folder, or a pattern with {{case}}."
            )
        counts = Counter(name.casefold() for name, _ in named)
        self.cases = {
            name: images for name, images in sorted(named, key=lambda own: own[0]) if counts[name.casefold()] == 1
        }

    @property
    def _filters(self) -> list[SeriesFilter]:
        return [SeriesFilter(description=(text,)) for text in self.descriptions]

    def _files(self, top: Path) -> list[Path]:
        """All, but for those in folders that `prepare` or `predict` wrote."""
        if not top.exists():
            raise RampError(f"There is no file or folder {top}. Check the path.")

        def note(error: OSError) -> None:
            self.faults.append(f"Cannot list {error.filename}: {error.strerror}.")

        return list(files_below(top, note, unless_beside=(ORIGINALS_FILE, PREDICTIONS_FILE)))

    def _by_patterns(self, patterns: Sequence[str]) -> _Named:
        if len(patterns) not in (1, len(self.channels)):
            raise RampError(
                f"The dataset has {len(self.channels)} channels, but {len(patterns)} patterns. Give one each."
            )
        finder = Finder(Path.cwd())
        paired = pair_channels([finder.find(text) for text in patterns], self.faults)
        return list(zip(given_names(paired), paired.values(), strict=True))

    def _by_channel_suffix(self, found: list[tuple[str, Path]]) -> _Named:
        if not (found and all(re.search(r"._000\d$", name) for name, _ in found) and found[0][0].endswith("_0000")):
            return [(name, (path,)) for name, path in found]
        cases: dict[str, list[tuple[int, Path]]] = {}
        for name, path in found:
            cases.setdefault(name[:-5], []).append((int(name[-1]), path))
        complete: _Named = []
        for name, files in cases.items():
            numbers, paths = zip(*sorted(files), strict=True)
            if numbers in ((0,), tuple(range(len(self.channels)))):
                complete.append((name, paths))
            else:
                self.faults.append(
                    f"{paths[0]} is one of {len(paths)} files numbered like channels, and the dataset has "
                    f"{len(self.channels)}. Give a pattern with {{case}} for each channel."
                )
        return complete

    def _expanded(self, named: _Named) -> _Named:
        """One file may hold several channels or time points."""
        scans: _Named = []
        for name, images in named:
            with self.faults.gathering():
                scans += [(name + part, own) for part, own in scans_in(images, self.channels, self._filters).items()]
        return scans

    def _series(self, top: Path, files: list[Path]) -> _Named:
        """Every series that fits the channels. A patient with none is a fault, lest they be forgotten."""
        index = index_files(top, files)
        series = [part for own in index.series for part in (_pictures(own) if self.flat else [own])]
        faults = Faults()
        index = replace(index, series=series, outline_sets=[])
        scans = choose_scans(
            index, self.channels, self._filters, faults=faults, notes=[], every_series=True, flat=self.flat
        )
        taken = {path for scan in scans for image in scan.images for path in image.members}
        self.skipped += [path for path in files if path not in taken]
        self.faults += faults
        # A damaged file of a chosen series is named when that is read.
        self.faults += [f"{path} {fault}" for path, fault in index.damaged.items() if path not in taken]
        served = {scan.series[0].tags.patient for scan in scans}
        unserved: dict[str, list[Series]] = {}
        for own in (own for own in series if own.tags.patient not in served):
            unserved.setdefault(own.tags.patient, []).append(own)
        for held in unserved.values():
            if not any(each.id in fault for each in held for fault in faults):
                listing = "".join(f"\n  {describe(each)}" for each in held[:8])
                self.faults.append(
                    f"The patient of {held[0].image.members[0]} has no {'2D image' if self.flat else 'volume'} that "
                    f"fits {', '.join(self.channels)}, only:{listing}"
                )
        places = [self._place(scan.images[0]) for scan in scans]
        sharing = Counter(places)
        return [
            (scan.name if self.anonymous or sharing[place] > 1 else _path_name(top, place), scan.images)
            for scan, place in zip(scans, places, strict=True)
        ]

    def _place(self, image: ImageFiles) -> Path:
        return image.members[0] if len(image.members) == 1 else Path(os.path.commonpath(image.members))


def _pictures(series: Series) -> list[Series]:
    files = series.image.members
    if series.slices == 1 or len(files) < series.slices:
        return [series]
    return [
        replace(series, id=f"{series.id}_{number}", image=ImageFiles(path, (path,)), slices=1)
        for number, path in enumerate(files, 1)
    ]


def _is_image_file(path: Path) -> bool:
    """By its ending. DICOM files may have any name."""
    ending = ENDING.search(path.name)
    return ending is not None and not ending[0].lower().startswith((".seg", ".dcm", ".ima"))


def _path_name(top: Path, path: Path) -> str:
    parts = path.relative_to(top).parts or (top.resolve().name if top.is_dir() else top.name,)
    return "_".join((*parts[:-1], ENDING.sub("", parts[-1])))
