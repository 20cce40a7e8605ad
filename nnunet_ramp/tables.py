"""Tables for people: as plain text, and as CSV files for a spreadsheet."""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnunet_ramp.atomic import replacing

ENCODING = "utf-8-sig"
"""Without the byte-order mark, Excel garbles accents."""


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding=ENCODING, newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([_cell(value) for value in row] for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, float) and math.isnan(value):
        return None
    # A spreadsheet would run such a name as a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def aligned(rows: Sequence[Sequence[str]], gap: int = 2) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join((" " * gap).join(map(str.ljust, row, widths)).rstrip() for row in rows)
