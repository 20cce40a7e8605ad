"""A mask on its way back to the scan that it was predicted for, and into the formats that other programs open."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, cast, get_args

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.arguments import as_list
from nnunet_ramp.atomic import replacing
from nnunet_ramp.errors import RampError, blaming, suggestion
from nnunet_ramp.imaging.dicom.outline_files import LABEL
from nnunet_ramp.imaging.dicom.rtstruct import write_rtstruct
from nnunet_ramp.imaging.dicom.seg import write_seg
from nnunet_ramp.imaging.dicom.series import open_series
from nnunet_ramp.imaging.formats.readers import stored_grid
from nnunet_ramp.imaging.formats.slicer import write_segments
from nnunet_ramp.imaging.grid import Grid, Header
from nnunet_ramp.imaging.image_files import Image, ImageFiles
from nnunet_ramp.imaging.layout import Layout, write_file
from nnunet_ramp.imaging.orientation import Axes, is_sheared, matching_axes, squared
from nnunet_ramp.imaging.resampling import resample, scaled_labels
from nnunet_ramp.imaging.slices import Slices

Format = Literal["rtstruct", "seg", "nifti", "slicer", "png"]
ENDINGS = {"rtstruct": ".rtstruct.dcm", "seg": ".seg.dcm", "nifti": ".nii.gz", "slicer": ".seg.nrrd", "png": ".png"}


def parse_formats(formats: str | Sequence[str]) -> list[Format]:
    names = list(dict.fromkeys(name.lower() for name in as_list(formats)))
    for name in names:
        if name not in get_args(Format):
            raise RampError(f"There is no format '{name}'. {suggestion(name, get_args(Format))}")
    return cast(list[Format], names)


@dataclass(frozen=True)
class Original:
    """A scan's first channel."""

    image: ImageFiles
    grid: Grid
    """The grid that it is read on, which is rectangular and evenly spaced."""
    turn: Axes = field(default_factory=Axes)
    """What it gets before it is stored for nnU-Net."""
    slices: Slices | None = None
    """Of DICOM."""
    file_grid: Grid | None = None
    """Of any other file."""

    @classmethod
    def of(cls, image: Image, header: Header, layout: Layout) -> Self:
        own = ImageFiles.of(image)
        file_grid = None if header.slices else stored_grid(own.path)
        return cls(own, header.grid, layout.axes(header.grid), header.slices, file_grid)

    def as_json(self) -> dict[str, Any]:
        return {
            "path": str(self.image.path),
            **_grid_json(self.grid),
            "turn": [self.turn.order, self.turn.flipped],
            "members": list(map(str, self.image.members)),
            "frames": self.image.frames,
            "slices": self.slices and self.slices.as_json(),
            "file_grid": self.file_grid and _grid_json(self.file_grid),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Version 0.2.1 stored only the path and the grid."""
        members, frames = tuple(map(Path, stored.get("members", ()))), tuple(stored.get("frames", ()))
        return cls(
            ImageFiles(Path(stored["path"]), members, frames),
            _json_grid(stored),
            Axes(*map(tuple, stored.get("turn", ()))),
            Slices.from_json(stored["slices"]) if stored.get("slices") else None,
            _json_grid(stored["file_grid"]) if stored.get("file_grid") else None,
        )

    def on_grid(self, labels: NDArray[Any]) -> NDArray[Any]:
        """A label map of the stored image, scaled and turned back."""
        if self.grid.is_2d:
            labels = scaled_labels(labels, self.turn.of_grid(self.grid).shape[1:])
        return self.turn.inverse().of_array(labels)

    @property
    def plain_format(self) -> Format:
        return "nifti" if self.grid.located else "png"

    def suitable_format(self, header: Header) -> Format:
        if self.slices is None:
            return self.plain_format
        return "rtstruct" if header.grid.located and header.frame else "seg"

    def check(self, formats: Sequence[Format]) -> None:
        """Stop if the scan's mask cannot be written in one of these."""
        if "png" in formats and not self.grid.is_2d:
            raise RampError(f"{self.image} is a volume, whose mask no PNG can hold. Choose another --format.")
        for name in (name for name in formats if name in ("rtstruct", "seg")):
            if self.slices is None:
                raise RampError(f"{self.image} is not known as DICOM, which {name} refers to. Choose another --format.")
            if name == "rtstruct" and not self.grid.located:
                raise RampError(f"{self.image} has no place in space, which RTSTRUCT needs. Choose --format seg.")

    def write(
        self, stem: Path, labels: NDArray[Any], name: Format, scheme: LabelScheme, model: str, label: str = LABEL
    ) -> Path:
        """Write a label map of `grid`, whole or not at all, on the scan's own slices and in its own axis order."""
        path = stem.with_name(stem.name + ENDINGS[name])
        if name in ("rtstruct", "seg"):
            with blaming(self.image):
                scan = open_series(self.image.path, self.image.members, self.image.frames)
                if not scan.header.grid.same_as(self.grid):
                    raise RampError("has changed since it was read. Prepare and predict it again.")
            writer = write_rtstruct if name == "rtstruct" else write_seg
            writer(path, labels, scheme.values, scan, model=model, label=label)
            return path
        labels, grid = (labels, self.grid) if name == "png" else self._as_acquired(labels)
        with replacing(path) as scratch:
            if name == "slicer":
                write_segments(scratch, labels, grid, scheme.values)
            else:
                write_file(scratch, labels, grid)
        return path

    def _as_acquired(self, labels: NDArray[Any]) -> tuple[NDArray[Any], Grid]:
        if self.slices is not None:
            return self.slices.from_grid(labels), squared(self.slices.nominal_grid)
        own = self.file_grid or self.grid
        if is_sheared(own):
            return resample(labels, self.grid, own, labels=True), own
        return (matching_axes(self.grid, own) or Axes()).of_array(labels), squared(own)


def _grid_json(grid: Grid) -> dict[str, Any]:
    return {"shape": grid.shape, "affine": grid.affine.tolist(), "located": grid.located}


def _json_grid(stored: dict[str, Any]) -> Grid:
    return Grid(tuple(stored["shape"]), np.array(stored["affine"]), stored["located"])
