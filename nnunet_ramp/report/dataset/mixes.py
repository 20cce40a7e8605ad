"""Vicinal examples of whole slices, to show what the trainer makes of patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from skimage.transform import resize

from nnunet_ramp.annotation.colours import structure_colours
from nnunet_ramp.display.overlays import Picture, outlines, slice_picture
from nnunet_ramp.display.planes import Plane
from nnunet_ramp.recipe.settings import Vicinal
from nnunet_ramp.report.scans import Scans

_DEFAULTS = Vicinal()


@dataclass(frozen=True)
class Mix:
    parts: list[Picture]
    mixed: Picture
    image: NDArray[Any]
    target: dict[str, NDArray[Any]]
    """Each structure's probability."""


def can_mix(scans: Scans) -> bool:
    """Only partly labelled cases make a difference, and only plain labels can share a voxel by weight."""
    known = (record.annotated for record in scans.table.cases.values() if record.outlined)
    return not scans.scheme.has_regions and not all(map(scans.scheme.is_complete, known))


def draw_cases(scans: Scans, rng: np.random.Generator) -> dict[str, list[str]]:
    """Cases, each with the structures that it supplies. One case serves all that it annotates and are still open."""
    records, drawn = scans.table.cases, dict[str, list[str]]()
    open_structures = [scans.scheme.structures[place] for place in rng.permutation(len(scans.scheme.structures))]
    while open_structures and len(drawn) < _DEFAULTS.max_cases:
        holders = [case for case, record in records.items() if open_structures[0] in record.marked]
        if not holders:
            open_structures.pop(0)
            continue
        case = holders[rng.integers(len(holders))]
        drawn[case] = [name for name in open_structures if name in records[case].annotated]
        open_structures = [name for name in open_structures if name not in drawn[case]]
    return drawn


def mix(scans: Scans, drawn: dict[str, list[str]], rng: np.random.Generator) -> Mix:
    """The same relative slice of every case, brought to the first one's size."""
    import torch

    from nnunet_ramp.functional.vicinal import vicinal_example

    first: Plane | None = None
    images, labels, parts = [], [], []
    for case, structures in drawn.items():
        (image, grid), stored = scans.image(case), scans.labels(case).values
        supplied = stored * scans.mask(stored, *structures)
        if first is None:
            # The fullest slice often lies at one end of a structure, where the other cases have nothing to give.
            held = np.argwhere(supplied)[:, grid.slice_axis]
            first = Plane(grid, grid.slice_axis, int(np.median(held)) if held.size else 0)
            depth, shape = (first.index + 0.5) / image.shape[first.axis], first.cut(image).shape
        plane = Plane(grid, first.axis, int(depth * image.shape[first.axis]))
        normalised = (plane.cut(image) - image.mean()) / (image.std() or 1)
        images.append(resize(normalised, shape, order=1))
        labels.append(resize(plane.cut(supplied), shape, order=0, preserve_range=True, anti_aliasing=False))
        masks = outlines(scans.scheme, plane.cut(supplied), structures)
        parts.append(slice_picture(f"{case} gives {_listed(structures)}", plane, plane.cut(image), masks))
    assert first is not None
    mixed, shares = vicinal_example(
        torch.from_numpy(np.array(images, np.float32)[:, None]),
        torch.from_numpy(np.array(labels)),
        torch.from_numpy(rng.dirichlet(np.full(len(scans.scheme.membership()), _DEFAULTS.alpha))),
        torch.tensor([len(structures) for structures in drawn.values()], dtype=torch.float32),
    )
    target = {
        name: share * scans.mask(supplied, name)
        for structures, supplied, share in zip(drawn.values(), labels, shares.numpy(), strict=True)
        for name in structures
    }
    colour, image = structure_colours(scans.scheme.structures), mixed[0].numpy()
    masks = [(colour[name], probability) for name, probability in target.items()]
    return Mix(parts, slice_picture("Mixed, with its labels", first, image, masks), image, target)


def _listed(structures: Sequence[str]) -> str:
    return ", ".join(structures) if len(structures) <= 3 else f"{len(structures)} structures"
