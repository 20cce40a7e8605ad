"""The annotation table: the `ramp` key of `dataset.json`."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.errors import RampError, suggestion

TABLE_KEY = "ramp"
MODEL_KEY = "ramp_model"
FORMAT = 1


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
    """Structures whose every voxel is marked. That includes those known to be absent, also by a weak label."""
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


class AnnotationTable(_Frozen):
    format: Literal[1] = 1
    cases: dict[str, CaseRecord]
    digest: str | None = None
    """A hash of the images and labels, so that the table changes whenever they do."""
    reading: Reading = Reading()

    @classmethod
    def from_dataset_json(cls, dataset_json: Mapping[str, Any]) -> Self | None:
        """The dataset's table, checked against its labels, or None if it has none."""
        stored = dataset_json.get(TABLE_KEY)
        if stored is None:
            return None
        if isinstance(stored, Mapping) and stored.get("format", FORMAT) != FORMAT:
            raise RampError(
                f"The annotation table has format {stored['format']!r}, and this version reads format {FORMAT}. "
                "Upgrade nnunet-ramp."
            )
        try:
            table = cls.model_validate(stored)
        except ValidationError as error:
            faults = "\n".join(f"  {'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:8])
            raise RampError(f"The annotation table in dataset.json is not valid:\n{faults}") from None
        structures = LabelScheme.from_dataset_json(dataset_json).structures
        for case, record in table.cases.items():
            for name in (*record.annotated, *record.presence):
                if name not in structures:
                    raise RampError(
                        f"The annotation table lists '{name}' for {case}, but dataset.json has no such label. "
                        + suggestion(name, structures)
                    )
        return table

    def to_json(self) -> dict[str, Any]:
        return {"format": self.format, **self.model_dump(mode="json", exclude_defaults=True)}

    def identity(self) -> str:
        """A hash that differs between any two tables that differ."""
        return hashlib.sha256(json.dumps(self.to_json(), sort_keys=True).encode()).hexdigest()


def without_case_names(dataset_json: Mapping[str, Any]) -> dict[str, Any]:
    """`dataset.json` as a model carries it. nnU-Net copies that into checkpoints and every prediction folder."""
    # Besides the table, nnU-Net's `dataset` key and the Decathlon's `training` and `test` list cases.
    public = {
        key: value for key, value in dataset_json.items() if key not in (TABLE_KEY, "dataset", "training", "test")
    }
    if (table := AnnotationTable.from_dataset_json(dataset_json)) is not None:
        reading = table.reading.model_dump(mode="json")
        public[MODEL_KEY] = {"format": FORMAT, "table": table.identity(), "reading": reading}
    return public
