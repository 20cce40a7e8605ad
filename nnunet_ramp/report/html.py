"""The pages about a dataset and its models."""

from pathlib import Path
from typing import Any

from nnunet_ramp.annotation.colours import structure_colours
from nnunet_ramp.display.pages import render_page
from nnunet_ramp.errors import RampError
from nnunet_ramp.report.coverage import coverage
from nnunet_ramp.report.scans import Scans

_SIGNATURE = '<meta name="generator" content="nnunet-ramp">'


def check_output(path: Path) -> Path:
    """Only one of our own pages may be replaced."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise RampError(f"Cannot write a page to {path}. Name a file that ends in .html.")
    if path.exists():
        with path.open("rb") as file:
            if _SIGNATURE.encode() not in file.read(1000):
                raise RampError(f"{path} exists and is no page of nnunet-ramp. Name another file with -o.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_page(template: str, path: Path, scans: Scans, **content: Any) -> Path:
    return render_page(
        "nnunet_ramp.report",
        template,
        path,
        dataset=scans.dataset.name,
        sources=scans.table.sources,
        colours=structure_colours(scans.scheme.structures, scans.scheme.unions),
        scheme=scans.scheme,
        coverage=coverage(scans),
        **content,
    )
