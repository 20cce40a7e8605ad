"""3D Slicer's `.seg.nrrd`. Segments that overlap lie in different layers, where they may reuse a value."""

import re
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from nnunet_ramp.imaging.formats.itk import grid_of, read_layers
from nnunet_ramp.imaging.grid import Header, Raster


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
