"""Which series of an export make up each scan, and which outline sets belong to it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict

from nnunet_ramp.arguments import as_list
from nnunet_ramp.errors import Faults, RampError, some_of
from nnunet_ramp.imaging.dicom.entries import OutlineSet
from nnunet_ramp.imaging.dicom.index import DicomIndex, Series
from nnunet_ramp.imaging.image_files import ImageFiles
from nnunet_ramp.imaging.names import are_colours, contrast_in, fits, modalities_of, starts_a_word

_LISTED = 12
_IMAGE_TYPES = {"magnitude": "M", "phase": "P"}


class SeriesFilter(BaseModel):
    """What a channel's series must be like."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    modality: str | None = None
    description: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """Texts with the wildcards * and ?, of which one must fit."""
    image_type: str | None = None
    """One of the words of ImageType, or 'magnitude' or 'phase'."""
    echo: int | None = None
    acquisition: int | None = None
    number: int | None = None

    def admits(self, series: Series) -> bool:
        tags, word = series.tags, self.image_type or ""
        return (
            (not self.modality or tags.modality in (modalities_of(self.modality) or [self.modality.upper()]))
            and (not self.description or any(fits(tags.description, own) for own in self.description))
            and (not word or bool({word.upper(), _IMAGE_TYPES.get(word.lower())} & set(series.image_type)))
            and self.echo in (None, series.echo)
            and self.acquisition in (None, series.acquisition)
            and self.number in (None, tags.number)
        )


@dataclass(frozen=True, eq=False)
class DicomScan:
    series: tuple[Series, ...]
    """One for each channel, or a single colour picture."""
    outline_sets: dict[OutlineSet, int]
    """Each with the channel that it was drawn on."""

    @property
    def name(self) -> str:
        return self.series[0].id

    @property
    def images(self) -> tuple[ImageFiles, ...]:
        return tuple(own.image for own in self.series)


def describe(series: Series) -> str:
    """One line by which a user knows the series. It names no patient."""
    tags = series.tags
    facts = [f"{tags.modality} '{tags.description}'", f"{series.slices} image{'s' * (series.slices > 1)}"]
    facts += [f"number {tags.number}"] * (tags.number is not None)
    if "echo" in series.told_apart_by:
        facts.append(f"echo {series.echo}")
    if "acquisition" in series.told_apart_by:
        facts.append(f"acquisition {series.acquisition}")
    if "image_type" in series.told_apart_by:
        facts.append(f"image type {'/'.join(series.image_type)}")
    return f"{series.id}  {', '.join(facts)}"


def pair_outline_sets(index: DicomIndex, by_frame: bool = False) -> dict[OutlineSet, list[Series]]:
    """The series that each outline set refers to, which are none if the export lacks them.

    A set that refers to no series may lie on any in its frame of reference. With `by_frame`, so may a set whose
    references lead nowhere.
    """
    by_uid: dict[str, list[Series]] = {}
    by_place: dict[tuple[str, str], list[Series]] = {}
    referred = frozenset().union(*(own.refers_to for own in index.outline_sets))
    for series in (own for own in index.series if own.is_scan):
        by_place.setdefault((series.tags.patient, series.tags.frame), []).append(series)
        for uid in (series.tags.uid, *series.instances & referred):
            by_uid.setdefault(uid, []).append(series)
    pairs = {}
    for own in index.outline_sets:
        found = list(dict.fromkeys(series for uid in sorted(own.refers_to) for series in by_uid.get(uid, ())))
        # Some anonymisers give every patient the same UIDs.
        found = [series for series in found if series.tags.patient == own.patient] or (
            found if len({series.tags.patient for series in found}) == 1 else []
        )
        if named := [series for series in found if series.instances & own.refers_to]:
            # The echoes of one acquisition show the same anatomy. Other acquisitions and other pictures do not.
            taken = {(series.tags.uid, series.acquisition) for series in named if series.slices > 1}
            found = [series for series in found if series in named or (series.tags.uid, series.acquisition) in taken]
        if not found and (by_frame or not own.refers_to):
            found = [series for frame in sorted(own.frames) for series in by_place.get((own.patient, frame), ())]
        pairs[own] = found
    return pairs


def choose_scans(
    index: DicomIndex,
    channels: Sequence[str],
    filters: Sequence[SeriesFilter] = (),
    *,
    faults: Faults,
    notes: list[str],
    every_series: bool = False,
    flat: bool | None = None,
    use: Collection[str] = (),
    skip: Collection[str] = (),
    by_frame: bool = False,
    doubts: list[Sequence[Series]] | None = None,
) -> list[DicomScan]:
    """The scans of an export. Each study that leaves a doubt adds one fault, and gives no scan.

    A channel takes the series that fit its filter, or else its name. Of several in one study, those in `use` are
    taken, or else those that are outlined, or else all if `every_series` is set. `flat` asks for 2D images or for
    volumes; by default they are volumes if there are any. The series of each open choice are added to `doubts`.
    """
    wanted = _Channels(channels, filters)
    usable = [own for own in index.series if own.is_scan and own.id not in skip]
    if flat is None:
        flat = all(own.slices == 1 for own in wanted.candidates(0, usable))
    drawn: dict[Series, list[OutlineSet]] = {}
    for outline_set, referred in pair_outline_sets(index, by_frame).items():
        for series in referred:
            drawn.setdefault(series, []).append(outline_set)
    studies: dict[str, dict[str, list[Series]]] = {}
    for series in usable:
        if (series.slices == 1) == flat:
            studies.setdefault(series.tags.patient, {}).setdefault(series.tags.study, []).append(series)

    scans, passed_over = [], []
    for patient in studies.values():
        for study in patient.values():
            options = wanted.candidates(0, study)
            firsts, undecided = (options, []) if flat or every_series else _settle(options, use, drawn)
            passed_over += [own for own in options if own not in firsts]
            if undecided:
                faults.append(_question(channels[0], undecided))
                if doubts is not None:
                    doubts.append(undecided)
            for first in firsts:
                with faults.gathering():
                    members = wanted.complete(first, [own for other in patient.values() for own in other], use)
                    # Of the channels that a set refers to, the first counts.
                    sets = {own: at for at in reversed(range(len(members))) for own in drawn.get(members[at], ())}
                    scans.append(DicomScan(members, sets))
    notes += _remarks(index, channels, scans, passed_over)
    return scans


class _Channels:
    def __init__(self, names: Sequence[str], filters: Sequence[SeriesFilter]) -> None:
        self._names, self._filters = ["colour"] if are_colours(names) else names, filters

    def candidates(self, channel: int, pool: Sequence[Series]) -> list[Series]:
        name, given = self._names[channel], self._filters[channel] if self._filters else SeriesFilter()
        if (modalities := modalities_of(name)) and not given.modality:
            pool = [own for own in pool if own.tags.modality in modalities]
        if given.model_dump(exclude={"modality"}, exclude_defaults=True):
            return [own for own in pool if given.admits(own)]
        pool = [own for own in pool if given.admits(own) and not own.tags.uncorrected]
        if contrast := contrast_in(name):
            pool = [own for own in pool if contrast_in(own.tags.description) in (contrast, "")]
        elif modalities or given.modality:
            return pool
        if named_so := [own for own in pool if starts_a_word(name, own.tags.description)]:
            return named_so
        if len(self._names) == 1:
            return list(pool)
        parts: dict[str, list[Series]] = {}
        for own in pool:
            parts.setdefault(own.tags.uid if own.told_apart_by else own.id, []).append(own)
        return [own[channel] for own in parts.values() if len(own) == len(self._names)]

    def complete(self, first: Series, patient: Sequence[Series], use: Collection[str]) -> tuple[Series, ...]:
        """`first`, and the series of the other channels that were scanned in the same place."""
        members, tags = [first], first.tags
        beside = [own for own in patient if own.tags.frame == tags.frame]
        beside = [own for own in beside if tags.frame or own.tags.study == tags.study]
        for channel, name in list(enumerate(self._names))[1:]:
            options = [own for own in self.candidates(channel, beside) if own not in members]
            if not options:
                raise RampError(
                    f"No series in the frame of reference of this one fits the channel {name}:\n{_listing([first])}"
                )
            options = (
                [own for own in options if own.id in use]
                or [own for own in options if own.tags.uid == tags.uid]
                or [own for own in options if own.tags.study == tags.study]
                or options
            )
            if len(options) > 1:
                raise RampError(_question(name, options))
            members.append(options[0])
        return tuple(members)


def _settle(
    options: list[Series], use: Collection[str], drawn: dict[Series, list[OutlineSet]]
) -> tuple[list[Series], list[Series]]:
    """The series to take, or else those between which the user must choose."""
    if chosen := [own for own in options if own.id in use]:
        return chosen, []
    if len(options) < 2:
        return options, []
    outlined = [own for own in options if own in drawn]
    # A set that would fit two of them speaks for neither.
    if outlined and max(Counter(own for series in outlined for own in drawn[series]).values()) == 1:
        return outlined, []
    return [], outlined or options


def _question(channel: str, options: Sequence[Series]) -> str:
    return f"{len(options)} series of one patient fit the channel {channel}:\n{_listing(options)}"


def _listing(series: Sequence[Series]) -> str:
    lines = [f"  {describe(own)}, such as {own.image.members[0]}" for own in series[:_LISTED]]
    return "\n".join(lines + [f"  and {len(series) - _LISTED} more"] * (len(series) > _LISTED))


def _remarks(
    index: DicomIndex, channels: Sequence[str], scans: Sequence[DicomScan], passed_over: Sequence[Series]
) -> list[str]:
    def kinds(series: Iterable[Series]) -> str:
        counts = Counter(f"{own.tags.modality} '{own.tags.description}'" for own in series)
        return some_of((f"{kind} ({count})" for kind, count in counts.most_common()), 20)

    taken = {series for scan in scans for series in scan.series}
    groups = {
        f"Series taken for {name}": [scan.series[channel] for scan in scans if channel < len(scan.series)]
        for channel, name in enumerate(channels)
    }
    groups["Series beside an outlined or a chosen one, left out"] = [own for own in passed_over if own not in taken]
    groups["Localisers and screenshots, left out"] = [own for own in index.series if not own.is_scan]
    rest = set(index.series).difference(*groups.values())
    groups["Other series, left out"] = [own for own in index.series if own in rest]
    return [f"{title}: {kinds(series)}" for title, series in groups.items() if series]
