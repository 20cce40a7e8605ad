"""How a dataset that already exists stores its images, be it known only from a trained model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from math import prod, sqrt
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_ramp.annotation.table import Reading, reading_in
from nnunet_ramp.errors import RampError, blaming
from nnunet_ramp.imaging.formats.readers import read_header
from nnunet_ramp.imaging.layout import Layout, side
from nnunet_ramp.imaging.orientation import typical_axes
from nnunet_ramp.storage.dataset.raw_dataset import READER_KEY, OpenDataset, channel_names
from nnunet_ramp.storage.folders import PREPROCESSED, RESULTS, Dataset, read_json

_SAMPLE = 200


def layout_of(dataset: Dataset) -> tuple[Layout, tuple[str, ...]]:
    """The dataset's layout and its channels' names: from its raw or preprocessed data, or else from its models."""
    has_data = dataset.has_raw or bool(
        os.environ.get(PREPROCESSED) and (dataset.preprocessed / "dataset.json").exists()
    )
    models = sorted(dataset.results.glob("*/dataset.json")) if os.environ.get(RESULTS) else []
    contents = [dataset.dataset_json()] if has_data else [read_json(path) for path in models]
    found = {(_stated_layout(own), channel_names(own)) for own in contents}
    if not found:
        raise RampError(f"{dataset.name} has no dataset.json, in its data or in a model. Install the model first.")
    if len(found) > 1:
        raise RampError(f"The models in {dataset.results} read their images differently. Move the older ones away.")
    layout, channels = found.pop()
    if layout.reading.dimensions is not None:
        return layout, channels
    if dataset.has_raw:
        reading = _from_headers(layout, [files.images[0] for files in OpenDataset.find_raw(dataset).files.values()])
    elif has_data and (labels := OpenDataset.find(dataset).label_files):
        reading = _from_headers(layout, list(labels.values()))
    elif models:
        reading = _from_plans(read_json(models[0].with_name("plans.json")))
    else:
        raise RampError(f"{dataset.name} has no raw data, preprocessed cases or model. Install the model first.")
    return replace(layout, reading=reading), channels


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
    return Reading(dimensions=2, sides=(min(sides), max(sides)) if in_pixels else None)


def _from_plans(plans: dict[str, Any]) -> Reading:
    shape, spacing = (plans[f"original_median_{name}_after_transp"] for name in ("shape", "spacing"))
    if 1 not in shape:
        return Reading(dimensions=3)
    typical = round(sqrt(prod(shape)))
    in_pixels = np.allclose(np.delete(spacing, shape.index(1)), 1)
    return Reading(dimensions=2, sides=(typical, typical) if in_pixels else None)
