"""What a dataset's scans and structures are like. It names no case, and nnU-Net copies it into every model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, ValidationError

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.grid import Grid, Header
from nnunet_ramp.imaging.names import are_colours, modalities_of
from nnunet_ramp.imaging.plausibility import ExpectedChannel, Intensities, Range
from nnunet_ramp.storage.dataset.raw_dataset import channel_names

PROFILE_KEY = "ramp_profile"
_USUAL = (2.5, 97.5)


class Extent:
    """How a structure's voxels are spread from the patient's right to their left, or in 2D across the columns."""

    def __init__(self, counts: NDArray[np.int64], voxel: float) -> None:
        self.counts = counts
        self.size = float(counts.sum() * voxel)
        """Millilitres, or in 2D the percentage of the image."""
        self.places = (np.arange(len(counts)) + 0.5) / len(counts)
        self.leftward = float(np.average(self.places, weights=counts))
        """Its centre, from 0 to 1."""


def extents(labels: NDArray[Any], grid: Grid, scheme: LabelScheme) -> dict[str, Extent]:
    """Of the structures that the label map holds."""
    axis = 2 if grid.is_2d else int(np.abs(grid.direction[0]).argmax())
    length, values = labels.shape[axis], max(len(scheme.membership()), int(labels.max()) + 1)
    counts = np.zeros(values * length, np.int64)
    for index, plane in enumerate(labels):
        marked = np.nonzero(plane)
        place = index if axis == 0 else marked[axis - 1]
        counts += np.bincount(plane[marked].astype(np.intp) * length + place, minlength=counts.size)
    by_value = counts.reshape(values, length)[:, :: 1 if grid.is_2d or grid.direction[0, axis] > 0 else -1]
    voxel = 100 / labels.size if grid.is_2d else float(np.prod(grid.spacing)) / 1000
    found = {name: by_value[list(members)].sum(axis=0) for name, members in scheme.values.items()}
    return {name: Extent(own, voxel) for name, own in found.items() if own.any()}


def intensities_of(channels: Iterable[NDArray[Any]], header: Header) -> tuple[Intensities, ...]:
    """The colours of a picture share its one header."""
    headers = cycle(header.of_channels or (header,))
    return tuple(
        Intensities.measure(voxels, own.modality, own.units) for voxels, own in zip(channels, headers, strict=False)
    )


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class CaseProfile(_Stored):
    channels: tuple[Intensities, ...]
    spacing: tuple[float, ...] | None
    """None for a 2D image."""
    structures: dict[str, tuple[float, float] | None]
    """Of each structure that people outlined: its `Extent`'s size and centre, or None where it is absent."""

    @classmethod
    def measure(
        cls,
        channels: Sequence[Intensities],
        labels: NDArray[Any],
        grid: Grid,
        scheme: LabelScheme,
        scored: Iterable[str],
    ) -> Self:
        # Outlines that end at the ignore label say nothing of a structure's size.
        partial = scheme.ignore is not None and bool((labels == scheme.ignore).any())
        found = extents(labels, grid, scheme)
        structures = {name: (found[name].size, found[name].leftward) if name in found else None for name in scored}
        spacing = None if grid.is_2d else tuple(grid.spacing.tolist())
        return cls(channels=tuple(channels), spacing=spacing, structures={} if partial else structures)

    def of_only(self, scored: Iterable[str]) -> Self:
        kept = {name: self.structures[name] for name in scored if name in self.structures}
        return self.model_copy(update={"structures": kept})


class UsualStructure(_Stored):
    """The ranges hold the middle 95% of the cases that show the structure."""

    size: Range
    leftward: Range
    present: float
    """The share of its annotated cases that show it."""


class Profile(_Stored):
    channels: tuple[ExpectedChannel, ...]
    spacing: tuple[Range, ...] = ()
    """Of volumes: the ranges of the finest and of the coarsest spacing."""
    structures: dict[str, UsualStructure] = {}

    @classmethod
    def of(cls, names: Sequence[str], cases: Sequence[CaseProfile]) -> Self:
        channels = [
            own.as_in([case.channels[index] for case in cases]) for index, own in enumerate(named_channels(names))
        ]
        if are_colours(names):  # A picture's colours are not told apart by their histograms.
            channels = [replace(own, histogram=(), spread=()) for own in channels]
        structures = {}
        for name in dict.fromkeys(name for case in cases for name in case.structures):
            annotated = [case.structures[name] for case in cases if name in case.structures]
            if shown := [own for own in annotated if own is not None]:
                size, leftward = (_rounded(np.percentile(values, _USUAL)) for values in zip(*shown, strict=True))
                structures[name] = UsualStructure(size=size, leftward=leftward, present=len(shown) / len(annotated))
        spacing = spacing_ranges([case.spacing for case in cases if case.spacing])
        return cls(channels=tuple(channels), spacing=spacing, structures=structures)

    def replacing(self, earlier: Mapping[str, Any] | None) -> dict[str, Any]:
        """As JSON. The modalities and units of an earlier profile stay, since only DICOM headers told them."""
        content = self.model_dump(mode="json")
        for own, old in zip(content["channels"], earlier["channels"] if earlier else (), strict=False):
            if own["name"] == old["name"]:
                own |= {key: sorted({*own[key], *old[key]}) for key in ("modalities", "units")}
        return content

    @classmethod
    def stated_in(cls, dataset_json: Mapping[str, Any], measured: Mapping[str, Any]) -> Self:
        """A dataset's or model's profile. Without one, what its names and nnU-Net's plans or fingerprint tell."""
        if PROFILE_KEY in dataset_json:
            try:
                return cls.model_validate(dataset_json[PROFILE_KEY])
            except ValidationError:
                raise RampError(f"'{PROFILE_KEY}' in dataset.json is not valid. Upgrade nnunet-ramp.") from None
        foreground = measured.get("foreground_intensity_properties_per_channel", {})
        channels = tuple(
            _with_foreground(own, foreground[str(index)]) if str(index) in foreground else own
            for index, own in enumerate(named_channels(channel_names(dataset_json)))
        )
        spacings = measured.get("spacings") or [measured.get("original_median_spacing_after_transp")]
        return cls(channels=channels, spacing=spacing_ranges([own for own in spacings if own]))


def named_channels(names: Sequence[str]) -> list[ExpectedChannel]:
    return [ExpectedChannel.named(name, modalities_of(name)) for name in names]


def spacing_ranges(spacings: Sequence[Sequence[float]]) -> tuple[Range, ...]:
    extremes = ([extreme(own) for own in spacings] for extreme in (min, max))
    return tuple(_rounded((min(steps), max(steps))) for steps in extremes if steps)


def _with_foreground(channel: ExpectedChannel, inside: Mapping[str, float]) -> ExpectedChannel:
    """`inside` holds nnU-Net's statistics of the intensities within the training labels."""
    if channel.name.casefold() != "ct" or inside["min"] < 0:
        return channel
    # Structures with no negative value are bright in HU, or the channel holds 8-bit or offset CT, or PET.
    other_scale = inside["max"] == 255 or 900 < inside["median"] < 1200 or inside["median"] > 3000
    return replace(channel, modalities=(), hounsfield=not other_scale, highest=(inside["median"] / 5, inside["max"]))


def _rounded(pair: Iterable[float]) -> Range:
    low, high = (float(f"{value:.4g}") for value in pair)
    return low, high
