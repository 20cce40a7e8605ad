"""3D Slicer's `.seg.nrrd`. Segments that overlap lie in different layers, where they may reuse a value."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.colours import structure_colours
from nnunet_ramp.imaging.formats.itk import grid_of, open_file, read_layers, write
from nnunet_ramp.imaging.grid import Grid, Header, Raster
from nnunet_ramp.imaging.verification import verify_written


class SlicerSegments:
    def __init__(self, reader: Any) -> None:
        self._reader = reader
        self._fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
        self._numbers = sorted(int(m[1]) for key in self._fields if (m := re.fullmatch(r"Segment(\d+)_Name", key)))
        self.names = [self._fields[f"Segment{number}_Name"] for number in self._numbers]

    @cached_property
    def _layers(self) -> NDArray[Any]:
        return read_layers(self._reader)

    def draw(self, index: int, image: Header) -> Raster | None:
        number = self._numbers[index]
        # Before Slicer 4.11, each segment had a layer to itself, and neither field.
        layer = self._layers[..., int(self._fields.get(f"Segment{number}_Layer", number))]
        value = self._fields.get(f"Segment{number}_LabelValue")
        return Raster(layer != 0 if value is None else layer == int(value), grid_of(self._reader))


def write_segments(path: Path, labels: NDArray[Any], grid: Grid, structures: Mapping[str, Collection[int]]) -> None:
    """Write a label map as named, coloured segments. `structures` gives the label values of each name."""
    highest = max(int(labels.max()), *map(max, structures.values()))
    layers: list[NDArray[Any]] = []
    fields = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for number, (name, colour) in enumerate(structure_colours(list(structures)).items()):
        values = list(structures[name])
        layer = next((index for index, own in enumerate(layers) if not own[values].any()), len(layers))
        if layer == len(layers):
            layers.append(np.zeros(highest + 1, np.min_scalar_type(highest)))
        layers[layer][values] = min(values)
        facts = {
            "ID": f"Segment_{number + 1}",
            "Name": " ".join(name.split()),
            "Color": " ".join(f"{share / 255:.4f}" for share in bytes.fromhex(colour[1:])),
            "Layer": layer,
            "LabelValue": min(values),
            "Extent": " ".join(f"0 {length - 1}" for length in grid.shape[::-1]),
        }
        fields |= {f"Segment{number}_{key}": str(value) for key, value in facts.items()}
    voxels = np.transpose(layers)[labels] if len(layers) > 1 else layers[0][labels]
    write(path, voxels, grid, fields)
    verify_written(path, voxels, lambda written: read_layers(open_file(written)))
