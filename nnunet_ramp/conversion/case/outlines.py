"""A case's outlines, one structure at a time, from whatever files hold them."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from nnunet_ramp.conversion.sources.source_case import SourceCase
from nnunet_ramp.errors import RampError, blaming, some_of
from nnunet_ramp.imaging.formats.readers import Segments, open_segments, read_raster
from nnunet_ramp.imaging.grid import Header, Raster
from nnunet_ramp.imaging.image_files import Image, ImageFiles
from nnunet_ramp.imaging.mask_placement import Patch, place, union
from nnunet_ramp.imaging.mask_values import Key, LabelMap, binary_mask, border_share, is_grey


class MaskEdge(NamedTuple):
    """What a mask in black and white marks of its edge. That tells bright on black from dark on white."""

    file: str
    share: float
    is_full: bool


def named_segments(file: Image, keys: Collection[Key]) -> Segments | None:
    """The file's named outlines, or None where it is to be read by value."""
    path = ImageFiles.of(file).path
    segments = open_segments(path)
    by_value = bool(keys) and all(isinstance(key, int) for key in keys)
    return None if by_value and path.suffix.lower() == ".nrrd" else segments


def place_segment(
    case: SourceCase, file: Image, segments: Segments, index: int, scan: Header, notes: set[str]
) -> Patch | None:
    """One named outline, drawn on its own channel's slices and laid on the scan's grid."""
    with blaming(file):
        mask = segments.draw(index, scan.of_channels[case.labels.get(file, 0)])
        return None if mask is None else place(mask, scan.grid, notes)


class CaseOutlines:
    """Holds the case's label files, and never more than one mask."""

    def __init__(self, case: SourceCase, scan: Header) -> None:
        self._case, self._scan = case, scan
        self.notes: set[str] = set()
        self.edges: list[MaskEdge] = []
        self.label_map: LabelMap | None = None
        self._segments: dict[Image, Segments] = {}
        for file in case.labels:
            with blaming(file):
                if (segments := named_segments(file, case.keys)) is None:
                    self.label_map = LabelMap(read_raster(file), case.keys)
                else:
                    self._segments[file] = segments

    def draw(self, structure: str) -> tuple[Patch | None, bool] | None:
        """The structure's voxels, and whether no part of it is empty or missing. None if no file annotates it."""
        case = self._case
        if (outline := case.outlines.get(structure)) is None:
            return None
        if outline.masks:
            return _joined(None if file is None else self._mask(file) for file in outline.masks)
        if outline.keys and self.label_map is not None:
            patch = self.draw_values(outline.keys)
            return patch, patch is not None and all(keys.intersection(self.label_map.keys) for keys in outline.needed)
        if not outline.segments:
            return None
        patch, whole = _joined(
            place_segment(case, file, self._segments[file], index, self._scan, self.notes)
            for file, index in outline.segments
        )
        return patch, whole and not outline.lacks_part

    def draw_values(self, values: Collection[Key]) -> Patch | None:
        assert self.label_map is not None
        with blaming(next(iter(self._case.labels))):
            return self._place(self.label_map.draw(values))

    def _mask(self, file: Image) -> Patch | None:
        with blaming(file):
            segments = open_segments(ImageFiles.of(file).path)
            if segments is None:
                mask = binary_mask(picture := read_raster(file))
                if mask.grid.is_2d and not mask.grid.located and mask.voxels.any() and is_grey(picture):
                    self.edges.append(MaskEdge(str(file), border_share(mask.voxels), bool(mask.voxels.all())))
                return self._place(mask)
            if len(segments.names) > 1:
                raise RampError(f"holds {some_of(segments.names)}, not one mask. Name it under `labels`, with a `map`.")
            return place_segment(self._case, file, segments, 0, self._scan, self.notes) if segments.names else None

    def _place(self, mask: Raster) -> Patch | None:
        slices = self._scan.slices
        return place(slices.adopt(mask) if slices else mask, self._scan.grid, self.notes)


def _joined(parts: Iterable[Patch | None]) -> tuple[Patch | None, bool]:
    """The parts as one, and whether none of them is empty."""
    patch, whole = None, True
    for part in parts:
        patch, whole = union(patch, part), whole and part is not None
    return patch, whole
