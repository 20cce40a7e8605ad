"""The cells of a CSV or xlsx file, as text."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnunet_ramp.conversion.sources.text_files import MAX_BYTES, check_small, read_text
from nnunet_ramp.errors import RampError, blaming

Rows = list[list[str]]
UNCALCULATED = "=?"
"""The text of a cell whose formula has no stored result."""


def candidate_tables(path: Path) -> Iterator[Rows]:
    """Each sheet of a workbook, or a text file as split by each delimiter. The header tells which one is meant."""
    check_small(path)
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise RampError(f"{path} is in a format that cannot be read. Save it as .xlsx or .csv.")
    if zipfile.is_zipfile(path):
        yield from _sheets(path)
        return
    # Exports of fixed-width fields pad them with NUL.
    text = read_text(path).replace("\0", "")
    for delimiter in ",;\t|":
        with blaming(path):
            rows = list(csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True))
        yield [[cell.strip() for cell in row] for row in rows]


def _sheets(path: Path) -> list[Rows]:
    import openpyxl

    with blaming(path), path.open("rb") as file:
        archive = zipfile.ZipFile(file)
        if sum(member.file_size for member in archive.infolist()) > 4 * MAX_BYTES:
            raise RampError(f"unpacks to more than {4 * MAX_BYTES // 10**6} MB. Copy the table into a new workbook.")
        values, formulas = (openpyxl.load_workbook(file, read_only=True, data_only=own) for own in (True, False))
        # Programs that cannot calculate say so, and store 0 or nothing as the result of each formula.
        uncalculated = bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")))
        return [
            _unmerged(_rows(shown, written, uncalculated), archive.read(shown._worksheet_path))
            for shown, written in zip(values.worksheets, formulas.worksheets, strict=True)
            if shown.sheet_state == "visible"
        ]


def _rows(shown: Any, written: Any, uncalculated: bool) -> Rows:
    def text(cell: Any, source: Any) -> str:
        has_no_result = (cell.value is None and cell.data_type == "n") or (uncalculated and cell.value == 0)
        if source.data_type == "f" and has_no_result:
            return UNCALCULATED
        return "" if cell.value is None else str(cell.value).strip()

    # Some programs state a wrong extent, beyond which nothing would be read.
    shown.reset_dimensions()
    written.reset_dimensions()
    return [list(map(text, *rows)) for rows in zip(shown.iter_rows(), written.iter_rows(), strict=True)]


def _unmerged(rows: Rows, sheet: bytes) -> Rows:
    """A merged cell's text stands in each cell that it covers. openpyxl's read-only mode does not list them."""
    from openpyxl.utils import range_boundaries

    width = max(map(len, rows), default=0)
    for cells in re.findall(rb"mergeCell\s+ref=[\"']([A-Z]+\d+:[A-Z]+\d+)", sheet):
        left, top, right, bottom = range_boundaries(cells.decode())
        if top <= len(rows) and left <= len(rows[top - 1]):
            text, right = rows[top - 1][left - 1], min(right, width)
            for row in rows[top - 1 : bottom]:
                row += [""] * (right - len(row))
                row[left - 1 : right] = [text] * (right - left + 1)
    return rows
