"""A case as nnU-Net reads it, with what pages need of it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.display.planes import ArrayAxes
from nnunet_ramp.storage.dataset.ct_window import QUARTILES_KEY
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.dataset.reader import Labels

Item = TypeVar("Item")
_CT_MARGIN = 200


def axes_of(properties: Mapping[str, Any]) -> ArrayAxes:
    directions = None
    if len(direction := properties.get("sitk_stuff", {}).get("direction", ())) == 9:
        directions = np.reshape(direction, (3, 3)).T[::-1]
    elif stuff := properties.get("nibabel_stuff"):
        affine = stuff.get("reoriented_affine", stuff["original_affine"])
        directions = (affine[:3, :3].T * [-1, -1, 1])[::-1]
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return ArrayAxes(tuple(float(step) for step in properties["spacing"]), directions)


class Scans(OpenDataset):
    """A raw dataset, with what pages need of its cases."""

    def image(self, case: str) -> tuple[NDArray[np.float32], ArrayAxes]:
        """The first channel, for display. A CT is windowed around its structures, or soft tissue would look flat."""
        array, properties = self.reader.image(self.files[case].images)
        if quartiles := list(self.dataset_json.get(QUARTILES_KEY, {}).get("0", {}).values()):
            np.clip(array[0], np.min(quartiles) - _CT_MARGIN, np.max(quartiles) + _CT_MARGIN, out=array[0])
        return array[0], axes_of(properties)

    def label_map(self, path: Path) -> tuple[Labels, ArrayAxes]:
        found = self.reader.reference(path)
        return found.values, axes_of(found.properties)

    def mask(self, labels: NDArray[Any], *structures: str) -> NDArray[np.bool_]:
        return np.isin(labels, [value for name in structures for value in self.scheme.outlines[name]], kind="sort")

    def ignored(self, labels: Labels) -> NDArray[np.bool_]:
        return np.zeros(labels.shape, bool) if self.scheme.ignore is None else labels == self.scheme.ignore

    def sizes(self, labels: Labels, grid: ArrayAxes, structures: Iterable[str]) -> dict[str, float]:
        """Volumes, or for 2D images, which may lack a spacing, shares of the image."""
        voxel = 1 / labels.size if len(labels) == 1 else float(np.prod(grid.spacing))
        values, counts = np.unique(labels[labels > 0], return_counts=True)
        return {name: voxel * float(counts[self.mask(values, name)].sum()) for name in structures}


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items, evenly spaced."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[place] for place in places]
