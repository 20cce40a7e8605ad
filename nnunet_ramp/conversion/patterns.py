"""Paths with `{case}`, `{patient}` and `*` in them."""

import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path, PurePath

from nnunet_ramp.conversion.names import ENDING, ENDINGS, is_clutter
from nnunet_ramp.errors import RampError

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
