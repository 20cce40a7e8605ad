"""Where a dataset's scans came from, and where `convert` looks for their drafts."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from nnunet_ramp.atomic import write_json
from nnunet_ramp.conversion.sources.source_case import SourceCase
from nnunet_ramp.errors import blaming
from nnunet_ramp.imaging.image_files import Image, ImageFiles
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset

CASE_ORIGINS_FILE = "case_origins.json"
"""In a raw dataset. It names cases, and nnU-Net copies it nowhere."""


class Origins(BaseModel):
    drafts: Path
    images: dict[str, tuple[ImageFiles, ...]]

    @classmethod
    def of(cls, cases: Sequence[SourceCase], drafts: Path) -> Self:
        return cls(drafts=_absolute(drafts), images={case.name: tuple(map(_located, case.images)) for case in cases})

    @classmethod
    def read(cls, dataset: OpenDataset) -> Self | None:
        """None for a dataset with cases that `convert` did not write."""
        if not (path := dataset.folder / CASE_ORIGINS_FILE).is_file():
            return None
        with blaming(path):
            origins = cls.model_validate_json(path.read_bytes())
        return origins if origins.images.keys() >= dataset.files.keys() else None

    def write(self, dataset: Path) -> None:
        write_json(dataset / CASE_ORIGINS_FILE, self.model_dump(mode="json", exclude_defaults=True))


def _located(image: Image) -> ImageFiles:
    own = ImageFiles.of(image)
    return replace(own, path=_absolute(own.path), members=tuple(map(_absolute, own.members)))


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))
