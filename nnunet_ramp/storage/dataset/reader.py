"""Images and label files, read and written as nnU-Net does, and checked against the dataset's labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.imaging.verification import verify_written

Labels = NDArray[np.integer[Any]]
_REMEDY = "Give label maps that are numbered as in dataset.json; 'nnunet-ramp convert' makes them from other kinds."


@dataclass(frozen=True)
class StoredLabels:
    values: Labels
    """Three axes; a 2D image is one slice."""
    properties: dict[str, Any]
    """What nnU-Net's reader needs to write another map at the same place."""
    spacing: tuple[float, ...] | None
    """Millimetres along the three axes, where the file states them."""

    @property
    def present(self) -> set[int]:
        """The values that occur."""
        return set(count_values(self.values))

    def lies_on(self, other: "StoredLabels") -> bool:
        """Whether the headers put both maps' corners within half a voxel of each other. True without headers."""
        here, there = self._corners(), other._corners()
        if here is None or there is None or self.spacing is None:
            return True
        return bool(np.linalg.norm(here - there, axis=1).max() < min(self.spacing) / 2)

    def _corners(self) -> NDArray[np.float64] | None:
        if (header := self.properties.get("sitk_stuff")) is not None:
            origin = np.array(header["origin"])
            steps = np.reshape(header["direction"], (origin.size, -1)) * header["spacing"]
        elif (header := self.properties.get("nibabel_stuff")) is not None:
            affine = header.get("reoriented_affine", header["original_affine"])
            origin, steps = affine[:3, 3], affine[:3, :3]
        else:
            return None
        return np.vstack([origin, origin + (steps * self.values.shape[::-1][: origin.size]).T])


def count_values(labels: Labels) -> Counter[int]:
    """The voxels of each value that occurs. By slice, since counting takes eight bytes a voxel."""
    counts: Counter[int] = Counter()
    for plane in labels:
        counts.update({value: count for value, count in enumerate(np.bincount(plane.ravel()).tolist()) if count})
    return counts


def has_header(properties: Mapping[str, Any]) -> bool:
    """Whether nnU-Net's reader found a spacing and a position in the file."""
    return "sitk_stuff" in properties or "nibabel_stuff" in properties


def label_files(folder: Path, ending: str) -> dict[str, Path]:
    """A folder's label maps, by case."""
    if not folder.is_dir():
        raise RampError(f"There is no folder {folder}.")
    found = (path for path in sorted(folder.iterdir()) if path.name.lower().endswith(ending.lower()))
    return {path.name[: -len(ending)]: path for path in found if not path.name.startswith(".")}


def nnunet_reader(dataset_json: Mapping[str, Any], example: Path) -> Any:
    """The reader and writer that nnU-Net uses for this dataset."""
    from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json

    return determine_reader_writer_from_dataset_json(dataset_json, str(example), verbose=False)()


class CaseReader:
    def __init__(self, dataset_json: Mapping[str, Any], example: Path) -> None:
        self.scheme = LabelScheme.from_dataset_json(dataset_json)
        try:
            self.nnunet = nnunet_reader(dataset_json, example)
        except RuntimeError:
            raise RampError(f"None of nnU-Net's readers can read {example}. Restore the file.") from None
        self._declared = sorted({0, *(value for members in self.scheme.values.values() for value in members)})

    def reference(self, path: Path) -> StoredLabels:
        ignore = [] if self.scheme.ignore is None else [self.scheme.ignore]
        return self._read(path, self._declared + ignore)

    def prediction(self, path: Path) -> StoredLabels:
        return self._read(path, self._declared)

    def image(self, channels: Sequence[Path]) -> tuple[NDArray[np.float32], dict[str, Any]]:
        """`[channel, z, y, x]`, and the properties that nnU-Net's reader gives."""
        try:
            return self.nnunet.read_images([str(path) for path in channels])
        except Exception as error:  # Each of nnU-Net's readers fails in its own library's way.
            raise RampError(f"Cannot read {some_of(channels)}: {str(error).strip()}") from None

    def write(self, path: Path, labels: Labels, properties: Mapping[str, Any]) -> Path:
        """Write a label map, and read it back. An `OSError` says that it is not whole."""
        try:
            self.nnunet.write_seg(labels, str(path), properties)
        except RuntimeError as error:  # How SimpleITK reports the failures that it notices.
            raise OSError(f"{path.name} cannot be written") from error
        verify_written(path, labels, lambda written: self.nnunet.read_seg(str(written))[0][0])
        return path

    def _read(self, path: Path, allowed: list[int]) -> StoredLabels:
        try:
            stored, properties = self.nnunet.read_seg(str(path))
        except Exception as error:  # Each of nnU-Net's readers fails in its own library's way.
            raise RampError(f"Cannot read {path} as a label map: {str(error).strip()}") from None
        if not all(np.array_equal(stored[0], channel) for channel in stored[1:]):
            raise RampError(f"{path} holds colours or several volumes. Expected one label value per voxel. {_REMEDY}")
        with np.errstate(invalid="ignore"):
            values = stored[0].astype(np.min_scalar_type(max(allowed)))
        declared = np.isin(np.arange(int(values.max()) + 1), allowed)
        if not (np.array_equal(values, stored[0]) and (declared.all() or declared[values].all())):
            strange = (f"{value:g}" for value in np.setdiff1d(stored[0], allowed))
            raise RampError(
                f"{path} holds the values {some_of(strange)}, and the dataset's labels are {some_of(allowed, 30)}. "
                + _REMEDY
            )
        # nnU-Net invents a spacing of 1 for PNG, and for TIFF without a JSON file beside it.
        has_sidecar = type(self.nnunet).__name__ == "Tiff3DIO" and path.with_suffix(".json").is_file()
        spacing = tuple(map(float, properties["spacing"])) if has_header(properties) or has_sidecar else None
        return StoredLabels(values, properties, spacing)
