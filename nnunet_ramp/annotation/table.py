"""The annotation table, and its two stored forms: with case names, and without them for `dataset.json`."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.unions import stand_in
from nnunet_ramp.errors import RampError, some_of, suggestion

TABLE_KEY = "ramp"
MODEL_KEY = "ramp_model"
FORMAT = 2
"""Format 1 keys the records by case name. Format 2 names no case, since nnU-Net copies `dataset.json` into models."""
_MODEL_FORMAT = 1
CASE_LISTS = ("dataset", "training", "test")
"""The other keys of `dataset.json` that can list cases: nnU-Net's own, and the Decathlon's."""
_Model = TypeVar("_Model", bound=BaseModel)


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


class SliceRange(_Frozen):
    """A structure is present in slices `start <= i < stop` and absent outside them.

    `axis` and the indices refer to the three spatial axes of the array that the dataset's nnU-Net reader returns:
    after its reorientation, if any, and before nnU-Net transposes, crops or resamples.
    """

    axis: int = Field(ge=0, le=2)
    start: int = Field(ge=0)
    stop: int = Field(gt=0)
    from_end: bool = False
    """Whether the original file's slice 1 is the last along `axis`. Only for showing the user's own numbers."""


class CaseRecord(_Frozen):
    """What is known about one case."""

    source: str
    annotated: tuple[str, ...]
    """Structures and unions whose every voxel is marked, and those known to be absent, also by a weak label."""
    patient: int | None = None
    """Cases with the same number stay in one fold. None is a patient with no other case."""
    presence: dict[str, bool | SliceRange] = {}
    """Weak labels."""
    model_labelled: tuple[str, ...] = ()
    """The annotated structures that a model filled in. They are trained on, and never scored against."""
    empty: tuple[str, ...] = ()
    """The annotated structures whose mask holds no voxel."""
    spacing: tuple[float, float] | None = None
    """Millimetres per row and per column of a stored 2D image, where known."""

    @property
    def outlined(self) -> tuple[str, ...]:
        """The annotated structures that came with a mask, be it an empty one, and not just a weak label."""
        return tuple(name for name in self.annotated if self.presence.get(name) is not False or name in self.empty)

    @property
    def marked(self) -> tuple[str, ...]:
        """The annotated structures that are not known to be absent."""
        return tuple(name for name in self.outlined if name not in self.empty)

    @property
    def scored(self) -> tuple[str, ...]:
        """The structures that a prediction may be scored on."""
        return tuple(name for name in self.annotated if name not in self.model_labelled)

    @property
    def can_validate(self) -> bool:
        return any(name not in self.model_labelled for name in self.outlined)

    def patient_key(self, case: str) -> int | str:
        """Equal for the cases of one patient. `case` is this record's."""
        return case if self.patient is None else self.patient

    def contradictions(self, scheme: LabelScheme, values: set[int]) -> tuple[list[str], list[str]]:
        """Of a label map with these values: the structures that it shows unlisted, and the marked ones it lacks."""
        stored = (
            stand_in(name, self.annotated, scheme.unions) if name in scheme.unions else name for name in self.annotated
        )
        explained = {value for name in stored if name for value in scheme.values[name]}
        erased = [name for name in self.marked if values.isdisjoint(scheme.outlines[name])]
        unlisted = scheme.outlined_by(values - explained)
        return list(unlisted), erased

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        absent = [name for name, label in self.presence.items() if label is False]
        for name in (*absent, *self.model_labelled):
            if name not in self.annotated:
                raise ValueError(f"'{name}' is absent or model-labelled, so it must be listed as annotated")
        return self


class Reading(_Frozen):
    """How the training images were read, so that new scans can be read alike. It names no case."""

    size: tuple[int, int] | None = None
    """The rows and columns that 2D images are scaled to."""
    sides: tuple[int, int] | None = None
    """Of unscaled 2D images, the least and greatest side of a square with an image's area."""
    dimensions: Literal[2, 3] | None = None
    stack_axes: tuple[float, ...] | None = None
    """Where nnU-Net's reader does not reorient: the direction matrix that each volume is flipped to lie closest to."""
    slice_axis: int | None = None
    """The array axis that oblique stacks keep their slices on."""
    plane_axes: tuple[float, ...] | None = None
    """The directions that the rows and columns of 2D images are turned to. Empty: as displayed. None: never turned."""


class AnnotationTable(_Frozen):
    format: Literal[1] = 1
    cases: dict[str, CaseRecord]
    digest: str | None = None
    """A hash of the images and labels, so that the table changes whenever they do."""
    reading: Reading = Reading()

    def __repr__(self) -> str:
        return f"<AnnotationTable: {len(self.cases)} cases from {some_of(self.sources)}>"

    @classmethod
    def from_dataset_json(
        cls, dataset_json: Mapping[str, Any], listings: Iterable[Collection[str]] = ()
    ) -> Self | None:
        """The dataset's table, checked against its labels, or None if it has none.

        One of `listings` must hold the names of its cases, unless the table names them itself.
        """
        if (stored := _stored(dataset_json)) is None:
            return None
        table = _validated(cls, _named(stored, listings) if is_nameless(dataset_json) else stored)
        structures = LabelScheme.from_dataset_json(dataset_json).outlines
        for case, record in table.cases.items():
            for name in (*record.annotated, *record.presence):
                if name not in structures:
                    raise RampError(
                        f"The annotation table lists '{name}' for {case}, but dataset.json has no such label. "
                        + suggestion(name, structures)
                    )
        return table

    def patient_of(self, case: str) -> int | str:
        """Equal for the cases of one patient."""
        return self.cases[case].patient_key(case)

    @property
    def sources(self) -> dict[str, list[str]]:
        """The cases of each source."""
        sources: dict[str, list[str]] = {}
        for case, record in self.cases.items():
            sources.setdefault(record.source, []).append(case)
        return sources

    def to_json(self) -> dict[str, Any]:
        """In format 1, with the case names."""
        return {"format": self.format, **self.model_dump(mode="json", exclude_defaults=True)}

    def nameless(self) -> dict[str, Any]:
        """In format 2: the records in the order of their sorted names, and one hash of all the names together."""
        named, names = self.to_json(), sorted(self.cases)
        cases = [named["cases"][name] for name in names]
        return named | {"format": FORMAT, "cases": cases, "names": _hash(names), "identity": self.identity()}

    def identity(self) -> str:
        """A hash that differs between any two tables that differ, whichever format they are stored in."""
        return _hash(self.to_json())


def is_nameless(dataset_json: Mapping[str, Any]) -> bool:
    return (_stored(dataset_json) or {}).get("format") == FORMAT


def identity_in(dataset_json: Mapping[str, Any]) -> str | None:
    """The identity of the table that a dataset's or a model's `dataset.json` stands for."""
    if (stored := _stored(dataset_json)) is None:
        return dataset_json.get(MODEL_KEY, {}).get("table")
    return stored.get("identity") or _validated(AnnotationTable, stored).identity()


def reading_in(dataset_json: Mapping[str, Any]) -> Reading:
    """How the scans were read, from a dataset's or a model's `dataset.json`."""
    return _validated(Reading, (_stored(dataset_json) or dataset_json.get(MODEL_KEY, {})).get("reading", {}))


def without_case_names(dataset_json: Mapping[str, Any]) -> dict[str, Any]:
    """`dataset.json` as our models carry it. nnU-Net copies that into checkpoints and every prediction folder."""
    public = {key: value for key, value in dataset_json.items() if key not in (TABLE_KEY, *CASE_LISTS)}
    if _stored(dataset_json) is not None:
        reading = reading_in(dataset_json).model_dump(mode="json")
        public[MODEL_KEY] = {"format": _MODEL_FORMAT, "table": identity_in(dataset_json), "reading": reading}
    return public


def _stored(dataset_json: Mapping[str, Any]) -> Mapping[str, Any] | None:
    stored = dataset_json.get(TABLE_KEY)
    if not isinstance(stored, Mapping | None):
        raise RampError(f"The annotation table in dataset.json is not valid: '{TABLE_KEY}' holds no table.")
    if stored is not None and stored.get("format", 1) not in (1, FORMAT):
        raise RampError(
            f"The annotation table has format {stored['format']!r}, and this version reads formats 1 and {FORMAT}. "
            "Upgrade nnunet-ramp."
        )
    return stored


def _named(stored: Mapping[str, Any], listings: Iterable[Collection[str]]) -> dict[str, Any]:
    names = next((names for names in map(sorted, listings) if _hash(names) == stored.get("names")), None)
    if names is None or len(names) != len(stored.get("cases", ())):
        raise RampError(
            "The annotation table in dataset.json is for other cases than the dataset's folder holds. "
            "Copy the whole folder again, or convert and preprocess the dataset again."
        )
    rest = {key: value for key, value in stored.items() if key not in ("names", "identity")}
    return rest | {"format": 1, "cases": dict(zip(names, stored["cases"], strict=True))}


def _validated(model: type[_Model], stored: Mapping[str, Any]) -> _Model:
    try:
        return model.model_validate(stored)
    except ValidationError as error:
        faults = "\n".join(f"  {'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:8])
        raise RampError(
            f"The annotation table is not valid:\n{faults}\nIf a newer version wrote it, upgrade nnunet-ramp."
        ) from None


def _hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
