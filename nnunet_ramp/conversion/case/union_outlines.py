"""What a case's unions mean beside the outlines of their parts."""

from collections.abc import Collection, Mapping

import numpy as np

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.unions import stand_in, within
from nnunet_ramp.conversion.case.annotation_status import Outline
from nnunet_ramp.conversion.case.painting import Canvas
from nnunet_ramp.imaging.mask_placement import Patch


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
        patch = patches[name]
        if part := stand_in(name, kept, scheme.unions):
            canvas.paint(name, patch, part)
            continue
        parts = np.isin(canvas.labels, scheme.outlines[name], kind="sort")
        if parts.sum() != patch.voxels.sum() or not np.array_equal(parts[patch.box], patch.voxels):
            kept.remove(name)
            notes.add(f"Outlines of {name} that give way to the outlines, or the absence, of all its parts")
    return kept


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
