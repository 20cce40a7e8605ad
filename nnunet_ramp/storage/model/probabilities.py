"""The probabilities that `--npz` saves, read one output at a time: all of them together can take many gigabytes."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.dataset.reader import Labels


def saved_outputs(path: Path, remedy: str = "") -> Iterator[NDArray[np.float32]]:
    """Each of the network's outputs in turn, as `[z, y, x]`."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("probabilities.npy") as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            (count, *shape), interleaved, dtype = read_header(file)
            if interleaved:  # Not how nnU-Net saves them, and not to be had in parts.
                file.seek(0)
                yield from npy.read_array(file).astype(np.float32)
                return
            for _ in range(count):
                stored = np.frombuffer(file.read(prod(shape) * dtype.itemsize), dtype)
                yield stored.reshape(shape).astype(np.float32, copy=False)
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise RampError(f"Cannot read {path}: {error}. {remedy}") from None


class LabelsSoFar:
    """nnU-Net's label map, built up output by output: the likeliest one, or the regions above a half in their order."""

    def __init__(self, dataset_json: Mapping[str, Any], shape: tuple[int, ...]) -> None:
        scheme = LabelScheme.from_dataset_json(dataset_json)
        self._regions = dataset_json["regions_class_order"] if scheme.has_regions else None
        self._highest = np.zeros(() if self._regions else shape, np.float32)
        self.labels: Labels = np.zeros(shape, np.min_scalar_type(max(map(max, scheme.values.values()))))

    def add(self, output: int, probability: NDArray[np.float32]) -> None:
        if self._regions:
            self.labels[probability > 0.5] = self._regions[output]
        else:
            self.labels[probability > self._highest] = output
            np.maximum(self._highest, probability, out=self._highest)
