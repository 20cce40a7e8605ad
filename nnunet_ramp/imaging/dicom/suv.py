"""PET as the standardised uptake value by body weight: activity per millilitre over injected activity per gram.

The choice of times follows the vendor-neutral method of the QIBA FDG-PET/CT profile.
"""

from collections.abc import Sequence
from datetime import date, datetime, time
from typing import Any

from pydicom.valuerep import DA, DT, TM

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.dicom.headers import DicomFrame

_PHILIPS_SUV_FACTOR, _PHILIPS_ACTIVITY_FACTOR = 0x70531000, 0x70531009
_GE_SCAN_START = 0x0009100D
_DAY, _SHORT_LIVED = 86_400, 4 * 3600
_LEAD = 600
"""Seconds by which a dynamic scan may start before the injection."""


def suv_factors(frames: Sequence[DicomFrame]) -> list[float]:
    """For each slice of a PET series, the factor from its rescaled values to SUV."""
    first = frames[0]
    units, kind = _value(first, "Units"), _value(first, "SUVType") or "BW"
    if units == "GML" and kind == "BW":
        return [1.0] * len(frames)
    if units == "CNTS" and _private(first, _PHILIPS_SUV_FACTOR):
        return [float(_private(frame, _PHILIPS_SUV_FACTOR)) for frame in frames]
    if units == "CNTS" and _private(first, _PHILIPS_ACTIVITY_FACTOR):
        to_activity = [float(_private(frame, _PHILIPS_ACTIVITY_FACTOR)) for frame in frames]
    elif units == "BQML":
        to_activity = [1.0] * len(frames)
    else:
        raise _refusal(f"is in SUV of the type {kind}" if units == "GML" else f"has the Units {units or '(none)'}")
    drug = (_value(first, "RadiopharmaceuticalInformationSequence") or [{}])[0]
    grams = 1000 * _number(_value(first, "PatientWeight"), "PatientWeight", 0.005, 700)
    dose = _number(drug.get("RadionuclideTotalDose"), "RadionuclideTotalDose", 1e5, 1e11)
    return [factor * grams / (dose * left) for factor, left in zip(to_activity, _undecayed(frames, drug), strict=True)]


def _undecayed(frames: Sequence[DicomFrame], drug: Any) -> list[float]:
    """The share of the dose that was left at the time to which each slice's values refer."""
    correction = _value(frames[0], "DecayCorrection")
    if correction == "ADMIN":
        return [1.0] * len(frames)
    half_life = _number(drug.get("RadionuclideHalfLife"), "RadionuclideHalfLife", 1, 1e9)
    if correction == "START":
        return [0.5 ** (_since_injection(_scan_start(frames), drug, half_life) / half_life)] * len(frames)
    if correction != "NONE":
        raise _refusal("does not say its DecayCorrection")
    middles = [
        _since_injection(_moment(frame, "Acquisition"), drug, half_life)
        + _number(_value(frame, "ActualFrameDuration"), "ActualFrameDuration", 1, 1e8) / 2000
        for frame in frames
    ]
    return [0.5 ** (seconds / half_life) for seconds in middles]


def _scan_start(frames: Sequence[DicomFrame]) -> datetime | None:
    """A series that was reconstructed later carries that later time, so its acquisition counts."""
    series = _moment(frames[0], "Series")
    acquired = min(filter(None, (_moment(frame, "Acquisition") for frame in frames)), default=None)
    if series and (acquired is None or series <= acquired):
        return series
    return _date_time(_private(frames[0], _GE_SCAN_START)) or acquired


def _since_injection(moment: datetime | None, drug: Any, half_life: float) -> float:
    injected = _date_time(drug.get("RadiopharmaceuticalStartDateTime"))
    if moment is None:
        raise _refusal("gives no SeriesTime or AcquisitionTime")
    if injected is None:
        if half_life > _SHORT_LIVED or not drug.get("RadiopharmaceuticalStartTime"):
            raise _refusal("gives no RadiopharmaceuticalStartDateTime")
        injected = datetime.combine(moment.date(), _time(drug.RadiopharmaceuticalStartTime))
    seconds = (moment - injected).total_seconds()
    if half_life <= _SHORT_LIVED:
        # Anonymisers shift some dates and not others, and a scan may begin after midnight.
        seconds = (seconds + _LEAD) % _DAY - _LEAD
    if not -_LEAD <= seconds <= 8 * half_life:
        raise _refusal("has times of injection and scan that do not fit together")
    return seconds


def _value(frame: DicomFrame, keyword: str) -> Any:
    """A series that was converted to one multi-frame file keeps its attributes in one of these two groups."""
    stated = frame.value("UnassignedPerFrameConvertedAttributesSequence", keyword)
    return stated or frame.value("UnassignedSharedConvertedAttributesSequence", keyword)


def _private(frame: DicomFrame, tag: int) -> str:
    value = frame.content[tag].value if tag in frame.content else None
    text = value.decode("ascii").strip("\0 ") if isinstance(value, bytes) else str(value or "")
    return text if text.strip("0.") else ""


def _moment(frame: DicomFrame, prefix: str) -> datetime | None:
    day, clock = _value(frame, f"{prefix}Date") or _value(frame, "SeriesDate"), _value(frame, f"{prefix}Time")
    return datetime.combine(DA(day) if day else date.min, _time(clock)) if clock else None


def _time(text: str) -> time:
    return TM(str(text).replace(":", ""))


def _date_time(text: str | None) -> datetime | None:
    """None also for a date alone."""
    return DT(str(text)).replace(tzinfo=None) if text and len(str(text)) >= len("YYYYMMDDhhmm") else None


def _number(value: Any, keyword: str, low: float, high: float) -> float:
    if not value:
        raise _refusal(f"gives no {keyword}")
    if not low <= float(value) <= high:
        raise _refusal(f"gives a {keyword} that cannot be in the standard's unit")
    return float(value)


def _refusal(cause: str) -> RampError:
    return RampError(
        f"is PET that cannot be read as SUV by body weight: its header {cause}. Export the attenuation-corrected "
        "series with the patient's weight and the dose and time of injection, or give it as NIfTI in SUV."
    )
