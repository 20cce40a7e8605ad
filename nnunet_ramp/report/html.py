"""Pages that hold all they show in one file."""

import base64
import math
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nnunet_ramp.atomic import write_text
from nnunet_ramp.errors import RampError
from nnunet_ramp.report.coverage import coverage
from nnunet_ramp.report.overlays import structure_colours
from nnunet_ramp.report.planes import Scans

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
    environment = Environment(
        loader=PackageLoader("nnunet_ramp.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["embedded"] = lambda png: "data:image/png;base64," + base64.b64encode(png).decode()
    environment.tests["known"] = math.isfinite
    page = environment.get_template(template).render(
        today=date.today(),
        dataset=scans.dataset.name,
        sources=scans.table.sources,
        colours=structure_colours(scans.scheme.structures),
        scheme=scans.scheme,
        coverage=coverage(scans),
        **content,
    )
    write_text(path, page)
    return path
