"""Pages that hold all they show in one file."""

import base64
import math
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from nnunet_ramp.atomic import write_text


def render_page(package: str, template: str, path: Path, **content: Any) -> Path:
    """Fill a template of `package`, which may extend `base.html`."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("nnunet_ramp.display")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["embedded"] = lambda png: "data:image/png;base64," + base64.b64encode(png).decode()
    environment.tests["known"] = math.isfinite
    write_text(path, environment.get_template(template).render(today=date.today(), **content))
    return path
