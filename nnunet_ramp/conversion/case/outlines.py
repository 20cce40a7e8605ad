"""A case's outlines, one structure at a time, from whatever files hold them."""

from collections.abc import Collection, Sequence
from pathlib import Path

from nnunet_ramp.conversion.sources.file_source import Case
from nnunet_ramp.errors import RampError, blaming, some_of
from nnunet_ramp.imaging.formats.readers import Segments, open_segments, read_raster
from nnunet_ramp.imaging.grid import Header, Raster
from nnunet_ramp.imaging.mask_placement import Patch, place, union
from nnunet_ramp.imaging.mask_values import Key, LabelMap, binary_mask
from nnunet_ramp.imaging.names import plain


def matching_segments(names: Sequence[str], key: Key) -> list[int]:
    """The segments of this name: as it is spelt, or else in another letter case or with other separators."""
    exact = [index for index, name in enumerate(names) if name == key]
    alike = exact or [index for index, name in enumerate(names) if plain(name) == plain(str(key))]
    if len(spellings := {names[index] for index in alike}) > 1:
        raise RampError(f"has {some_of(sorted(spellings))}, which all match '{key}'. Map the exact one.")
    return alike


def named_segments(path: Path, keys: Collection[Key]) -> Segments | None:
    """The file's named outlines, or None where it is to be read by value."""
    segments = open_segments(path)
    by_value = bool(keys) and all(isinstance(key, int) for key in keys)
    return None if by_value and path.suffix.lower() == ".nrrd" else segments


class CaseOutlines:
    """Holds the case's label file, and never more than one mask."""

    def __init__(self, case: Case, image: Header) -> None:
        self._case, self._image = case, image
        self.notes: set[str] = set()
        self._segments: Segments | None = None
        self.label_map: LabelMap | None = None
        if case.labels is not None:
            mapped = {key for keys in case.keys.values() for key in keys}
            with blaming(case.labels):
                self._segments = named_segments(case.labels, mapped)
                if self._segments is None:
                    self.label_map = LabelMap(read_raster(case.labels), mapped)

    def draw(self, structure: str) -> tuple[Patch | None, bool] | None:
        """The structure's voxels, and whether no part of it is empty or missing. None if no file annotates it."""
        case = self._case
        if structure in case.masks:
            patch, whole = None, True
            for path in case.masks[structure]:
                part = None if path is None else self._mask(path)
                patch, whole = union(patch, part), whole and part is not None
            return patch, whole
        if case.labels is None or structure not in case.keys:
            return None
        if self.label_map is not None:
            patch = self.draw_values(case.keys[structure])
            whole = all(keys.intersection(self.label_map.keys) for keys in case.needed[structure])
            return patch, whole and patch is not None
        assert self._segments is not None
        with blaming(case.labels):
            names = self._segments.names
            indices = {index for key in case.keys[structure] for index in matching_segments(names, key)}
            patch, whole = None, structure not in case.lacking
            for index in sorted(indices):
                part = self._segment(self._segments, index)
                patch, whole = union(patch, part), whole and part is not None
        return (patch, whole) if indices else None

    def draw_values(self, values: Collection[Key]) -> Patch | None:
        assert self.label_map is not None
        assert self._case.labels is not None
        with blaming(self._case.labels):
            return self._placed(self.label_map.draw(values))

    def _segment(self, segments: Segments, index: int) -> Patch | None:
        mask = segments.draw(index, self._image)
        return None if mask is None else self._placed(mask)

    def _placed(self, mask: Raster) -> Patch | None:
        slices = self._image.slices
        return place(mask if slices is None else slices.adopt(mask), self._image.grid, self.notes)

    def _mask(self, path: Path) -> Patch | None:
        with blaming(path):
            segments = open_segments(path)
            if segments is None:
                return self._placed(binary_mask(read_raster(path)))
            if len(segments.names) > 1:
                raise RampError(f"holds {some_of(segments.names)}, not one mask. Name it under `labels`, with a `map`.")
            return self._segment(segments, 0) if segments.names else None
