"""What is odd about a scan's masks, measured against the training labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.sides import anatomy_of, side_of
from nnunet_ramp.imaging.grid import Grid
from nnunet_ramp.storage.dataset.profile import Extent, Profile, UsualStructure, extents

_NEARLY_ALWAYS = 0.9
_SIZE_MARGIN = 1.25
_ON_THE_OTHER_SIDE = 0.1


@dataclass(frozen=True)
class MaskReview:
    """One structure's mask in one scan."""

    structure: str
    score: float
    """From 0 to 1. The higher it is, the likelier the mask is wrong. It is 1 for a missing or swapped one."""
    size: float
    """Millilitres, or in 2D the percentage of the image."""
    usual_size: tuple[float, float] | None
    """The middle 95% of the training labels, if the model knows them."""
    findings: tuple[str, ...]


@dataclass(frozen=True)
class ScanReview:
    case: str
    masks: tuple[MaskReview, ...]
    """The highest score first."""

    @property
    def score(self) -> float:
        """The mean over the structures that the scan has a mask of, or should have."""
        counted = [mask.score for mask in self.masks if mask.size or mask.score == 1]
        return float(np.mean(counted or [self.masks[0].score]))

    @property
    def shown(self) -> str | None:
        """The structure that the pictures are cut through."""
        return next((mask.structure for mask in self.masks if mask.size), None)


def review_scan(
    case: str, labels: NDArray[Any], grid: Grid, scheme: LabelScheme, profile: Profile, doubts: Mapping[str, float]
) -> ScanReview:
    """`labels` lie on `grid`, which for a 2D image is the stored one."""
    found, masks = extents(labels, grid, scheme), []
    for name in scheme.structures:
        own, usual, score = found.get(name), profile.structures.get(name), doubts[name]
        if own is None:
            findings = ["missing"] if usual is None or usual.present >= _NEARLY_ALWAYS else []
            score = 1.0 if findings else score
        else:
            findings = _side_findings(name, found, scheme, profile, grid) + _size_findings(own, usual)
            score = 1.0 if findings and findings[0].startswith("on the side") else score
        masks.append(MaskReview(name, score, own.size if own else 0.0, usual.size if usual else None, tuple(findings)))
    return ScanReview(case, tuple(sorted(masks, key=lambda mask: -mask.score)))


def _size_findings(own: Extent, usual: UsualStructure | None) -> list[str]:
    if usual is None or usual.size[0] / _SIZE_MARGIN <= own.size <= usual.size[1] * _SIZE_MARGIN:
        return []
    return [f"{'smaller' if own.size < usual.size[0] else 'larger'} than in training"]


def _side_findings(
    name: str, found: Mapping[str, Extent], scheme: LabelScheme, profile: Profile, grid: Grid
) -> list[str]:
    own, usual = found[name], profile.structures.get(name)
    for other in scheme.structures:
        if {side_of(name), side_of(other)} != {"left", "right"} or anatomy_of(name) != anatomy_of(other):
            continue
        if usual and (others := profile.structures.get(other)):
            # The training labels know best: a heart's chambers, say, do not lie where their names say.
            way = (usual.leftward[0] > others.leftward[1]) - (usual.leftward[1] < others.leftward[0])
            border = found[other].leftward if other in found else float(np.mean([usual.leftward, others.leftward]))
        elif other in found and not grid.is_2d:
            way, border = 1 if side_of(name) == "left" else -1, found[other].leftward
        else:
            continue
        beyond = own.counts[way * (own.places - border) < 0].sum() / own.counts.sum()
        if beyond > _ON_THE_OTHER_SIDE:
            return [f"{'on' if beyond > 0.9 else 'partly on'} the side of {other}"]
    return []
