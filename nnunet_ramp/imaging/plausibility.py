"""Whether a scan is of the kind that a dataset holds or a model was trained on: modality, scale, channels, spacing.

Its faults are phrases that follow a file's name.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.imaging.grid import Grid, side

_KINDS = {"CT": "CT", "MR": "MR", "PT": "PET", "NM": "SPECT", "US": "ultrasound"}
_KINDS |= dict.fromkeys(("CR", "DX", "RG", "MG"), "X-ray")
_FIXED_SCALE = ("ct", "nonorm", "rgb_to_0_1")
"""Channels of these names are normalised alike in all scans. nnU-Net scales any other by each scan's own values."""
_OTHER_SCALE = 4
_OTHER_SIZE = 1.5
_SAMPLE = 200_000
_SPACINGS = (2e-6, 200)
"""Millimetres, from an electron microscope's to several times the thickest slices."""
_OTHER_SPACING = (8, 20)
"""By how many times a scan's finest and coarsest spacing may lie beyond the others'."""

Range = tuple[float, float]


@dataclass(frozen=True)
class Intensities:
    """What one channel of one scan is like."""

    percentiles: tuple[float, ...]
    """0.5, 5, 25, 50, 75, 95 and 99.5."""
    not_hounsfield: str | None
    """What shows that the values are not Hounsfield units (HU)."""
    air: bool
    """Whether many voxels lie at -1000, as a CT's air does."""
    modality: str | None = None
    units: str | None = None

    @classmethod
    def measure(cls, voxels: NDArray[Any], modality: str | None = None, units: str | None = None) -> Self:
        """`modality` is DICOM's code, and `units` what the header says."""
        step = int((voxels.size / _SAMPLE) ** (1 / max(sum(length > 1 for length in voxels.shape), 1))) + 1
        sample = voxels[(slice(None, None, step),) * voxels.ndim].astype(np.float32).ravel()
        percentiles = tuple(np.percentile(sample, (0.5, 5, 25, 50, 75, 95, 99.5)).tolist())

        def share(low: float, high: float) -> float:
            return float(np.mean((sample > low) & (sample < high)))

        low, high = float(sample.min()), float(sample.max())
        reason = None
        # Padding around the field of view stays negative after an offset, but fat and lung do not.
        if share(850, 1200) > (0.1 if low < -900 else 0.02) and share(-900, -150) < 0.002:
            reason = "it has many values near 1000 and none of fat or lung, like MR, or CT that is offset by 1024"
        elif voxels.dtype == np.uint8 or (low >= 0 and high == 255):
            reason = "it holds 8-bit values"
        elif percentiles[0] > -30 and low > -500 and modality != "CT":
            reason = f"its values run from {low:.4g} to {high:.4g}, like those of MR, PET or a normalised image"
        air = share(-1060, -940) > max(0.02, 3 * share(-700, -580))
        return cls(percentiles, reason, air, _KINDS.get(modality or ""), units)

    @property
    def histogram(self) -> NDArray[np.float64]:
        """The histogram's shape, and the order of magnitude of its width."""
        low, *middle, high = self.percentiles
        width = max(high - low, 1e-9)
        return np.array([*((value - low) / width for value in middle), np.log10(width) / 2])


@dataclass(frozen=True)
class ExpectedChannel:
    """What may be given as one channel."""

    name: str
    modalities: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    hounsfield: bool = False
    """Whether a channel of fixed scale takes HU."""
    highest: Range | None = None
    """Of a channel of fixed scale: the 99.5th percentiles of the scans that are not in HU."""
    air: bool | None = None
    """Whether all scans show a CT's air, or none comes near it."""
    histogram: tuple[float, ...] = ()
    spread: tuple[float, ...] = ()
    """The median of `Intensities.histogram`, and its standard deviation without outliers."""

    @classmethod
    def named(cls, name: str, modalities: Iterable[str]) -> Self:
        """All that the name tells. `modalities` are DICOM's codes for it."""
        kinds, is_ct = tuple(sorted({_KINDS[code] for code in modalities})), name.casefold() == "ct"
        air = False if kinds and "CT" not in kinds else None
        return cls(
            name, kinds, hounsfield=name.casefold() in _FIXED_SCALE, highest=None if is_ct else (0, 1e30), air=air
        )

    def as_in(self, scans: Sequence[Intensities]) -> Self:
        """This channel as a dataset's scans show it."""
        others = [scan.percentiles[-1] for scan in scans if scan.not_hounsfield]
        # PET is sometimes named CT, for the sake of nnU-Net's normalisation.
        named = () if others and self.name.casefold() == "ct" else self.modalities
        histograms = np.array([scan.histogram for scan in scans])
        middle = np.median(histograms, axis=0)
        far_from_air = all(scan.percentiles[0] > -200 for scan in scans)
        return type(self)(
            self.name,
            modalities=tuple(sorted({scan.modality for scan in scans if scan.modality}.union(named))),
            units=tuple(sorted({scan.units for scan in scans if scan.units})),
            hounsfield=len(others) < len(scans),
            highest=(min(others), max(others)) if others else None,
            air=True if all(scan.air for scan in scans) else False if far_from_air else None,
            histogram=tuple(middle.round(3).tolist()),
            spread=tuple((1.48 * np.median(np.abs(histograms - middle), axis=0)).round(3).tolist()),
        )

    def fault(self, scan: Intensities) -> str | None:
        takes, highest = f"the channel {self.name} takes", scan.percentiles[-1]
        if scan.modality and self.modalities and scan.modality not in self.modalities:
            return f"is {scan.modality}, and {takes} {' or '.join(self.modalities)}"
        if scan.units and self.units and scan.units not in self.units:
            return f"is in {scan.units}, and {takes} {' or '.join(self.units)}"
        if self.name.casefold() not in _FIXED_SCALE:
            if scan.air and self.air is False:
                return f"looks like a CT, with air at -1000, and {takes} none"
            if self.air and scan.percentiles[0] > -30:
                return f"has next to no negative values, and {takes} CT in Hounsfield units"
        elif scan.not_hounsfield is None:
            return None if self.hounsfield else f"is in Hounsfield units, and {takes} another scale"
        elif self.highest is None:
            return f"is not in the Hounsfield units that {takes}: {scan.not_hounsfield}"
        elif highest > 0 and not self.highest[0] / _OTHER_SCALE <= highest <= self.highest[1] * _OTHER_SCALE:
            usual = f"{self.highest[0]:.4g} to {self.highest[1]:.4g}"
            return f"has values up to about {highest:.4g}, and {takes} scans that reach {usual}, so its units differ"
        return None

    def distance(self, scan: Intensities) -> float:
        """Of the scan's histogram from this channel's, in standard deviations."""
        return float(np.sqrt(np.mean(((scan.histogram - self.histogram) / np.maximum(self.spread, 0.04)) ** 2)))


def intensity_fault(channels: Sequence[ExpectedChannel], scan: Sequence[Intensities]) -> tuple[int, str] | None:
    """The first channel that is at fault, and why."""
    faults = [channel.fault(own) for channel, own in zip(channels, scan, strict=True)]
    for first, second in combinations(range(len(channels)), 2):
        one, other = channels[first], channels[second]
        if one.fault(scan[second]) or other.fault(scan[first]):
            continue
        swapped = bool(faults[first] or faults[second])
        if not swapped and one.histogram and other.histogram:
            given = one.distance(scan[first]), other.distance(scan[second])
            turned = one.distance(scan[second]), other.distance(scan[first])
            swapped = min(given) > 2 and all(3 * near < far for near, far in zip(turned, given, strict=True))
        if swapped:
            order = ", ".join(channel.name for channel in channels)
            return first, f"is given as {one.name} and looks like {other.name}, so two channels seem swapped ({order})"
    return next(((index, fault) for index, fault in enumerate(faults) if fault), None)


def spacing_fault(spacing: Sequence[float], usual: Sequence[Range] = ()) -> str | None:
    """`usual` are the ranges of the finest and of the coarsest spacing in the other scans."""
    found = f"has a spacing of {' x '.join(f'{step:.3g}' for step in spacing)} mm"
    if not _SPACINGS[0] <= min(spacing) <= max(spacing) <= _SPACINGS[1]:
        return f"{found}, which no scan has. Mend its header, which may be in other units"
    for step, (low, high), factor in zip((min(spacing), max(spacing)), usual, _OTHER_SPACING, strict=False):
        if not low / factor <= step <= high * factor:
            others = f"{usual[0][0]:.3g} to {usual[-1][1]:.3g} mm"
            return f"{found}, and the dataset's is {others}. Mend its header, which may be in other units"
    return None


def grid_fault(
    grid: Grid, flat: bool, by_spacing: bool, sides: Sequence[int] | None, usual: Sequence[Range]
) -> str | None:
    """For a model of volumes or of `flat` images, which nnU-Net scales `by_spacing` or takes with these `sides`."""
    if grid.is_2d != flat:
        kinds = ("2D image", "3D volumes") if grid.is_2d else ("3D volume", "2D images")
        return f"is a {kinds[0]} ({grid.size}), and the dataset is of {kinds[1]}. Leave it out"
    if not flat:
        return spacing_fault(grid.spacing.tolist(), usual)
    if by_spacing and grid.has_blank_header:
        return (
            "gives no pixel spacing, by which nnU-Net scales this dataset's images. "
            "Pass the DICOM file, or save it as NIfTI or NRRD with its spacing"
        )
    if by_spacing:
        return spacing_fault(grid.spacing[1:].tolist(), usual[:1])
    if sides is not None and not sides[0] / _OTHER_SIZE <= side(grid) <= sides[1] * _OTHER_SIZE:
        return (
            f"is {grid.size} pixels, and the training images were about {sides[0]} to {sides[1]} a side. "
            "Scale it with --size ROWS COLUMNS, or pass --any-size if its pixels are as fine as theirs"
        )
    return None
