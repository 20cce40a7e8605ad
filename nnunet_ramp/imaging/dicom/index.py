"""What a tree of DICOM files holds, told from the headers alone and whatever the files are called."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.dicom.entries import Entry, OutlineSet, SeriesTags, SliceTags, read_entries
from nnunet_ramp.imaging.image_files import ImageFiles
from nnunet_ramp.imaging.names import is_clutter
from nnunet_ramp.parallel import map_cases

_BATCH = 200
# MR scanners seldom mark a localiser in its ImageType.
_LOCALISER = re.compile(r"locali[sz]er|scout|topogram|scanogram|surview|^survey|(?<![a-z])loc$", re.IGNORECASE)
_IN_SPACE = ("CT", "MR", "PT")


@dataclass(frozen=True, eq=False)
class Series:
    """One image: a volume, or a single picture. Each echo of a DICOM series counts as a series of its own."""

    id: str
    """A hash that names it to the user. It gives nothing away, and does not change when the folder grows."""
    tags: SeriesTags
    image: ImageFiles
    instances: frozenset[str]
    """The SOPInstanceUIDs."""
    slices: int
    image_type: tuple[str, ...]
    echo: int
    """The rank of its echo time within the DICOM series, from 1."""
    acquisition: int | None
    told_apart_by: tuple[str, ...]
    """Which of these three differ from other parts of its DICOM series."""
    is_localiser: bool
    is_screenshot: bool
    damaged: tuple[Path, ...]
    """Its files that are cut short."""

    @property
    def is_scan(self) -> bool:
        return not (self.is_localiser or self.is_screenshot)


@dataclass(frozen=True, eq=False)
class DicomIndex:
    folder: Path
    series: list[Series]
    outline_sets: list[OutlineSet]
    damaged: dict[Path, str]
    """What is wrong with each file that cannot be read."""
    others: Counter[str]
    """How many files are of another kind, such as RTDOSE, or no DICOM at all."""


def index_folder(folder: Path, workers: int | None = None) -> DicomIndex:
    """The series and outline sets in and below `folder`, or in one file. A copy of a file counts once."""
    if not folder.exists():
        raise RampError(f"There is no folder {folder}. Check the path.")
    unlisted: list[OSError] = []
    index = index_files(folder, list(files_below(folder, unlisted.append)), workers)
    index.damaged.update({Path(error.filename): f"cannot be listed ({error.strerror})." for error in unlisted})
    return index


def index_files(folder: Path, files: Sequence[Path], workers: int | None = None) -> DicomIndex:
    """`index_folder` for only these of the folder's files."""
    damaged: dict[Path, str] = {}
    batches = [files[start : start + _BATCH] for start in range(0, len(files), _BATCH)]
    read = map_cases(
        read_entries, batches, f"Reading the headers of {len(files):,} files", workers=workers, unit="batch"
    )
    images: dict[tuple[str, ...], list[Entry]] = {}
    outline_sets: dict[str, OutlineSet] = {}
    others: Counter[str] = Counter()
    for entry in (entry for batch in read for entry in batch):
        if entry.fault:
            damaged[entry.path] = entry.fault
        if entry.outlines:
            outline_sets.setdefault(entry.outlines.id, entry.outlines)
        elif entry.tags:
            # Pictures with no place in space, such as the two views of a radiograph, make up no volume.
            alone = "" if entry.planes[0].position else entry.instance
            images.setdefault((entry.tags.patient, entry.tags.study, entry.tags.uid, alone), []).append(entry)
        elif not entry.fault:
            others[entry.kind] += 1
    outlined = frozenset().union(*(own.refers_to for own in outline_sets.values()))
    series = [own for identity, entries in images.items() for own in _series(folder, identity, entries, outlined)]
    series.sort(key=lambda own: (own.tags.patient, own.tags.date, own.tags.study, own.tags.number or 0, own.tags.uid))
    return DicomIndex(
        folder, series, sorted(outline_sets.values(), key=lambda own: (own.date, own.id)), damaged, others
    )


def files_below(
    top: Path, onerror: Callable[[OSError], None] | None = None, unless_beside: Collection[str] = ()
) -> Iterator[Path]:
    """The file, or a folder's files at any depth. Hidden ones are left out, as is a folder with an `unless_beside`."""
    if top.is_file():
        yield top
        return
    visited = set()
    for where, folders, files in os.walk(top, onerror=onerror, followlinks=True):
        if (real := os.path.realpath(where)) in visited or any(name in files for name in unless_beside):
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        folder = Path(where)
        yield from (folder / name for name in sorted(files) if not is_clutter(name))


def _series(
    folder: Path, identity: tuple[str, ...], entries: Sequence[Entry], outlined: Collection[str]
) -> Iterator[Series]:
    # Of two copies of a file, a whole one comes last and is kept.
    copies = {(own.instance, own.planes[0]): own for own in sorted(entries, key=lambda own: not own.fault)}
    entries = sorted(copies.values(), key=lambda own: own.path)
    tags = entries[0].tags
    assert tags is not None
    planes = [(entry, index, plane) for entry in entries for index, plane in enumerate(entry.planes)]
    proper = [own for own in planes if "LOCALIZER" not in own[2].image_type]
    directions = Counter(plane.direction for _, _, plane in proper)
    several_ways = max(directions.values(), default=0) <= len(proper) / 2
    is_localiser = several_ways or bool(_LOCALISER.search(tags.description) and tags.uid not in outlined)
    fields = () if is_localiser else _telling_fields(plane for _, _, plane in proper)
    parts: dict[tuple[object, ...], list[tuple[Entry, int, SliceTags]]] = {}
    for own in proper if fields else planes:
        parts.setdefault(tuple(getattr(own[2], field) for field in fields), []).append(own)
    echoes = sorted({plane.echo for _, _, plane in proper}) if "echo" in fields else []
    for key, members in sorted(parts.items(), key=lambda item: _order(item[1][0][2])):
        name = hashlib.sha256(repr((identity, key)).encode()).hexdigest()[:12]
        files = {entry.path: entry for entry, _, _ in members}
        whole = len(members) == sum(len(entry.planes) for entry in files.values())
        frames = () if whole else tuple(sorted({index for _, index, _ in members}))
        plane = (members if fields else proper or planes)[0][2]
        yield Series(
            id=name,
            tags=tags,
            image=ImageFiles(folder, tuple(files), frames, label=f"series {name}"),
            instances=frozenset(entry.instance for entry in files.values()),
            slices=len(members),
            image_type=plane.image_type,
            echo=echoes.index(plane.echo) + 1 if echoes else 1,
            acquisition=plane.acquisition,
            told_apart_by=fields,
            is_localiser=is_localiser,
            is_screenshot=tags.modality in _IN_SPACE and (plane.position is None or tags.in_colour),
            damaged=tuple(path for path, entry in files.items() if entry.fault),
        )


def _telling_fields(planes: Iterable[SliceTags]) -> tuple[str, ...]:
    """What differs between images at one position. Elsewhere these may vary from slice to slice, and mean nothing."""
    first: dict[object, SliceTags] = {}
    pairs = [(first.setdefault(plane.position, plane), plane) for plane in planes]
    fields = ("acquisition", "echo", "image_type")
    return tuple(field for field in fields if any(getattr(one, field) != getattr(other, field) for one, other in pairs))


def _order(plane: SliceTags) -> tuple[object, ...]:
    """Echo by echo, with the magnitude before the phase."""
    return plane.echo, plane.acquisition or 0, not {"M", "MAGNITUDE"} & set(plane.image_type), plane.image_type
