"""What a case's unions mean beside the outlines of their parts."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.unions import stand_in, within
from nnunet_ramp.conversion.case.annotation_status import Outline
from nnunet_ramp.conversion.case.painting import Canvas
from nnunet_ramp.imaging.mask_placement import Patch

_RIM = 3
"""Voxels."""


def left_to_others(scheme: LabelScheme, drawn: Collection[str]) -> set[str]:
    """The outlines whose being empty says nothing, since a union around them or a part within them is `drawn`."""
    inner = {union: within(union, scheme.unions) for union in scheme.unions}
    parts = {name for union in inner if union in drawn for name in inner[union]}
    return parts | {union for union in inner if inner[union].intersection(drawn)}


def paint_unions(
    canvas: Canvas, patches: Mapping[str, Patch], annotated: Collection[str], scheme: LabelScheme, notes: set[str]
) -> list[str]:
    """Paint them around their parts. Returns `annotated`, less the unions that the labels do not show as drawn."""
    kept = list(annotated)
    for name in (name for name in scheme.unions if name in patches and name in annotated):
        patch, part = patches[name], stand_in(name, kept, scheme.unions)
        drawn = np.isin(canvas.labels, scheme.outlines[name], kind="sort")
        if part and drawn.any():
            patch = replace(patch, voxels=_without_rim(patch.voxels, drawn[patch.box]))
            notes.add(f"Outlines of {name} beside some of its parts, whose rest is taken for the other parts")
        if part and patch.voxels.any():
            canvas.paint(name, patch, part)
        elif part or drawn.sum() != patch.voxels.sum() or not np.array_equal(drawn[patch.box], patch.voxels):
            kept.remove(name)
            notes.add(f"Outlines of {name} that give way to the outlines, or the absence, of its parts")
    return kept


def _without_rim(union: NDArray[np.bool_], parts: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The union beyond its drawn parts. Where it only runs a little wider than one of them, that is no other part."""
    around, rest = np.ones((3, 3, 3), bool), union & ~parts
    core = rest & ~ndimage.binary_dilation(parts, around, _RIM)
    return np.asarray(ndimage.binary_dilation(core, around, _RIM, mask=rest))


def with_stored_unions(
    by_value: Mapping[str, Outline], scheme: LabelScheme, annotated: Collection[str]
) -> dict[str, Outline]:
    """A stored case's outlines. Voxels of a stand-in stay their union's, until someone has drawn all its open parts."""
    outlines = dict(by_value)
    for name in (name for name in scheme.unions if name in annotated):
        boxes = {part: by_value[part].box for part in scheme.unions[name]}
        outlines[name] = Outline(next(filter(None, boxes.values()), None), whole=any(boxes.values()))
        open_parts = [part for part in boxes if part not in annotated]
        if len(open_parts) == 1 or not all(boxes[part] for part in open_parts):
            outlines = {other: outline for other, outline in outlines.items() if other not in open_parts}
    return outlines


def unclear_unions(
    by_value: Mapping[str, Outline], scheme: LabelScheme, before: Collection[str], now: Collection[str]
) -> Iterator[str]:
    """The unions whose stored voxels would not mean the same under the new record, unless they are wholly divided."""
    undivided = with_stored_unions(by_value, scheme, before)
    for name in (name for name in scheme.unions if name in before):
        part = stand_in(name, before, scheme.unions)
        stand_ins = {stand_in(other, before, scheme.unions) for other in scheme.unions if other in before}
        others = [own for own in scheme.unions[name] if own not in {*before, *stand_ins} and by_value[own].box]
        if part and part not in undivided and (others or stand_in(name, now, scheme.unions) != part):
            yield name
