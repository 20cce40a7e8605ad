"""A dataset's cases: their files, and what each is annotated for."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import AnnotationTable, CaseRecord
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.storage.folders import Dataset

READER_KEY = "overwrite_image_reader_writer"


@dataclass(frozen=True)
class CaseFiles:
    images: tuple[Path, ...]
    label: Path


def raw_cases(folder: Path, dataset_json: Mapping[str, Any]) -> dict[str, CaseFiles]:
    """The training cases of a raw dataset, in either of nnU-Net's layouts."""
    if "dataset" in dataset_json:
        return {
            case: CaseFiles(
                tuple(folder / os.path.expandvars(image) for image in files["images"]),
                folder / os.path.expandvars(files["label"]),
            )
            for case, files in dataset_json["dataset"].items()
        }
    ending = dataset_json["file_ending"]
    images: dict[str, list[Path]] = {}
    for path in sorted((folder / "imagesTr").glob(f"[!.]*_[0-9][0-9][0-9][0-9]{ending}")):
        images.setdefault(path.name[: -len(f"_0000{ending}")], []).append(path)
    return {case: CaseFiles(tuple(paths), folder / "labelsTr" / f"{case}{ending}") for case, paths in images.items()}


def reference_labels(dataset: Dataset) -> dict[str, Path]:
    """Each training case's label file: the raw one, or else the copy beside the preprocessed data."""
    dataset_json = dataset.dataset_json()
    if dataset.has_raw:
        return {case: files.label for case, files in raw_cases(dataset.raw, dataset_json).items()}
    ending = dataset_json["file_ending"]
    copies = sorted((dataset.preprocessed / "gt_segmentations").glob(f"[!.]*{ending}"))
    return {path.name.removesuffix(ending): path for path in copies}


def nnunet_reader(dataset_json: Mapping[str, Any], example: Path) -> Any:
    """The reader and writer that nnU-Net uses for this dataset."""
    from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json

    return determine_reader_writer_from_dataset_json(dataset_json, str(example), verbose=False)()


def marked_structures(dataset: Dataset) -> dict[str, tuple[str, ...]]:
    """The structures with a voxel of their own in each case. An inner region's voxels do not count for its parent."""
    dataset_json = dataset.dataset_json()
    labels = reference_labels(dataset)
    if not labels:
        raise RampError(f"{dataset.name} has no training cases.")
    reader = nnunet_reader(dataset_json, next(iter(labels.values())))
    own_values = LabelScheme.from_dataset_json(dataset_json).own_values

    def marked(path: Path) -> tuple[str, ...]:
        found = set(np.unique(reader.read_seg(str(path))[0]).tolist())
        return tuple(name for name, members in own_values.items() if members & found)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return dict(zip(labels, pool.map(marked, labels.values()), strict=True))


def annotation_of(dataset: Dataset) -> AnnotationTable:
    """The dataset's table. Without one, it counts as fully labelled only if every case holds every structure."""
    dataset_json = dataset.dataset_json()
    if (table := AnnotationTable.from_dataset_json(dataset_json)) is not None:
        return table
    structures = LabelScheme.from_dataset_json(dataset_json).structures
    marked = marked_structures(dataset)
    gaps = {name: [case for case, found in marked.items() if name not in found] for name in structures}
    if any(gaps.values()):
        listing = "\n".join(f"  {name}: {some_of(cases, 4)}" for name, cases in gaps.items() if cases)
        raise RampError(
            f"{dataset.name} has no annotation table, and some cases hold no voxel of a structure:\n{listing}\n"
            "Either nobody outlined it there, or it is really absent. Say which:\n"
            f"  nnunet-ramp annotate {dataset.id} --missing unknown    # not annotated\n"
            f"  nnunet-ramp annotate {dataset.id} --missing absent     # really absent"
        )
    return AnnotationTable(cases={case: CaseRecord(source=dataset.name, annotated=structures) for case in marked})
