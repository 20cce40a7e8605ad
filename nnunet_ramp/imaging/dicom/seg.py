"""DICOM segmentations: binary, fractional or label map. Frames are placed by position, as empty ones are left out."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.dicom.rtstruct import check_frame
from nnunet_ramp.imaging.dicom.series import Frame, decode, frame_value, frames_of, open_file
from nnunet_ramp.imaging.grid import Grid, Header, Raster, affine_from


class Segmentation:
    def __init__(self, path: Path, content: Any) -> None:
        self._path, self._content = path, content
        segments = [segment for segment in content.SegmentSequence if segment.SegmentNumber != 0]
        self._numbers = [int(segment.SegmentNumber) for segment in segments]
        self.names = [str(segment.get("SegmentLabel") or "") for segment in segments]

    @cached_property
    def _frames(self) -> dict[int | None, list[Frame]]:
        """By segment number. A label map's frames belong to all segments, and have none."""
        frames: dict[int | None, list[Frame]] = {}
        for frame in frames_of(self._path, self._content):
            number = frame_value(self._content, frame.index, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
            frames.setdefault(None if self._content.SegmentationType == "LABELMAP" else int(number), []).append(frame)
        return frames

    @cached_property
    def _with_pixels(self) -> Any:
        return open_file(self._path, pixels=True)

    def draw(self, index: int, image: Header) -> Raster | None:
        content, number = self._content, self._numbers[index]
        check_frame(content.get("FrameOfReferenceUID"), image)
        frames = self._frames.get(None) or self._frames.get(number)
        if not frames:
            return None
        grid, slots = self._grid(frames, image.grid)
        voxels = np.zeros(grid.shape, bool)
        for slot, plane in zip(slots, self._planes([frame.index for frame in frames]), strict=True):
            if content.SegmentationType == "LABELMAP":
                voxels[slot] |= plane == number
            else:
                voxels[slot] |= plane > (content.get("MaximumFractionalValue") or 1) / 2
        return Raster(voxels, grid)

    def _grid(self, frames: list[Frame], image: Grid) -> tuple[Grid, list[int]]:
        first, plane = frames[0], (self._content.Rows, self._content.Columns)
        if first.position is None:
            if len(frames) > 1:
                raise RampError("gives its frames no place in space. Export it again with its series.")
            return Grid((1, *plane)), [0]
        positions = np.array([frame.position for frame in frames])
        depths = positions @ first.normal
        origin = positions[depths.argmin()]
        stated = frame_value(self._content, first.index, "PixelMeasuresSequence", "SpacingBetweenSlices")
        for step in filter(None, (abs(float(stated or 0)), np.abs(first.normal @ image.affine[:3, :3]).max())):
            slots = np.rint((depths - depths.min()) / step).astype(int)
            if np.abs(origin + slots[:, None] * step * first.normal - positions).max() < 0.2 * step:
                affine = affine_from([first.normal * step, *first.steps], origin)
                return Grid((int(slots.max()) + 1, *plane), affine, located=True), slots.tolist()
        raise RampError("has frames that fit neither its own slice spacing nor the image's. Export it again.")

    def _planes(self, indices: list[int]) -> Iterator[NDArray[Any]]:
        content = self._with_pixels
        if content.BitsAllocated != 1 or content.file_meta.TransferSyntaxUID.is_compressed:
            yield from decode(content, indices)
            return
        # One-bit frames follow each other without padding, so a frame may start in the middle of a byte.
        packed, size = np.frombuffer(content.PixelData, np.uint8), content.Rows * content.Columns
        for index in indices:
            start, skipped = divmod(index * size, 8)
            bits = np.unpackbits(packed[start : start + size // 8 + 2], bitorder="little")
            yield bits[skipped : skipped + size].reshape(content.Rows, content.Columns)
