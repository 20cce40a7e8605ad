"""What a raw DICOM export holds, listed for a user who has yet to write a sources file."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nnunet_ramp.atomic import write_text
from nnunet_ramp.conversion.sources.dicom_source import dated, describe_outline_set
from nnunet_ramp.conversion.sources.roi_names import NameGroup, group_names
from nnunet_ramp.conversion.sources_text import draft_sources, printable, quoted
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.imaging.dicom.index import DicomIndex, Series, index_folder
from nnunet_ramp.imaging.dicom.series_choice import describe, pair_outline_sets
from nnunet_ramp.tables import aligned


@dataclass(frozen=True, repr=False)
class Inventory:
    """What `scan` found. Printing it gives the listing."""

    index: DicomIndex
    """The `series`, the `outline_sets` and the `damaged` files."""
    groups: list[NameGroup]
    """The ROI names, by the structure that they probably stand for."""
    draft: str
    """The text of a sources file."""

    @property
    def patients(self) -> list[str]:
        """Their ids, as the files give them."""
        index = self.index
        return sorted({own.tags.patient for own in index.series} | {own.patient for own in index.outline_sets})

    def __repr__(self) -> str:
        return f"<Inventory of {self.index.folder.name}: {self._totals}>"

    def __str__(self) -> str:
        index = self.index
        parts = [
            _section("Patients", _patient_lines(index)),
            _section("Series", _series_lines(index.series)),
            _section("ROI names by likely structure, and how many outline sets have each", _name_lines(self.groups)),
            _section("Damaged files", (f"{path} {fault}" for path, fault in index.damaged.items())),
            _section("Other files", (f"{kind}: {count}" for kind, count in index.others.most_common())),
        ]
        return "\n\n".join([*filter(None, parts), f"Found {self._totals}."])

    @property
    def _totals(self) -> str:
        counts = len(self.patients), len(self.index.outline_sets), len(self.index.damaged)
        words = ("patient", "outline set", "damaged file")
        patients, sets, damaged = (f"{n} {word}{'s' * (n != 1)}" for n, word in zip(counts, words, strict=True))
        return f"{patients}, {len(self.index.series)} series, {sets} and {damaged}"


def scan(
    folder: Path | str, output: Path | str | None = None, *, overwrite: bool = False, workers: int | None = None
) -> Inventory:
    """List the patients, series, outline sets and ROI names of a DICOM export, and draft a sources file for it.

    Only headers are read, and the files may have any names and lie in any subfolders.

    Args:
        folder: The export.
        output: Where to write the draft. Check it before you pass it to `convert`.
        overwrite: Replace a file that is already there.
        workers: How many processes read the headers. By default, one per core.

    Example:
        print(scan("export", "sources.toml"))
    """
    folder = Path(folder).expanduser().absolute()
    target = None if output is None else Path(output).expanduser().absolute()
    if target is not None and (target.is_dir() or not target.parent.is_dir()):
        raise RampError(f"Cannot write {target}. Name a file, such as sources.toml, in a folder that exists.")
    if target is not None and target.exists() and not overwrite:
        raise RampError(f"{target} exists, and may hold your edits. Name another file, or pass --overwrite.")
    index = index_folder(folder, workers)
    if not (index.series or index.outline_sets):
        damaged = f" These are damaged: {some_of(index.damaged)}." if index.damaged else ""
        raise RampError(
            f"{folder} holds no DICOM image that can be read.{damaged} Unpack any archives first. "
            "For other formats, write a sources file with `images`."
        )
    groups = group_names(own for own in index.outline_sets if not own.is_prediction)
    draft = draft_sources(index, groups, Path.cwd() if target is None else target.parent)
    if target is not None:
        write_text(target, draft)
    return Inventory(index, groups, draft)


def _section(title: str, lines: Iterable[str]) -> str:
    body = "".join(f"\n  {printable(line)}" for line in lines)
    return body and title + body


def _patient_lines(index: DicomIndex) -> Iterator[str]:
    lines: dict[str, list[str]] = {}
    drawn: dict[Series, list[str]] = {}
    lost = []
    for own, referred in pair_outline_sets(index).items():
        for series in referred:
            drawn.setdefault(series, []).append(f"    {describe_outline_set(own)}")
        if not referred:
            lost.append(own)
    for series in index.series:
        line = f"  {describe(series)}{dated(series.tags.date)}{_kind(series)}{', damaged' * bool(series.damaged)}"
        lines.setdefault(series.tags.patient, []).extend([line, *drawn.get(series, ())])
    for own in lost:
        lines.setdefault(own.patient, []).append(f"  {describe_outline_set(own)}; its series is not here")
    for patient in sorted(lines):
        yield from (patient or "(no id)", *lines[patient])


def _kind(series: Series) -> str:
    return "" if series.is_scan else ", localiser" if series.is_localiser else ", screenshot"


def _series_lines(series: Iterable[Series]) -> list[str]:
    counts = Counter(f"{own.tags.modality} '{own.tags.description}'{_kind(own)}" for own in series)
    return [f"{count:5}  {kind}" for kind, count in counts.most_common()]


def _name_lines(groups: Iterable[NameGroup]) -> list[str]:
    rows = [
        [
            printable(group.structure.name),
            f"{group.drawn} drawn" + f", {group.empty} empty" * bool(group.empty),
            ", ".join(f"{quoted(name)} {count}" for name, count in group.names.items()),
        ]
        for group in groups
    ]
    return aligned(rows).splitlines()
