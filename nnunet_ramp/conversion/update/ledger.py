"""What each case was converted from and to, so that an update can pass over those that have not changed."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from nnunet_ramp import __version__
from nnunet_ramp.atomic import write_json
from nnunet_ramp.conversion.case.writer import Outcome, Store
from nnunet_ramp.conversion.sources.source_case import SourceCase
from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.formats.tiff import spacing_files
from nnunet_ramp.imaging.image_files import ImageFiles
from nnunet_ramp.storage.dataset.ct_window import CaseIntensity
from nnunet_ramp.storage.dataset.history import short_hash
from nnunet_ramp.storage.dataset.publish import case_digest
from nnunet_ramp.storage.folders import read_json

LEDGER_FILE = "conversion_ledger.json"
_DETACHED_HEADERS = (".mhd", ".nhdr")


class Entry(NamedTuple):
    inputs: str
    """The case's `inputs_digest`."""
    outcome: Outcome
    """What converting gave. Its digest is that of the files before anyone edited them."""
    published: str
    """The digest of its files when the dataset was last written."""


def inputs_digest(store: Store, case: SourceCase) -> str:
    """A hash of all that decides how a case is stored. Files count by their content, not by their place or time."""
    scheme, layout = store.scheme, store.layout
    settings = store.config.model_dump(mode="json", exclude={"name", "structures", "sources", "presence", "size"})
    values = [(name, own) for name, own in scheme.values.items() if name in case.outlines or name in case.weak]
    if case.drafts:  # Their names tell their structures, which may be any.
        source = store.config.sources[case.source]
        settings["drafts"] = [path.name for path in case.drafts], dict(scheme.values), source.empty
    reading = layout.reading.model_dump(exclude={"sides"}), layout.reading.sides is None
    described = _described(replace(case, patient=None), cache(_content))
    parts = __version__, settings, values, case.ignore and scheme.ignore, layout.ending, layout.reader, reading
    return short_hash((parts, described))


def write_ledger(folder: Path, entries: Mapping[str, Entry]) -> None:
    cases = {case: entry._asdict() | {"outcome": _as_json(entry.outcome)} for case, entry in entries.items()}
    write_json(folder / LEDGER_FILE, {"format": 1, "cases": cases})


def read_ledger(folder: Path) -> dict[str, Entry]:
    """Empty where there is none that this version can read. Every case is then converted, and compared."""
    try:
        cases = read_json(folder / LEDGER_FILE)["cases"]
        return {case: Entry(**entry | {"outcome": _from_json(entry["outcome"])}) for case, entry in cases.items()}
    except (RampError, AttributeError, KeyError, TypeError, ValueError):
        return {}


def _described(value: Any, content: Any) -> Any:
    if isinstance(value, Path):
        return content(value)
    if isinstance(value, ImageFiles):
        return [content(path) for path in value.members or [value.path]], value.frames, value.part
    if is_dataclass(value):
        return [_described(getattr(value, field.name), content) for field in fields(value) if field.compare]
    if isinstance(value, Mapping):
        return sorted(repr(_described(item, content)) for item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return [_described(part, content) for part in value] if isinstance(value, tuple | list) else value


def _content(path: Path) -> str:
    try:
        if path.is_dir():
            return hashlib.sha256(repr([_content(own) for own in sorted(path.iterdir())]).encode()).hexdigest()
        if path.suffix.lower() not in _DETACHED_HEADERS:
            return case_digest([path, *(spacing_files(path) if path.suffix.lower() in (".tif", ".tiff") else ())])
    except OSError:
        pass  # Converting will say what is wrong with it.
    return uuid4().hex  # The voxels lie in another file, so the case never counts as unchanged.


def _as_json(outcome: Outcome) -> dict[str, Any]:
    content = {field.name: getattr(outcome, field.name) for field in fields(outcome) if field.name != "faults"}
    content |= {"notes": sorted(outcome.notes), "overlaps": list(outcome.overlaps.items())}
    content["intensity"] = outcome.intensity and asdict(outcome.intensity)
    return to_jsonable_python(content, fallback=lambda array: array.tolist())


def _from_json(content: dict[str, Any]) -> Outcome:
    content = content | {"overlaps": {tuple(pair): overlap for pair, overlap in content["overlaps"]}}
    intensity = content.pop("intensity")
    outcome = Outcome(**{name: _adapter(name).validate_python(value) for name, value in content.items()})
    if intensity:
        outcome.intensity = CaseIntensity(
            **{name: tuple(intensity[name]) for name in ("spacing", "shape", "cropped_shape")},
            foreground=None if intensity["foreground"] is None else np.array(intensity["foreground"], np.float32),
            structures={name: np.array(levels, np.float32) for name, levels in intensity["structures"].items()},
        )
    return outcome


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(Outcome.__annotations__[name])
