"""From the values that a DICOM image stores to the intensities that they stand for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom.pixels import apply_color_lut

from nnunet_ramp.imaging.dicom.headers import DicomFrame
from nnunet_ramp.imaging.dicom.suv import suv_factors

_UNITS = {"CT": "HU", "PT": "SUV"}
_LOWEST_HU = -1024


class Intensities:
    """The rule for one series: Hounsfield units for CT, SUV for PET, and else values that rise with brightness."""

    def __init__(self, frames: Sequence[DicomFrame]) -> None:
        first = frames[0].content
        self.modality: str | None = str(first.get("Modality") or "") or None
        is_grey = first.PhotometricInterpretation.startswith("MONOCHROME")
        self.units = _UNITS.get(self.modality or "") if is_grey else None
        factors = suv_factors(frames) if self.units == "SUV" else [1.0] * len(frames)
        self._rescales = {frame: factor * _rescale(frame) for frame, factor in zip(frames, factors, strict=True)}
        # MONOCHROME1 says how to display a value. It does not change what was measured.
        inverted = first.PhotometricInterpretation == "MONOCHROME1" and self.units is None
        self._mirror = self._sum_of_limits(first) if inverted else None
        self.dtype = self._dtype(first)

    def of(self, frame: DicomFrame, stored: NDArray[Any]) -> NDArray[Any]:
        content = frame.content
        if content.PhotometricInterpretation == "PALETTE COLOR":
            colours = apply_color_lut(stored, content)
            return np.asarray(colours >> 8 * (colours.dtype.itemsize - 1))
        slope, intercept = self._rescales[frame].tolist()
        if table := content.get("ModalityLUTSequence"):
            values = _looked_up(stored, table[0])
        elif slope == 1 and intercept % 1 == 0 and stored.dtype.itemsize <= 2:
            values = stored + np.int32(intercept) if intercept else stored
        else:
            values = stored * slope + intercept
        if self._mirror is not None:
            values = self._mirror - values.astype(float)
        padded = _padding(content, stored)
        if padded is None:
            return values
        return np.where(padded, np.int32(_LOWEST_HU) if self.units == "HU" else values[~padded].min(initial=0), values)

    def _sum_of_limits(self, content: Any) -> float:
        """The lowest and the highest intensity that the series could hold, added up."""
        if table := content.get("ModalityLUTSequence"):
            return float(2 ** table[0].LUTDescriptor[2] - 1)
        lowest = -(2 ** (content.BitsStored - 1)) if content.PixelRepresentation else 0
        limits = np.array(list(self._rescales.values())) @ [[lowest, lowest + 2**content.BitsStored - 1], [1, 1]]
        return float(limits.min() + limits.max())

    def _dtype(self, content: Any) -> np.dtype[Any]:
        slopes, intercepts = np.array(list(self._rescales.values())).T
        if content.PhotometricInterpretation == "PALETTE COLOR":
            return np.dtype(np.uint8)
        if content.get("ModalityLUTSequence"):
            return np.dtype(np.int32 if self.units else np.uint16)
        if "PixelRepresentation" not in content or self.units == "SUV" or (slopes != 1).any() or (intercepts % 1).any():
            return np.dtype(np.float32)
        if not intercepts.any() and not (self.units and "PixelPaddingValue" in content):
            return np.dtype(f"{'i' if content.PixelRepresentation else 'u'}{max(1, content.BitsAllocated // 8)}")
        # The reader widens this for the rare series that needs it.
        return np.dtype(np.int16)


def _rescale(frame: DicomFrame) -> NDArray[np.float64]:
    slope = frame.value("PixelValueTransformationSequence", "RescaleSlope")
    intercept = frame.value("PixelValueTransformationSequence", "RescaleIntercept")
    return np.array([slope or 1, intercept or 0], float)


def _looked_up(stored: NDArray[Any], table: Any) -> NDArray[Any]:
    """pydicom's own function takes tables of 8 and 16 bits only, and radiographs come with 10 to 15 as well."""
    entries = np.frombuffer(table.LUTData, "<u2") if isinstance(table.LUTData, bytes) else np.array(table.LUTData)
    return entries.take(stored.astype(np.intp) - table.LUTDescriptor[1], mode="clip")


def _padding(content: Any, stored: NDArray[Any]) -> NDArray[np.bool_] | None:
    """The pixels that only fill the frame, such as those outside a CT's round field of view."""
    limits = [content.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not isinstance(limits[0], int) or stored.ndim > 2:
        return None
    # Some scanners write -2000 as the unsigned number with the same bits.
    cast = np.array([limit for limit in limits if limit is not None]).astype(stored.dtype)
    padded = (stored >= cast.min()) & (stored <= cast.max())
    # Padding lies outside the image's own range. A value within it is left over from before the image was processed.
    return None if stored.min() < cast.min() and cast.max() < stored.max() else padded
