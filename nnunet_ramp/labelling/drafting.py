"""A model's drafts of missing structures, as files on the original scans for a person to correct."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.atomic import scratch_folder
from nnunet_ramp.conversion.drafts.folder import read_returned
from nnunet_ramp.conversion.drafts.origins import Origins
from nnunet_ramp.conversion.drafts.records import Draft, DraftRecords
from nnunet_ramp.errors import Faults, RampError
from nnunet_ramp.imaging.channels import read_channels, scan_header, scan_signature
from nnunet_ramp.imaging.dicom.outline_files import DRAFT_LABEL
from nnunet_ramp.imaging.grid import Header
from nnunet_ramp.imaging.names import file_name
from nnunet_ramp.labelling.filling import OpenLabels
from nnunet_ramp.labelling.spreading import Pair
from nnunet_ramp.parallel import shown
from nnunet_ramp.prediction.intake import Intake
from nnunet_ramp.prediction.originals import ENDINGS, Format, Original
from nnunet_ramp.prediction.predictor import Predictor
from nnunet_ramp.prediction.review.findings import MaskReview, review_scan
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.model.choice import Choice

_AGAIN = "Run `nnunet-ramp convert` with --update first."


@dataclass(frozen=True)
class Drafted:
    files: tuple[Path, ...]
    review: MaskReview | None
    """None where an earlier run or an earlier model made the draft."""


@dataclass(frozen=True)
class _Scan:
    header: Header
    original: Original
    formats: Sequence[Format]


class Drafter:
    def __init__(self, opened: OpenDataset, origins: Origins, choice: Choice, device: torch.device) -> None:
        self._opened, self._origins = opened, origins
        self._intake, self._predictor = Intake.of(choice), Predictor(choice, device)
        if self._predictor.scheme.values != opened.scheme.values:
            raise RampError(
                f"{choice} was trained for other structures than {opened.dataset.name} has now. Train a model on "
                "today's dataset, or ask for no drafts."
            )

    def write(self, pairs: Sequence[Pair], formats: Sequence[Format]) -> dict[Pair, Drafted]:
        """A file that is there already stays, since it may hold a person's work."""
        faults, scans = Faults(), {}
        for case in dict.fromkeys(pair.case for pair in pairs):
            with faults.gathering():
                scans[case] = self._open(case, formats)
        faults.raise_any()
        drafted: dict[Pair, Drafted] = {}
        with scratch_folder(self._origins.drafts / "drafts") as scratch:
            for case, scan in shown(scans.items(), "Drafting"):
                names = [pair.structure for pair in pairs if pair.case == case]
                drafted |= self._write_case(case, scan, names, scratch)
        return drafted

    def _open(self, case: str, formats: Sequence[Format]) -> _Scan:
        images = self._origins.images[case]
        if lost := [path for image in images for path in (image.path, *image.members) if not path.exists()]:
            raise RampError(f"The original of {case} is no longer at {lost[0]}. Mend the sources file. {_AGAIN}")
        header = scan_header(images)
        original = Original.of(images[0], header, self._intake.layout)
        original.check(formats)
        return _Scan(header, original, formats or [original.suitable_format(header)])

    def _write_case(self, case: str, scan: _Scan, names: Sequence[str], scratch: Path) -> dict[Pair, Drafted]:
        folder, scheme = self._origins.drafts / case, self._opened.scheme
        files = {name: {kind: folder / f"{file_name(name)}{ENDINGS[kind]}" for kind in scan.formats} for name in names}
        lacking = [(name, kind) for name in names for kind, path in files[name].items() if not path.exists()]
        reviews: Mapping[str, MaskReview] = {}
        if lacking:
            channels = read_channels(self._origins.images[case], self._opened.channels, scan.header.grid)
            labels, reviews = self._predict(case, channels, scan)
            signature, records = scan_signature(channels[0]), DraftRecords.of(self._origins.drafts)
            for name, kind in lacking:
                # A mask of ones would look black in a program for pictures.
                value = 255 if kind == "png" else 1
                mask = np.isin(labels, scheme.values[name]) * np.uint8(value)
                alone, stem = LabelScheme({name: (value,)}), scratch / file_name(name)
                written = scan.original.write(stem, mask, kind, alone, self._opened.dataset.name, DRAFT_LABEL)
                # Recorded as `convert` will read it, and before anyone can see the file.
                (read,) = read_returned(written, [name], scan.header, set())
                records.add(signature, scan.header.grid, Draft(*read))
                folder.mkdir(exist_ok=True)
                written.rename(files[name][kind])
        fresh = {name for name, _ in lacking}.difference(self._opened.table.cases[case].model_labelled)
        return {
            Pair(case, name): Drafted(tuple(files[name].values()), reviews[name] if name in fresh else None)
            for name in names
        }

    def _predict(
        self, case: str, channels: Sequence[NDArray[Any]], scan: _Scan
    ) -> tuple[NDArray[Any], dict[str, MaskReview]]:
        """The case's labels with the gaps filled as `complete` does, on the original's grid."""
        opened, intake = self._opened, self._intake
        image, spacing, turn = intake.for_network(channels, scan.header)
        stored, _, given = opened.read_case(case)
        if image.shape != stored.shape or not np.allclose(image, stored):
            raise RampError(f"{scan.original.image} has changed since it became {case}. {_AGAIN}")
        del stored
        order = opened.dataset_json.get("regions_class_order", ())
        gaps = OpenLabels(given.values, opened.table.cases[case], opened.scheme, order)
        prediction = self._predictor.predict(image, spacing, gaps.decide)
        labels = turn.inverse().of_array(gaps.settled(prediction.labels, spacing)[0])
        grid = intake.layout.grid(scan.header.grid)
        review = review_scan(case, labels, grid, opened.scheme, intake.profile, prediction.doubts)
        return scan.original.on_grid(labels), {mask.structure: mask for mask in review.masks}
