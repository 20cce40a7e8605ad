"""How a dataset that already exists stores its images, be it known only from a trained model."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod, sqrt
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_ramp.annotation.table import Reading, reading_in
from nnunet_ramp.errors import RampError, blaming, some_of
from nnunet_ramp.imaging.formats.readers import read_header
from nnunet_ramp.imaging.grid import Grid, side
from nnunet_ramp.imaging.layout import Layout, typical_axes
from nnunet_ramp.imaging.orientation import mostly_oblique, orientation_code, typical_plane
from nnunet_ramp.parallel import for_each_case
from nnunet_ramp.storage.dataset.ct_window import FINGERPRINT_FILE
from nnunet_ramp.storage.dataset.profile import Profile
from nnunet_ramp.storage.dataset.raw_dataset import READER_KEY, CaseFiles, OpenDataset, channel_names
from nnunet_ramp.storage.folders import PREPROCESSED, RESULTS, Dataset, read_json
from nnunet_ramp.storage.model.trained_model import Model

_SAMPLE = 200


def describing_json(dataset: Dataset) -> dict[str, Any]:
    """The `dataset.json` of the raw or preprocessed data, or else of the models."""
    if _has_data(dataset):
        return dataset.dataset_json()
    contents = [read_json(path) for path in _model_files(dataset, "dataset.json")]
    if not contents:
        raise RampError(f"{dataset.name} has no dataset.json, in its data or in a model. Install the model first.")
    if len({(_stated_layout(own), channel_names(own)) for own in contents}) > 1:
        raise RampError(f"The models in {dataset.results} read their images differently. Move the older ones away.")
    return contents[-1]


def layout_of(dataset: Dataset) -> Layout:
    return _completed(_stated_layout(describing_json(dataset)), dataset, _model_files(dataset, "plans.json"))


def layout_of_model(model: Model) -> Layout:
    """As it was when the model was trained."""
    layout = replace(_stated_layout(model.dataset_json()), reader=model.plans()["image_reader_writer"])
    dataset = Dataset(model.folder.parent.name)
    # Someone else's dataset of the same name says nothing of an export.
    return _completed(layout, None if model.is_export else dataset, [model.folder / "plans.json"])


def profile_of(dataset: Dataset) -> Profile:
    fingerprints = dataset.preprocessed.glob(FINGERPRINT_FILE) if os.environ.get(PREPROCESSED) else ()
    measured: dict[str, Any] = next(map(read_json, (*fingerprints, *_model_files(dataset, "plans.json"))), {})
    return Profile.stated_in(describing_json(dataset), measured)


def with_reorienting_reader(raw: OpenDataset, notes: list[str]) -> OpenDataset:
    """The dataset with a reader that turns every volume to RAS, so that `nnUNetv2_predict` takes any orientation."""
    reader = type(raw.reader.nnunet).__name__
    if reader not in ("SimpleITKIO", "NibabelIO"):
        return raw
    grids = for_each_case(lambda case: _grids(raw.files[case]), raw.files, "Reading headers")
    firsts = [own[0] for own in grids.values() if own]
    if len(firsts) < len(grids) or any(grid.is_2d for grid in firsts):
        return raw
    table = raw.stored_table
    if mostly_oblique(firsts):
        why = "most scans are oblique stacks"
    elif unlike := [case for case, own in grids.items() if len(set(map(orientation_code, own))) > 1]:
        why = f"the headers of the files of {some_of(unlike)} disagree"
    elif table and (_model_files(raw.dataset, "plans.json") or any(own.presence for own in table.cases.values())):
        why = "the earlier table's models or weak labels depend on that"
    elif len(raw.scheme.membership()) > 256:
        why = "the other reader cannot write so many labels"
    else:
        turning = OpenDataset(raw.folder)
        turning.dataset_json[READER_KEY] = f"{reader}WithReorient"
        notes.append("nnU-Net now turns every scan to one orientation as it reads it")
        return turning
    notes.append(
        f"nnU-Net goes on reading scans as they are stored, since {why}. "
        "Predict with `nnunet-ramp predict`, or pass new scans through `nnunet-ramp prepare`"
    )
    return raw


def _grids(files: CaseFiles) -> list[Grid]:
    """No grids if a file is damaged, which the reading of its voxels will report."""
    with suppress(RampError), blaming(files.label):
        return [read_header(path).grid for path in (*files.images, files.label)]
    return []


def _has_data(dataset: Dataset) -> bool:
    return dataset.has_raw or bool(os.environ.get(PREPROCESSED) and (dataset.preprocessed / "dataset.json").exists())


def _model_files(dataset: Dataset, name: str) -> list[Path]:
    return sorted(dataset.results.glob(f"*/{name}")) if os.environ.get(RESULTS) else []


def _completed(layout: Layout, dataset: Dataset | None, plans: Sequence[Path]) -> Layout:
    """Where `dataset.json` does not say how scans are read, the training files tell, or else the plans."""
    if layout.reading.dimensions is not None:
        return layout
    opened = OpenDataset.find(dataset) if dataset and _has_data(dataset) else None
    if opened and opened.files:
        reading = _from_headers(layout, [(*files.images, files.label)[0] for files in opened.files.values()])
    elif plans:
        reading = _from_plans(read_json(plans[0]))
    else:
        raise RampError("The dataset has no raw data, preprocessed cases or model. Install the model first.")
    return replace(layout, reading=reading)


def _stated_layout(content: dict[str, Any]) -> Layout:
    return Layout(content["file_ending"], reading_in(content), content.get(READER_KEY))


def _from_headers(layout: Layout, paths: Sequence[Path]) -> Reading:
    grids = []
    for path in paths[:: len(paths) // _SAMPLE + 1]:
        if layout.ending in (".tif", ".tiff") and path.with_name(path.stem.removesuffix("_0000") + ".json").exists():
            # nnU-Net's 3D TIFF, whose spacing lies beside it.
            return Reading(dimensions=3)
        with blaming(path):
            grids.append(read_header(path).grid)
    if not all(grid.is_2d for grid in grids):
        return Reading(dimensions=3) if layout.reorients else typical_axes(grids)
    sides = [side(grid) for grid in grids]
    in_pixels = all(grid.has_blank_header for grid in grids)
    return Reading(dimensions=2, sides=(min(sides), max(sides)) if in_pixels else None, plane_axes=typical_plane(grids))


def _from_plans(plans: dict[str, Any]) -> Reading:
    shape, spacing = (plans[f"original_median_{name}_after_transp"] for name in ("shape", "spacing"))
    if 1 not in shape:
        return Reading(dimensions=3)
    typical = round(sqrt(prod(shape)))
    in_pixels = np.allclose(np.delete(spacing, shape.index(1)), 1)
    return Reading(dimensions=2, sides=(typical, typical) if in_pixels else None)
