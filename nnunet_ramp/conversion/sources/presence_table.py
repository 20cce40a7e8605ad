"""The presence table: which structures a case shows, and in which slices."""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

from nnunet_ramp.annotation.table import SliceRange
from nnunet_ramp.conversion.sources.spreadsheets import UNCALCULATED, Rows, candidate_tables
from nnunet_ramp.errors import Faults, RampError, some_of
from nnunet_ramp.imaging.grid import Header
from nnunet_ramp.imaging.names import ENDING, file_name, plain

Cell = bool | range | None
"""Present, absent, present in these slices (counted from 0), or unknown."""

# A spreadsheet writes TRUE and FALSE in the language that it runs in.
_WORDS: dict[str, Cell] = {
    **dict.fromkeys(["yes", "y", "true", "t", "present", "ja", "j", "oui", "si", "sí", "sì"], True),
    **dict.fromkeys(["no", "n", "false", "f", "absent", "nein", "nee", "non"], False),
    **dict.fromkeys(["wahr", "waar", "vrai", "verdadero", "verdadeiro", "vero"], True),
    **dict.fromkeys(["falsch", "onwaar", "faux", "falso"], False),
    **dict.fromkeys(["", "?", "unknown", "na", "n/a", "#n/a", "nan", "null"]),
}
_CASE_HEADINGS = ("case", "caseid", "casename", "cases", "id", "name", "image", "scan", "file", "filename")


def read_presence(
    path: Path,
    structures: Sequence[str],
    cases: Mapping[str, tuple[str, str]],
    faults: Faults,
    notes: list[str],
    private: bool = False,
) -> dict[str, dict[str, Cell]]:
    """The cells by case and structure. `cases` gives each case's source, and its name in the user's files.

    With `private`, the table may name patients by their ids, which the notes then do not quote.
    """
    rows, start = _find_table(path, structures)
    headings = [plain(cell) for cell in rows[start]]
    columns = {name: headings.index(plain(name)) for name in structures if plain(name) in headings}
    faults += [f"{path} has two columns for {name}. Keep one." for name in columns if headings.count(plain(name)) > 1]
    source_column = headings.index("source") if "source" in headings and "source" not in columns else None
    body = {
        number: row + [""] * (len(headings) - len(row))
        for number, row in enumerate(rows[start + 1 :], start + 2)
        if any(row) and row != rows[start]
    }
    index = _CaseIndex(cases)
    others = [column for column in range(len(headings)) if column not in (*columns.values(), source_column)]
    case_column = _case_column(path, headings, others, list(body.values()), index)
    if UNCALCULATED in rows[start]:
        raise RampError(f"{path} has a heading that is a formula with no stored result. Type it in.")
    unused = [rows[start][column] for column in others if column != case_column and headings[column]]
    without_column = {plain(name): name for name in structures if name not in columns}
    for heading in unused:
        if close := get_close_matches(plain(heading), without_column, n=1, cutoff=0.8):
            faults.append(f"{path} has a column '{heading}'. Rename it to '{without_column[close[0]]}', or remove it.")
    if unused:
        notes.append(f"Columns of {path.name} that name no structure, left out: {some_of(unused, 20)}")

    cells: dict[str, dict[str, Cell]] = {}
    strangers = {}
    for number, row in body.items():
        text = row[case_column]
        matches = index.find(text, "" if source_column is None else row[source_column])
        if any(row[column] == UNCALCULATED for column in range(len(headings)) if rows[start][column] not in unused):
            faults.append(f"{path} has formulas with no stored result. Open it in a spreadsheet program, and save it.")
        elif not matches:
            strangers[number] = f"'{text[:60]}' (row {number})"
        elif len(matches) > 1:
            faults.append(f"{path}, row {number}: '{text}' may be {' or '.join(matches)}. Write the whole name.")
        elif any(row[len(headings) :]):
            faults.append(f"{path}, row {number} has more cells than the header. Quote cells that hold a comma.")
        else:
            own = cells.setdefault(matches[0], {})
            for name, column in columns.items():
                with faults.gathering():
                    cell = _parse(row[column], f"{path}, row {number}, {name}")
                    if own.get(name) is None:
                        own[name] = cell
                    elif cell not in (None, own[name]):
                        raise RampError(f"{path}, row {number} contradicts an earlier row on {name} in {matches[0]}.")
    if len(strangers) == len(body):
        found = some_of(strangers.values(), 3) or "nothing"
        faults.append(f"No row of {path} names a case such as {some_of(cases, 3)}. It has {found}.")
    elif strangers:
        listing = some_of(strangers if private else strangers.values(), 20)
        notes.append(f"Rows of {path.name} that name no case, left out: {listing}")
    return cells


def weak_labels(cells: Mapping[str, Cell], header: Header, case: str) -> dict[str, bool | SliceRange]:
    """A case's cells, with ranges along the first axis of its array."""
    labels: dict[str, bool | SliceRange] = {}
    for name, cell in cells.items():
        if isinstance(cell, range):
            where = f"The presence table puts {name} of {case} in slices {cell.start + 1}..{cell.stop}, but"
            labels[name] = _slice_range(cell, header, where)
        elif cell is not None:
            labels[name] = cell
    return labels


def _slice_range(cell: range, header: Header, where: str) -> SliceRange:
    slices = header.slices
    length = (header.grid if slices is None else slices).shape[0]
    if header.grid.is_2d:
        raise RampError(f"{where} the image is 2D. Write yes.")
    numbers = list(range(length) if slices is None else slices.numbers or ())
    ascending = sorted(set(numbers))
    if not numbers or ascending not in (numbers, numbers[::-1]):
        raise RampError(f"{where} the series' InstanceNumbers do not follow its slices. Write yes.")
    if ascending[0] not in (0, 1) or ascending[-1] - ascending[0] >= length:
        raise RampError(
            f"{where} the series' {length} slices have the InstanceNumbers {ascending[0]} to {ascending[-1]}, so the "
            "range may count slices that are not there. Export the whole series, or write yes."
        )
    if cell.stop > length:
        raise RampError(f"{where} the image has {length}. Mend the range.")
    from_end = numbers != ascending
    span = range(length - cell.stop, length - cell.start) if from_end else cell
    span = span if slices is None else slices.range_on_grid(span)
    return SliceRange(axis=0, start=span.start, stop=span.stop, from_end=from_end)


class _CaseIndex:
    """Finds a case by its name as typed, then whatever the letter case, then as a spreadsheet rewrites a number."""

    def __init__(self, cases: Mapping[str, tuple[str, str]]) -> None:
        self._sources = {case: plain(source) for case, (source, _) in cases.items()}
        self._cases: dict[tuple[int, str], dict[str, None]] = {}
        for case, (_, given) in cases.items():
            for spelling in (*self._spellings(case), *self._spellings(given)):
                self._cases.setdefault(spelling, {})[case] = None

    def find(self, text: str, source: str = "") -> list[str]:
        for spelling in (*self._spellings(text), *self._spellings(ENDING.sub("", text))):
            found = [case for case in self._cases.get(spelling, ()) if plain(source) in ("", self._sources[case])]
            # A spreadsheet turns 007 into 7, so 7 cannot be trusted while there is a 007.
            if found and spelling[0] == 0 and not text.startswith("0") and text.isdecimal():
                return [case for case in self._cases[2, text] if plain(source) in ("", self._sources[case])]
            if found:
                return found
        return []

    @staticmethod
    def _spellings(text: str) -> Iterable[tuple[int, str]]:
        yield 0, text
        yield 1, file_name(text).casefold()
        if number := re.fullmatch(r"'?0*(\d+)(?:[.,]0+)?", text):
            yield 2, number[1]


def _find_table(path: Path, structures: Sequence[str]) -> tuple[Rows, int]:
    """The table, and the index of its header: the row that names the most structures beside something else."""
    names = set(map(plain, structures))
    found = []
    for rows in candidate_tables(path):
        scores = [
            (sum(cell in names for cell in cells), any(cell in _CASE_HEADINGS for cell in cells), -number)
            for number, cells in enumerate([plain(cell) for cell in row] for row in rows[:100])
            if len(cells) > 1 and names.intersection(cells)
        ]
        if scores:
            found.append((rows, -max(scores, key=lambda score: (score[1], score[0], score[2]))[-1]))
    if not found:
        raise RampError(f"{path} has no header row with a case column and one for any of: {some_of(structures)}.")
    if any(rows != found[0][0] for rows, _ in found):
        raise RampError(f"{path} holds several tables that name structures. Keep one sheet, with one delimiter.")
    return found[0]


def _case_column(path: Path, headings: list[str], columns: list[int], rows: Rows, index: _CaseIndex) -> int:
    for heading in _CASE_HEADINGS[:4]:
        if heading in headings and headings.index(heading) in columns:
            return headings.index(heading)
    # Row numbers look like case names too, so a second column that could be meant is not guessed at.
    candidates = [column for column in columns if any(index.find(row[column]) for row in rows)] or columns
    if len(candidates) != 1:
        raise RampError(f"{path} has no column that clearly names the cases. Head that column 'case'.")
    return candidates[0]


def _parse(text: str, where: str) -> Cell:
    word = text.casefold()
    if word in _WORDS:
        return _WORDS[word]
    if number := re.fullmatch(r"([01])([.,]0+)?", word):
        return number[1] == "1"
    if ends := re.fullmatch(r"(\d{1,9})\s*(?:\.{2,3}|[-\u2013\u2026]|to)\s*(\d{1,9})", word):
        first, last = int(ends[1]), int(ends[2])
        if not 1 <= first <= last:
            raise RampError(f"{where}: '{text}' is no range. Slices count from 1, and the lower number comes first.")
        return range(first - 1, last)
    raise RampError(
        f"{where}: '{text[:60]}' is not yes, no, empty, or slices such as 12..40 (12..12 for one). "
        "A spreadsheet turns 3-12 into a date, but leaves 3..12 alone."
    )
