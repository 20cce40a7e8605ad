"""Paths with `{case}`, `{patient}` and `*` in them."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from nnunet_ramp.errors import Faults, RampError, some_of
from nnunet_ramp.imaging.names import ENDING, ENDINGS, is_clutter

# The patient takes the shortest text that fits: too short a one merges patients, but too long a one splits them.
_FIELDS = {"{case}": "(?P<case>[^/]+)", "{patient}": "(?P<patient>[^/]+?)", "*": "[^/]*"}
_FIELD = re.compile(r"(\{[^{}]*\}|\*)")


@dataclass(frozen=True)
class Match:
    path: Path
    case: str
    patient: str | None


def expression(pattern: str, structure: str | None = None) -> re.Pattern[str]:
    """What the pattern matches. The ending's letter case does not matter, nor how the structure's name is spelt."""
    pattern = unicodedata.normalize("NFC", pattern)
    ending = found[0] if (found := ENDING.search(pattern)) else ".*" if pattern.endswith(".*") else ""
    parts, seen = [], set()
    for part in _FIELD.split(pattern.removesuffix(ending)):
        if part == "{structure}" and structure is not None:
            parts.append(f"(?i:{'[ _-]*'.join(map(re.escape, re.split('[ _-]+', structure)))})")
        elif part in _FIELDS:
            parts.append(f"(?P={part[1:-1]})" if part in seen and part != "*" else _FIELDS[part])
            seen.add(part)
        elif _FIELD.fullmatch(part):
            raise RampError(f"The pattern '{pattern}' has {part}. It may have {{case}}, {{patient}} and *.")
        else:
            parts.append(re.escape(part))
    any_ending = rf"(?<!\.seg)(?:\.seg)?{ENDINGS}"
    return re.compile(f"{''.join(parts)}(?i:{any_ending if ending == '.*' else re.escape(ending)})")


class Finder:
    """Finds files below one folder, listing each subfolder once however many patterns pass through it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._listings: dict[Path, list[str]] = {}

    def find(self, pattern: str, structure: str | None = None) -> list[Match]:
        if "{case}" not in pattern:
            raise RampError(f"The pattern '{pattern}' has no {{case}}. Put it where the names of the cases differ.")
        parts = PurePath(os.path.expanduser(pattern)).parts
        fixed = next(index for index, part in enumerate(parts) if _FIELD.search(part))
        base, rest = self._folder.joinpath(*parts[:fixed]), parts[fixed:]
        found: list[tuple[str, ...]] = [()]
        for part in rest:
            step = expression(part, structure)
            found = [
                (*names, name)
                for names in found
                for name in self._list(base.joinpath(*names))
                if step.fullmatch(unicodedata.normalize("NFC", name))
            ]
        whole = expression("/".join(rest), structure)
        return [
            Match(base.joinpath(*names), match["case"], match.groupdict().get("patient"))
            for names in found
            if (match := whole.fullmatch(unicodedata.normalize("NFC", "/".join(names))))
        ]

    def _list(self, folder: Path) -> list[str]:
        if folder not in self._listings:
            try:
                names = os.listdir(folder) if folder.is_dir() else []
            except OSError as error:
                raise RampError(f"Cannot list {folder}: {error.strerror}.") from None
            self._listings[folder] = sorted(name for name in names if not is_clutter(name))
        return self._listings[folder]


def pair_channels(matches: Sequence[Sequence[Match]], faults: Faults) -> dict[Match, tuple[Path, ...]]:
    """Each case's image files, from the matches of each channel's pattern."""
    cases = list(by_case(matches[0], matches[0], faults, []))
    strays: list[Path] = []
    channels = [by_case(own, cases, faults, strays) for own in matches]
    incomplete = [case for case in cases if not all(case in channel for channel in channels)]
    if lone := [case.path for case in incomplete] + strays:
        faults.append(f"Some channels of these cases are missing: {some_of(lone)}. Add them, or remove the cases.")
    return {case: tuple(channel[case] for channel in channels) for case in cases if case not in incomplete}


def given_names(cases: Iterable[Match]) -> list[str]:
    """`{case}`, after `{patient}` where it alone does not tell the cases apart (frame01 of each patient)."""
    cases = list(cases)
    unique = len({case.case for case in cases}) == len(cases)
    return [case.case if unique else f"{case.patient}_{case.case}" for case in cases]


def check_unique(names: Iterable[tuple[str, object]], faults: Faults) -> None:
    seen: dict[str, object] = {}
    for name, path in names:
        # Windows and macOS do not tell file names apart by letter case.
        if name.casefold() in seen:
            faults.append(f"{seen[name.casefold()]} and {path} would both be named {name}. Rename one of them.")
        seen[name.casefold()] = path


def by_case(matches: Sequence[Match], cases: Sequence[Match], faults: Faults, strays: list[Path]) -> dict[Match, Path]:
    by_patient = all(match.patient is not None for match in (*matches[:1], *cases[:1]))
    owners: dict[tuple[str, str | None], list[Match]] = {}
    for case in cases:
        owners.setdefault((case.case, case.patient if by_patient else None), []).append(case)
    paired: dict[Match, Path] = {}
    crowded: dict[Match, str] = {}
    for match in matches:
        own = owners.get((match.case, match.patient if by_patient else None))
        if own is None:
            strays.append(match.path)
        elif len({case.patient for case in own}) > 1:
            faults.append(f"{match.path} fits case {match.case} of several patients. Put {{patient}} in its pattern.")
        elif paired.setdefault(own[0], match.path) != match.path:
            crowded.setdefault(own[0], f"{paired[own[0]]} and {match.path} both match for case {match.case}.")
    faults += [f"{fault} Narrow the pattern. For a DICOM series, end it at the folder." for fault in crowded.values()]
    return paired
