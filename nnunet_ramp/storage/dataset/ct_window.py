"""A CT window that holds every structure.

nnU-Net clips CT to the 0.5th and 99.5th percentile of all marked voxels, so a structure that few cases annotate can
fall outside. Planning keeps a fingerprint that it finds, so ours is written beforehand, with a wider window.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import TABLE_KEY
from nnunet_ramp.atomic import write_json
from nnunet_ramp.errors import RampError
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset, channel_names
from nnunet_ramp.storage.folders import Dataset

FINGERPRINT_FILE = "dataset_fingerprint.json"
QUARTILES_KEY = "ramp_ct_quartiles"
"""In dataset.json: each structure's middle half of intensities, per CT channel. Training then needs no raw data."""
_LEVELS = (np.arange(200) + 0.5) / 2
_SAMPLE = 1_000_000
"""Voxels kept of a case, shared among its label values."""


@dataclass(frozen=True)
class CaseIntensity:
    """One case's share of the fingerprint. Its size does not depend on the case's."""

    spacing: tuple[float, ...]
    shape: tuple[int, ...]
    cropped_shape: tuple[int, ...]
    foreground: NDArray[np.float32] | None
    """`[channel, level]`: evenly spaced quantiles of the marked voxels."""
    structures: dict[str, NDArray[np.float32]]
    """`[channel, 4]`: the percentiles 0.5, 25, 75 and 99.5 of each marked structure."""

    def permuted(self, order: Sequence[int]) -> "CaseIntensity":
        """As measured on the transposed arrays."""
        sizes = {name: getattr(self, name) for name in ("spacing", "shape", "cropped_shape")}
        return replace(self, **{name: tuple(size[axis] for axis in order) for name, size in sizes.items()})  # type: ignore[arg-type]


def ct_channels(dataset_json: Mapping[str, Any]) -> list[int]:
    return [index for index, name in enumerate(channel_names(dataset_json)) if name.casefold() == "ct"]


def measure_intensity(
    channels: Sequence[NDArray[Any]], labels: NDArray[Any], spacing: Sequence[float], scheme: LabelScheme
) -> CaseIntensity:
    """Measure arrays of three axes each, slice by slice, so that no second volume is held."""
    used = [np.zeros(length, bool) for length in labels.shape]
    counts: Counter[int] = Counter()
    for plane in labels:
        values, numbers = np.unique(plane[plane > 0], return_counts=True)
        counts.update(dict(zip(values.astype(int).tolist(), numbers.tolist(), strict=True)))
    stride = {value: count * len(counts) // _SAMPLE + 1 for value, count in counts.items() if value != scheme.ignore}
    samples: dict[int, list[NDArray[Any]]] = {value: [] for value in stride}
    for index, plane in enumerate(labels):
        nonzero = np.any([channel[index] != 0 for channel in channels], axis=0)
        used[0][index] = nonzero.any()
        used[1] |= nonzero.any(axis=1)
        used[2] |= nonzero.any(axis=0)
        marked = plane > 0
        values, voxels = plane[marked], np.array([channel[index][marked] for channel in channels], np.float32)
        for value in stride.keys() & set(np.unique(values).tolist()):
            samples[value].append(voxels[:, values == value][:, :: stride[value]].copy())
    pooled = {value: np.concatenate(parts, axis=1) for value, parts in samples.items()}

    def percentiles(values: Sequence[int], levels: Any) -> NDArray[np.float32]:
        # Thinning all values about alike keeps their shares.
        coarsest = max(stride[value] for value in values)
        voxels = np.concatenate([pooled[value][:, :: round(coarsest / stride[value])] for value in values], axis=1)
        return np.asarray(np.percentile(voxels, levels, axis=1).T, np.float32)

    found = {name: [value for value in members if value in pooled] for name, members in scheme.values.items()}
    return CaseIntensity(
        spacing=tuple(float(step) for step in spacing),
        shape=labels.shape,
        cropped_shape=tuple(int(np.ptp(np.flatnonzero(axis))) + 1 if axis.any() else len(axis) for axis in used),
        foreground=percentiles(list(pooled), _LEVELS) if pooled else None,
        structures={name: percentiles(values, [0.5, 25, 75, 99.5]) for name, values in found.items() if values},
    )


def quartiles(cases: Sequence[CaseIntensity], channels: Sequence[int]) -> dict[str, dict[str, list[float]]]:
    """The value of `QUARTILES_KEY`."""
    typical = _typical(cases)
    return {str(index): {name: levels[index, 1:3].tolist() for name, levels in typical.items()} for index in channels}


def fingerprint(cases: Sequence[CaseIntensity]) -> dict[str, Any]:
    """nnU-Net's fingerprint, but with a window that reaches each structure's own 0.5th and 99.5th percentile."""
    if all(case.foreground is None for case in cases):
        raise RampError("No case holds a marked voxel, so there is nothing to learn. Check the label files.")
    pooled = np.concatenate([case.foreground for case in cases if case.foreground is not None], axis=1).astype(float)
    typical = np.array(list(_typical(cases).values()))
    properties = {}
    for index, values in enumerate(pooled):
        low = float(min(np.percentile(values, 0.5), typical[:, index, 0].min()))
        high = float(max(np.percentile(values, 99.5), typical[:, index, 3].max()))
        properties[str(index)] = {
            "mean": float(values.mean()),
            "median": float(np.median(values)),
            "std": float(values.std()) or 1.0,
            "min": min(float(values.min()), low),
            "max": max(float(values.max()), high),
            "percentile_00_5": low,
            "percentile_99_5": high,
        }
    return {
        "spacings": [case.spacing for case in cases],
        "shapes_after_crop": [case.cropped_shape for case in cases],
        "foreground_intensity_properties_per_channel": properties,
        "median_relative_size_after_cropping": float(
            np.median([np.prod(case.cropped_shape) / np.prod(case.shape) for case in cases])
        ),
    }


def write_fingerprint(dataset: int | str) -> None:
    """Measure a raw CT dataset, and leave a fingerprint for the next planning whose window holds every structure."""
    opened = OpenDataset.find_raw(dataset)
    found, dataset_json = opened.dataset, opened.dataset_json
    if not (channels := ct_channels(dataset_json)):
        raise RampError(f"{found.name} has no channel named CT, so nnU-Net clips nothing and its fingerprint is right.")
    cases = measure_cases(opened)
    found.preprocessed.mkdir(parents=True, exist_ok=True)
    write_json(found.preprocessed / FINGERPRINT_FILE, fingerprint(cases))
    measured = quartiles(cases, channels)
    if dataset_json.get(QUARTILES_KEY) != measured:
        write_json(found.raw / "dataset.json", dataset_json | {QUARTILES_KEY: measured})


def check_ct_window(dataset: Dataset, plans: Mapping[str, Any]) -> None:
    """Raise if the plans' CT window cuts off more than a quarter of a structure at either end."""
    dataset_json = dataset.dataset_json()
    schemes = [settings.get("normalization_schemes", []) for settings in plans["configurations"].values()]
    channels = [i for i in ct_channels(dataset_json) if any(used[i : i + 1] == ["CTNormalization"] for used in schemes)]
    # Without a table every case holds every structure, and none is rare.
    if not channels or TABLE_KEY not in dataset_json:
        return
    measured = dataset_json.get(QUARTILES_KEY)
    if measured is None and dataset.has_raw:
        measured = quartiles(measure_cases(OpenDataset.find(dataset)), channels)
    clipped = []
    for index in channels:
        window = plans["foreground_intensity_properties_per_channel"][str(index)]
        low, high = window["percentile_00_5"], window["percentile_99_5"]
        clipped += [
            f"  {name} lies at {first:.0f} to {third:.0f}, and the window is {low:.0f} to {high:.0f}"
            for name, (first, third) in (measured or {}).get(str(index), {}).items()
            if first < low - 0.5 or third > high + 0.5
        ]
    if clipped:
        listing = "\n".join(clipped)
        raise RampError(
            f"The CT window in the plans of {dataset.name} clips away a structure:\n{listing}\n"
            "Widen it, then plan again with your earlier options but without --clean:\n"
            f"  nnunet-ramp fingerprint {dataset.id}\n"
            f"  nnUNetv2_plan_and_preprocess -d {dataset.id}"
        )


def _typical(cases: Sequence[CaseIntensity]) -> dict[str, NDArray[np.float32]]:
    """The median over cases, so that one scan with metal or a stray outline does not stretch the window."""
    names = dict.fromkeys(name for case in cases for name in case.structures)
    return {name: np.median([c.structures[name] for c in cases if name in c.structures], axis=0) for name in names}


def measure_cases(opened: OpenDataset) -> list[CaseIntensity]:
    def measure(case: str) -> CaseIntensity:
        image, properties, labels = opened.read_case(case)
        return measure_intensity(list(image), labels.values, properties["spacing"], opened.scheme)

    return map_cases(measure, list(opened.files), "Measuring CT intensities", workers=4, threads=True)
