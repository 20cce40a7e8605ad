"""The sources file."""

import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from nnunet_ramp.annotation.hierarchy import Hierarchy
from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.unions import union_faults
from nnunet_ramp.arguments import as_list
from nnunet_ramp.conversion.sources.text_files import read_text
from nnunet_ramp.errors import Faults, RampError, suggestion
from nnunet_ramp.imaging.dicom.series_choice import SeriesFilter
from nnunet_ramp.imaging.mask_values import Key
from nnunet_ramp.imaging.names import are_colours, plain

MAX_STRUCTURES = 253


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_path(text: str) -> str:
    if re.search(r"[\x00-\x1f]", text):
        raise ValueError("has a backslash that TOML took for an escape. Write paths with /")
    return text.replace("\\", "/")


def _check_key(key: Any) -> Key:
    if isinstance(key, bool) or not isinstance(key, int | str) or key == "":
        raise ValueError("should be a whole number, a name, or a colour such as '#ff0000'")
    return key.lower() if isinstance(key, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", key) else key


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _per_structure(value: Any) -> Any:
    """One setting for all structures is stored under the empty name."""
    return value if isinstance(value, Mapping) else {"": value}


Meaning = Annotated[Literal["absent", "unknown"], BeforeValidator(_word)]
PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text), AfterValidator(_check_path)]
Paths = Annotated[tuple[PathText, ...], BeforeValidator(as_list)]
Names = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(as_list)]
Keys = Annotated[tuple[Annotated[Any, AfterValidator(_check_key)], ...], BeforeValidator(as_list)]
Ids = Annotated[tuple[Annotated[str, BeforeValidator(_word)], ...], BeforeValidator(as_list)]
Side = Annotated[int, Field(ge=8, le=8192)]


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class OutlineFilter(_Strict):
    """Which outline sets of a `dicom` source count."""

    label: Names = ()
    modality: Annotated[Literal["RTSTRUCT", "SEG"], BeforeValidator(lambda word: str(word).upper())] | None = None
    approved: bool | None = None
    newest: bool = False


class Source(_Strict):
    images: Paths = ()
    masks: Annotated[dict[str, Paths], BeforeValidator(_per_structure)] = {}
    labels: PathText | None = None
    map: dict[str, Keys] = {}
    nnunet: PathText | None = None
    patient: str | None = None
    dicom: PathText | None = None
    series: Annotated[tuple[SeriesFilter, ...], BeforeValidator(as_list)] = ()
    outlines: OutlineFilter = OutlineFilter()
    use: Ids = ()
    skip: Ids = ()
    pair_by_frame: bool = False
    any_intensity: bool = False
    doubled: Annotated[Literal["first", "join", "unknown"], BeforeValidator(_word)] | None = None
    empty: Annotated[dict[str, Meaning], BeforeValidator(_per_structure)] = {}
    spacing: tuple[PositiveFloat, PositiveFloat] | None = None

    def meaning_of_empty(self, structure: str, part_missing: bool = False) -> str | None:
        """A missing file or ROI is more often forgotten than absent, so one 'absent' for all does not cover it."""
        for_all = self.empty.get("")
        return self.empty.get(structure, None if part_missing and for_all == "absent" else for_all)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if sum(map(bool, (self.images, self.dicom, self.nnunet))) != 1:
            raise ValueError("needs either `images` or `nnunet` or `dicom`")
        if not self.images and (self.masks or self.labels):
            origin = "the nnU-Net dataset" if self.nnunet else "the RTSTRUCT and SEG files of its export"
            raise ValueError(f"takes its labels from {origin}. Remove `masks` and `labels`")
        if self.map and self.images and not self.labels:
            raise ValueError("has a `map`, but no `labels` file for it to describe")
        if not self.dicom and (given := self.model_fields_set & {"outlines", "use", "skip", "pair_by_frame"}):
            raise ValueError(f"has `{min(given)}`, which is for a source with `dicom`")
        if self.series and self.nnunet:
            raise ValueError("has `series`, which is for DICOM")
        if self.dicom and self.patient not in (None, "study", "folder"):
            raise ValueError('has a `patient` that is neither "study" nor "folder"')
        if self.patient and self.images:
            raise ValueError("has `patient`, which is for nnU-Net datasets. Put {patient} into the `images` pattern")
        if any("{structure}" not in pattern for pattern in self.masks.get("", ())):
            raise ValueError('needs {structure} in `masks`, or a table such as masks = { heart = "{case}/heart.png" }')
        if twice := self.masks.keys() & self.map.keys():
            raise ValueError(f"takes '{min(twice)}' from both `masks` and `map`. Keep one")
        if unfilled := [name for name, given in (*self.masks.items(), *self.map.items()) if not given]:
            raise ValueError(f"gives an empty list for '{unfilled[0]}'. Fill it, or remove it")
        return self


class Sources(_Strict):
    name: Annotated[str, Field(min_length=1)]
    channels: Annotated[Names, Field(min_length=1)]
    structures: Annotated[Names, Field(min_length=1, max_length=MAX_STRUCTURES)]
    regions: dict[str, Names] = {}
    """Each structure that contains others, and those."""
    unions: dict[str, Names] = {}
    """Each outline that covers several structures without telling them apart, and those."""
    carve: Names = ()
    """Structures that may lie mostly on another without being part of it, and are cut out of it."""
    presence: PathText | None = None
    drafts: PathText = "drafts"
    """The folder that `suggest` writes drafts to, and that they come back from."""
    size: tuple[Side, Side] | None = None
    sources: Annotated[dict[str, Source], Field(min_length=1)]

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy.declared(self.structures, self.regions)

    @property
    def outlines(self) -> tuple[str, ...]:
        """All that a source may have drawn."""
        return (*self.structures, *self.unions)

    def inside(self, structure: str) -> list[str]:
        return [] if structure in self.unions else self.hierarchy.inside(structure)

    def value(self, structure: str) -> int:
        return self.structures.index(structure) + 1

    def scheme(self, with_ignore: bool = False) -> LabelScheme:
        """Outer regions come first, as nnU-Net paints a prediction's regions in this order."""
        values = {
            name: tuple(sorted(map(self.value, [name, *self.inside(name)])))
            for name in sorted(self.structures, key=lambda name: len(self.hierarchy.around(name)))
        }
        unions = dict(sorted(self.unions.items(), key=lambda item: len(item[1])))
        return LabelScheme(values, len(self.structures) + 1 if with_ignore else None, unions)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        faults = union_faults(self.unions, self.structures, bool(self.regions))
        for kind, names in (("structures", self.structures), ("unions", self.unions), ("sources", self.sources)):
            spellings = Counter(map(plain, names))
            faults += [f"{kind} has '{name}' twice" for name in names if spellings.pop(plain(name), 0) > 1]
        faults += [
            f"'{n}' cannot name a structure" for n in self.structures if plain(n) in ("", "background", "ignore")
        ]
        mentions: dict[str, Iterable[str]] = {
            "regions": [name for outer, inner in self.regions.items() for name in (outer, *inner)],
            "carve": self.carve,
        }
        for name, source in self.sources.items():
            mentions[f"sources.{name}"] = [*filter(None, source.masks), *source.map, *filter(None, source.empty)]
            if len(source.images) > 1 and len(source.images) != len(self.channels):
                faults.append(
                    f"sources.{name} has {len(source.images)} image patterns for {len(self.channels)} channels"
                )
            if source.series and len(source.series) != (1 if are_colours(self.channels) else len(self.channels)):
                faults.append(f"sources.{name} has {len(source.series)} `series` for {len(self.channels)} channels")
        faults += [
            f"{where} names '{name}', which is not in `structures`. {suggestion(name, self.outlines)}"
            for where, names in mentions.items()
            for name in names
            if name not in self.outlines
        ]
        members = self.hierarchy.members
        faults += [
            f"regions puts '{name}' inside itself"
            for name, parts in self.regions.items()
            if any(name in members.get(part, ()) for part in parts)
        ]
        faults += [
            f"regions puts '{min(members[a] & members[b])}' inside both '{a}' and '{b}', which must then be nested"
            for a, b in map(sorted, self.hierarchy.crossing())
            if members[a] != members[b]
        ]
        if faults:
            raise ValueError("\n".join(faults))
        return self


def parse_sources(content: Mapping[str, Any], origin: str) -> Sources:
    try:
        return Sources.model_validate(content)
    except ValidationError as error:
        faults = Faults(f"{origin}: {line}" for fault in error.errors() for line in _explain(fault).splitlines())
        faults.raise_any()
        raise


def read_sources(path: Path) -> Sources:
    text = read_text(path)
    try:
        content = tomllib.loads("\n".join(text.splitlines()))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        remedy = 'Put text between straight quotes ("), and write paths with /.'
        if "\xa0" in text:
            remedy = "It holds non-breaking spaces, as text that was copied from a web page does. Type them anew."
        raise RampError(f"{path} is not valid TOML: {error}. {remedy}") from None
    return parse_sources(content, str(path))


def _explain(fault: Any) -> str:
    where = ".".join(str(part) for part in fault["loc"] if part != "" and not isinstance(part, int))
    if fault["type"] == "extra_forbidden":
        key, nested = fault["loc"][-1], len(fault["loc"]) > 1
        if nested and key in Sources.model_fields:
            return f"`{key}` stands inside [{where.removesuffix(f'.{key}')}]. Move it above the first [sources] line."
        filters: dict[str, type[BaseModel]] = {"series": SeriesFilter, "outlines": OutlineFilter}
        table = filters.get(fault["loc"][2], Source) if len(fault["loc"]) > 3 else Source if nested else Sources
        return f"`{where}` is no setting. {suggestion(key, table.model_fields)}"
    if fault["type"] == "missing":
        return f"`{where}` is missing or incomplete."
    if fault["type"] == "value_error":
        return f"{where} {fault['ctx']['error']}".strip()
    return f"`{where}` is {str(fault['input'])[:60]!r}. {fault['msg'].replace('tuple', 'list')}."
