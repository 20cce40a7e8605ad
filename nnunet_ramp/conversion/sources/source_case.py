"""A case as its source describes it: where its image and its outlines are kept."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_ramp.annotation.table import SliceRange
from nnunet_ramp.conversion.drafts.records import DraftRecords
from nnunet_ramp.imaging.image_files import Image
from nnunet_ramp.imaging.mask_values import Key

Weak = bool | SliceRange
"""A weak label. Until the case is stored, a range counts along the axes of its original file."""


@dataclass(frozen=True)
class OutlineSource:
    """Where a case keeps one structure: in mask files of its own, or else under `keys` in the case's label files."""

    masks: tuple[Image | None, ...] = ()
    """None stands for a part that this case lacks."""
    keys: tuple[Key, ...] = ()
    needed: tuple[frozenset[Key], ...] = ()
    """The outline is whole if a label map holds one key of each set. Otherwise it counts as empty."""
    segments: tuple[tuple[Image, int], ...] = ()
    """Where the label files name their outlines: those that make up this one, by file and position."""
    lacks_part: bool = False
    """Whether `segments` leave out a part that the structure has in other cases."""
    empty: str | None = None
    """What it means if the outline is empty or not whole."""


@dataclass(frozen=True)
class SourceCase:
    name: str
    source: str
    given_name: str
    """As the user knows it."""
    images: tuple[Image, ...]
    labels: Mapping[Image, int] = field(default_factory=dict)
    """Its label map or its files of named outlines, each with the channel that it was drawn on."""
    outlines: Mapping[str, OutlineSource] = field(default_factory=dict)
    """By structure. One that is not here is not annotated."""
    weak: Mapping[str, Weak] = field(default_factory=dict)
    patient: Hashable | None = None
    spacing: tuple[float, float] | None = None
    model_labelled: tuple[str, ...] = ()
    ignore: int | None = None
    """The value of nnU-Net's ignore label in its label map."""
    subsource: str | None = None
    """Its source within an nnU-Net dataset that has several."""
    drafts: tuple[Path, ...] = ()
    """The files that came back from `suggest`, corrected or not."""
    records: DraftRecords = field(default_factory=DraftRecords, repr=False, compare=False)

    @property
    def keys(self) -> set[Key]:
        return {key for outline in self.outlines.values() for key in outline.keys}

    @property
    def masks(self) -> list[Image]:
        return [mask for outline in self.outlines.values() for mask in outline.masks if mask]

    def file_of(self, structure: str) -> Image:
        """A file that holds the structure, to name in a message."""
        outline = self.outlines.get(structure)
        return next(filter(None, (*outline.masks, *self.labels, *self.drafts) if outline else self.drafts))
