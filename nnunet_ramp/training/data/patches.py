"""Cutting one sample, real or vicinal, out of preprocessed cases."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from torch import Tensor

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.unions import covered
from nnunet_ramp.functional.vicinal import vicinal_example
from nnunet_ramp.training.data.augmentation import Augmentation, Warp
from nnunet_ramp.training.data.batch import Sample
from nnunet_ramp.training.data.donors import Donor, DonorPool
from nnunet_ramp.training.data.preprocessed import Case, Vector

_OPEN_CASES = 32


class PatchCutter:
    """`stock` is nnU-Net's loader on the same cases. It still decides where a patch lies."""

    def __init__(self, stock: nnUNetDataLoader, augmentation: Augmentation, scheme: LabelScheme) -> None:
        self._stock = stock
        self._augmentation = augmentation
        self._scheme = scheme
        self._load: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_load": None}  # Open files cannot be sent to a spawned worker.

    def real(self, case: Case, foreground: bool, visible: Collection[str], with_spans: bool = True) -> Sample:
        """A patch of the case, in which only the `visible` structures are known."""
        start, shape, warp = self._place(case, foreground)
        image, labels = self._cut(case, start, shape, visible)
        if warp:
            image, labels = warp(image), warp(labels, labels=True)
        spans = case.spans if with_spans else {}
        axes = sorted({span.axis for span in spans.values()})
        positions = self._positions(case, axes, start, shape, warp) if axes else None
        image, labels, positions = self._finish(image, labels, positions)
        absent = {}
        for name, span in spans.items():
            # A voxel that reaches into the range at all may hold the structure.
            reach = 0.49 * case.frame.scale[span.axis] / case.frame.original_shape[span.axis]
            along = positions[axes.index(span.axis)]
            absent[name] = (along < span.start - reach) | (along > span.stop + reach)
        return Sample(case.key, image, labels, frozenset(visible), absent=absent)

    def vicinal(
        self, base: Case, foreground: bool, pool: DonorPool, epsilon: float, random: np.random.Generator
    ) -> Sample:
        """The base case mixed with the same relative place in others."""
        start, shape, warp = self._place(base, foreground)
        donors = pool.draw(base, base.frame.relative(start), base.frame.relative(start + shape), random)
        centre = base.frame.relative(start + shape / 2)
        starts = [np.floor(donor.case.frame.position(centre) - shape / 2 + 0.5) for donor in donors]
        cuts = [
            self._cut(donor.case, corner, shape, donor.structures) for donor, corner in zip(donors, starts, strict=True)
        ]
        images, labels = torch.stack([image for image, _ in cuts]), torch.cat([labels for _, labels in cuts])
        if warp:
            # Interpolating each label of each case would take a third of the time. The mixed image follows the labels.
            images, labels = warp(images), (warp.nearest() if len(donors) > 1 else warp)(labels, labels=True)
        image, shares = self._mix(images, labels, donors, pool.draw_weights(random), epsilon)
        # The first map tells nnU-Net where to blank the image: only where it is outside every case.
        labels[0] = labels[0].maximum(labels.amax(0).clamp_max(0))
        image, labels, shares = self._finish(image, labels, shares)
        known = frozenset(name for donor in donors for name in donor.structures)
        return Sample(base.key, image, labels, known, shares)

    def _mix(
        self, images: Tensor, labels: Tensor, donors: Sequence[Donor], weights: Vector, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        structures = labels.clamp_min(0)
        if self._scheme.ignore is not None:
            structures *= labels != self._scheme.ignore
        served = torch.tensor([len(donor.structures) for donor in donors])
        return vicinal_example(images, structures, torch.from_numpy(weights), served, epsilon)

    def _case(self, case: Case) -> tuple[Any, Any, Any, dict[str, Any]]:
        self._load = self._load or lru_cache(_OPEN_CASES)(self._stock._data.load_case)
        return self._load(case.key)

    def _place(self, case: Case, foreground: bool) -> tuple[Vector, Vector, Warp | None]:
        """The corner and shape to read, along three axes, and the warp that makes a patch of it."""
        data, _, _, properties = self._case(case)
        start = np.array(self._stock.get_bbox(data.shape[1:], foreground, properties["class_locations"])[0])
        roomy, final = np.array(self._stock.patch_size), np.array(self._stock.final_patch_size)
        warp = self._augmentation.draw_warp()
        return (start, roomy, warp) if warp else (start + roomy // 2 - final // 2, final, None)

    def _cut(self, case: Case, start: Vector, shape: Vector, visible: Collection[str]) -> tuple[Tensor, Tensor]:
        data, segmentation, previous_stage, _ = self._case(case)
        box = [[int(low), int(low + size)] for low, size in zip(start, shape, strict=True)]
        image = torch.from_numpy(crop_and_pad_nd(data, box, 0)).float()
        maps = crop_and_pad_nd(segmentation, box, -1, cast_cropped_to=np.int16)
        if not self._scheme.has_regions and not set(case.locations) <= set(visible):
            maps = self._only(visible)[maps]
        if previous_stage is not None:
            maps = np.concatenate([maps, crop_and_pad_nd(previous_stage, box, -1, cast_cropped_to=np.int16)[None]])
        labels = torch.from_numpy(maps)
        return (image[:, 0], labels[:, 0]) if self._stock.patch_size_was_2d else (image, labels)

    def _only(self, visible: Collection[str]) -> Any:
        """A lookup that blanks the other structures, and keeps the ignore label and, as its last entry, -1."""
        shown = covered(visible, self._scheme.unions)
        kept = [value if name in shown else 0 for name, (value,) in self._scheme.values.items()]
        return np.array([0, *kept, len(kept) + 1, -1], np.int16)

    def _positions(self, case: Case, axes: Sequence[int], start: Vector, shape: Vector, warp: Warp | None) -> Tensor:
        """Each voxel's relative coordinate along these axes, carried through the warp."""
        first, last = case.frame.relative(start + 0.5), case.frame.relative(start + shape - 0.5)
        lines = [torch.linspace(first[axis], last[axis], int(shape[axis])) for axis in range(3)]
        grids = torch.meshgrid(*lines, indexing="ij")
        positions = torch.stack([*(grids[axis] for axis in axes), torch.ones_like(grids[0])])
        positions = positions[:, 0] if self._stock.patch_size_was_2d else positions
        positions = warp(positions) if warp else positions
        # The warp pads with zeros. Dividing by the warped ones undoes that; beyond the crop it gives NaN: not known.
        return positions[:-1] / positions[-1]

    def _finish(self, image: Tensor, labels: Tensor, carried: Tensor | None) -> tuple[Tensor, Tensor, Any]:
        extra = {} if carried is None else {"regression_target": carried}
        result = self._augmentation.finish(image=image, segmentation=labels, **extra)
        return result["image"], result["segmentation"], result.get("regression_target")
