"""The cells of a CSV or xlsx file, as text."""

import csv
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from nnunet_ramp.conversion.sources.text_files import MAX_BYTES, check_small, read_text
from nnunet_ramp.errors import RampError, blaming

Rows = list[list[str]]


def candidate_tables(path: Path) -> Iterator[Rows]:
    """Each sheet of a workbook, or a text file as split by each delimiter. The header tells which one is meant."""
    check_small(path)
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise RampError(f"{path} is in a format that cannot be read. Save it as .xlsx or .csv.")
    if zipfile.is_zipfile(path):
        yield from _sheets(path)
        return
    text = read_text(path)
    for delimiter in ",;\t|":
        with blaming(path):
            rows = list(csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True))
        yield [[cell.strip() for cell in row] for row in rows]


def _sheets(path: Path) -> list[Rows]:
    import openpyxl

    with blaming(path), path.open("rb") as file:
        if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > 4 * MAX_BYTES:
            raise RampError(f"unpacks to more than {4 * MAX_BYTES // 10**6} MB. Copy the table into a new workbook.")
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        for sheet in sheets:
            # Some programs state a wrong extent, beyond which nothing would be read.
            sheet.reset_dimensions()
        return [
            [["" if cell is None else str(cell).strip() for cell in row] for row in sheet.iter_rows(values_only=True)]
            for sheet in sheets
            if sheet.sheet_state == "visible"
        ]
