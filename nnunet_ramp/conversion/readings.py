"""How a dataset that already exists stores its images, be it known only from a trained model."""

import os
from typing import Any

from pydantic import ValidationError

from nnunet_ramp.annotation.table import MODEL_KEY, AnnotationTable, Reading
from nnunet_ramp.conversion.existing import READER_KEY, RawDataset
from nnunet_ramp.conversion.faults import blaming
from nnunet_ramp.conversion.formats.files import PICTURES, read_header
from nnunet_ramp.conversion.layout import Layout, side
from nnunet_ramp.conversion.orientation import typical_axes
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.folders import PREPROCESSED, RESULTS, Dataset, read_json

_SAMPLE = 200


def existing_layout(raw: RawDataset) -> Layout:
    """The layout of a dataset that we did not convert, from a sample of its headers."""
    ending, reader = raw.dataset_json["file_ending"], raw.dataset_json.get(READER_KEY)
    paths = [files.images[0] for files in raw.files.values()]
    grids = []
    for path in paths[:: len(paths) // _SAMPLE + 1]:
        if path.with_name(path.name.removesuffix(f"_0000{ending}") + ".json").exists():
            # nnU-Net's 3D TIFF, whose spacing lies beside it.
            return Layout(ending, Reading(dimensions=3), reader)
        with blaming(path):
            grids.append(read_header(path).grid)
    if all(grid.is_2d for grid in grids):
        sides = [side(grid) for grid in grids]
        return Layout(
            ending, Reading(dimensions=2, sides=(min(sides), max(sides)) if ending in PICTURES else None), reader
        )
    return Layout(
        ending, Reading(dimensions=3) if str(reader).endswith("WithReorient") else typical_axes(grids), reader
    )


def layout_of(dataset: Dataset) -> tuple[Layout, int]:
    """The dataset's layout and its number of channels: from its raw or preprocessed data, or else from its models."""
    if dataset.has_raw or (os.environ.get(PREPROCESSED) and (dataset.preprocessed / "dataset.json").is_file()):
        contents = [dataset.dataset_json()]
    else:
        models = sorted(dataset.results.glob("*/dataset.json")) if os.environ.get(RESULTS) else []
        contents = [read_json(path) for path in models]
    found = {(_stated_layout(own), len(own.get("channel_names") or own["modality"])) for own in contents}
    if not found:
        raise RampError(f"{dataset.name} has no dataset.json, in its data or in a model. Install the model first.")
    if len(found) > 1:
        raise RampError(f"The models in {dataset.results} read their images differently. Move the older ones away.")
    layout, channels = found.pop()
    if layout.reading == Reading() and dataset.has_raw:
        layout = existing_layout(RawDataset.find(dataset.name))
    return layout, channels


def _stated_layout(content: dict[str, Any]) -> Layout:
    table = AnnotationTable.from_dataset_json(content)
    try:
        reading = table.reading if table else Reading.model_validate(content.get(MODEL_KEY, {}).get("reading", {}))
    except ValidationError:
        raise RampError(
            "The model says how to read scans in a way that this version lacks. Upgrade nnunet-ramp."
        ) from None
    return Layout(content["file_ending"], reading, content.get(READER_KEY))
