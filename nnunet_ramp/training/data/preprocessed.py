"""Where each preprocessed case lies in its original image, and where its structures are."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import AnnotationTable, CaseRecord, SliceRange
from nnunet_ramp.annotation.unions import covered

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Frame:
    """Maps between a preprocessed case and its image from before nnU-Net's crop and resampling.

    Coordinates are continuous, with voxel i reaching from i to i + 1, along the three transposed axes. A relative
    coordinate runs from 0 to 1 over the whole original image.
    """

    original_shape: Vector
    crop_start: Vector
    scale: Vector
    """Original voxels per preprocessed voxel."""
    shape: Vector
    """Of the preprocessed case."""

    @classmethod
    def from_properties(cls, properties: Mapping[str, Any], transpose: Sequence[int], spacing: Sequence[float]) -> Self:
        original_spacing = [properties["spacing"][axis] for axis in transpose]
        cropped = properties["shape_after_cropping_and_before_resampling"]
        shape = compute_new_shape(cropped, original_spacing, [original_spacing[0], *spacing][-3:])
        original_shape = np.array(properties["shape_before_cropping"], float)
        crop_start = np.array(properties["bbox_used_for_cropping"], float)[:, 0]
        return cls(original_shape, crop_start, np.divide(cropped, shape), np.array(shape, float))

    def relative(self, position: Vector) -> Vector:
        return (self.crop_start + position * self.scale) / self.original_shape

    def position(self, relative: Vector) -> Vector:
        return (relative * self.original_shape - self.crop_start) / self.scale


@dataclass(frozen=True)
class Span:
    """From `start` up to `stop` along one axis, in relative coordinates."""

    axis: int
    start: float
    stop: float


@dataclass(frozen=True)
class Location:
    """Where a structure's mask lies, per axis and in relative coordinates."""

    start: Vector
    stop: Vector
    share_in_first_half: Vector


@dataclass(frozen=True)
class Case:
    key: str
    record: CaseRecord
    frame: Frame
    locations: Mapping[str, Location]
    """The annotated structures that are there."""
    spans: Mapping[str, Span]
    """The slice ranges of structures that are not annotated."""
    unlisted: tuple[str, ...] = ()
    """Structures with a mask that the table does not list."""


def survey(
    folder: Path, table: AnnotationTable, scheme: LabelScheme, transpose: Sequence[int], spacing: Sequence[float]
) -> dict[str, Case]:
    """Read from the properties that preprocessing saved, without opening an image."""
    cases = {}
    for key, record in sorted(table.cases.items()):
        properties = pickle.loads((folder / f"{key}.pkl").read_bytes())
        frame = Frame.from_properties(properties, transpose, spacing)
        sampled = {
            tuple(np.atleast_1d(values).tolist()): voxels for values, voxels in properties["class_locations"].items()
        }
        for name, parts in scheme.unions.items():
            held = [voxels for part in parts if len(voxels := sampled[scheme.values[part]])]
            sampled[scheme.outlines[name]] = np.concatenate(held) if held else ()
        locations = {
            name: _location(voxels[:, 1:], frame)
            for name in record.annotated
            if len(voxels := sampled.get(scheme.outlines[name], ()))
        }
        spans = {
            name: _span(label, frame, transpose)
            for name, label in record.presence.items()
            if isinstance(label, SliceRange) and name not in record.annotated
        }
        # A region also holds the voxels of the regions inside it, whoever annotated them.
        marked = () if scheme.has_regions else [name for name, values in scheme.values.items() if len(sampled[values])]
        unlisted = tuple(name for name in marked if name not in covered(record.outlined, scheme.unions))
        cases[key] = Case(key, record, frame, locations, spans, unlisted)
    return cases


def _location(voxels: NDArray[Any], frame: Frame) -> Location:
    middle = frame.position(np.full(3, 0.5))
    first_half = np.clip(middle - voxels, 0, 1).mean(0)
    return Location(frame.relative(voxels.min(0)), frame.relative(voxels.max(0) + 1), first_half)


def _span(slices: SliceRange, frame: Frame, transpose: Sequence[int]) -> Span:
    axis = list(transpose).index(slices.axis)
    return Span(axis, slices.start / frame.original_shape[axis], slices.stop / frame.original_shape[axis])
