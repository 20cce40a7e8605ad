"""What a case's outlines and weak labels say together."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import SliceRange
from nnunet_ramp.conversion.sources.source_case import Weak
from nnunet_ramp.errors import Faults


@dataclass(frozen=True)
class Outline:
    """What a case's files hold of a structure that they should hold."""

    box: tuple[slice, ...] | None
    """The extent of its voxels, if it has any."""
    whole: bool
    """False if it is empty, or lacks one of its parts."""

    def meaning(self, weak: Weak | None, empty: str | None) -> str | None:
        """'whole', or what is to be assumed of the missing voxels: 'absent', 'unknown', or None if nobody has said."""
        if self.whole:
            return "whole"
        return "absent" if weak is False else empty


def weigh(
    case: str,
    scheme: LabelScheme,
    outlines: Mapping[str, Outline],
    weak: Mapping[str, Weak],
    empty: Mapping[str, str | None],
    faults: Faults,
) -> tuple[dict[str, Any], list[str]]:
    """The record's `annotated`, `empty` and `presence`, and the structures whose empty outline is ambiguous."""
    annotated, without_voxel, ambiguous = [], [], []
    for name in scheme.outlines:
        label = weak.get(name)
        inner = [name] if name in scheme.unions else [name, *scheme.hierarchy.inside(name)]
        boxes = [box for other in inner if other in outlines and (box := outlines[other].box)]
        meaning = outlines[name].meaning(label, empty.get(name)) if name in outlines else "unknown"
        said = f"The weak label of {name} in {case} says"
        if label is False and boxes:
            faults.append(f"{said} absent, but its mask marks it. Mend the presence table or the mask.")
        elif label is False and any(weak.get(other) for other in inner):
            faults.append(f"{said} absent, but a structure inside it is present. Mend the presence table.")
        elif label and not boxes and meaning != "unknown":
            faults.append(
                f"{said} present, but its mask is empty. Mend the presence table, or declare empty masks 'unknown'."
            )
        elif isinstance(label, SliceRange) and any(
            box[label.axis].start < label.start or box[label.axis].stop > label.stop for box in boxes
        ):
            faults.append(f"{said} that it lies within fewer slices than its mask marks. Mend the range or the mask.")
        elif meaning is None:
            ambiguous.append(name)
        if meaning in ("whole", "absent") or label is False:
            annotated.append(name)
        if meaning == "absent" and not boxes:
            without_voxel.append(name)
    return {"annotated": annotated, "empty": without_voxel, "presence": dict(weak)}, ambiguous
