"""An opened dataset: its labels, its annotation table, its files, their reader and its splits."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import TABLE_KEY, AnnotationTable, CaseRecord, is_nameless
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.parallel import for_each_case
from nnunet_ramp.storage.dataset.reader import CaseReader, StoredLabels, label_files
from nnunet_ramp.storage.dataset.splits import SPLITS_FILE, Splits, make_splits, read_splits
from nnunet_ramp.storage.folders import PREPROCESSED, RAW, Dataset, read_json, root

READER_KEY = "overwrite_image_reader_writer"
TABLE_FILE = "annotation_table.json"
"""In a raw dataset: the table with its case names, which nnU-Net copies nowhere. `dataset.json` has it without."""


@dataclass(frozen=True)
class CaseFiles:
    images: tuple[Path, ...]
    label: Path


class OpenDataset:
    """Opening reads only `dataset.json`. All else is read on first use, and kept.

    >>> opened = OpenDataset.find(501)
    >>> opened.table.cases["clinic_017"].annotated
    """

    def __init__(self, folder: Path, *, raw: bool = True) -> None:
        """`folder` is a raw dataset, or else a preprocessed one, which has label files but no images."""
        self.folder, self.is_raw = folder.absolute(), raw
        self.dataset = Dataset(folder.name)
        self.dataset_json: dict[str, Any] = read_json(folder / "dataset.json")
        try:
            self.scheme = LabelScheme.from_dataset_json(self.dataset_json)
            self.ending: str = self.dataset_json["file_ending"]
        except (AttributeError, KeyError, TypeError, ValueError):
            raise self._malformed() from None

    def __repr__(self) -> str:
        return f"<OpenDataset {self.folder}>"

    @classmethod
    def find(cls, dataset: int | str | Dataset) -> Self:
        """By id or name: the raw dataset, or the preprocessed one on a machine that holds only that."""
        found = Dataset.find(dataset)
        return cls(found.raw) if found.has_raw else cls(found.preprocessed, raw=False)

    @classmethod
    def find_raw(cls, dataset: int | str | Dataset, beside: Path | None = None) -> Self:
        """A dataset with its images: by its path from the folder `beside`, or by its id or name."""
        folder = None if beside is None else beside / os.path.expanduser(str(dataset))
        if folder is None or not (folder / "dataset.json").is_file():
            if folder is not None and not re.fullmatch(r"\d+|Dataset\d+_[^/]*", str(dataset)):
                raise RampError(f"{folder} has no dataset.json. Name an nnU-Net dataset by its id, name or path.")
            if not (found := Dataset.find(dataset)).has_raw:
                raise RampError(
                    f"This needs the images of {found.name}, which are not in {root(RAW)}. Run it where they are."
                )
            folder = found.raw
        opened = cls(folder)
        if not (opened.channels and opened.files and opened.scheme.structures):
            raise RampError(f"{folder} has no training cases, or no labels but the background.")
        return opened

    @cached_property
    def channels(self) -> tuple[str, ...]:
        try:
            return channel_names(self.dataset_json)
        except (AttributeError, KeyError):
            raise self._malformed() from None

    @cached_property
    def files(self) -> dict[str, CaseFiles]:
        """The training cases, in either of nnU-Net's layouts."""
        if not self.is_raw:
            copies = self.folder / "gt_segmentations"
            labels = label_files(copies, self.ending) if copies.is_dir() else {}
            return {case: CaseFiles((), path) for case, path in labels.items()}
        if "dataset" in self.dataset_json:
            try:
                return {
                    case: CaseFiles(
                        tuple(self.folder / os.path.expandvars(image) for image in files["images"]),
                        self.folder / os.path.expandvars(files["label"]),
                    )
                    for case, files in self.dataset_json["dataset"].items()
                }
            except (AttributeError, KeyError, TypeError):
                raise self._malformed() from None
        images: dict[str, list[Path]] = {}
        for path in sorted((self.folder / "imagesTr").glob(f"[!.]*_[0-9][0-9][0-9][0-9]{self.ending}")):
            images.setdefault(path.name[: -len(f"_0000{self.ending}")], []).append(path)
        labels_folder = self.folder / "labelsTr"
        return {case: CaseFiles(tuple(paths), labels_folder / f"{case}{self.ending}") for case, paths in images.items()}

    @property
    def label_files(self) -> dict[str, Path]:
        return {case: files.label for case, files in self.files.items()}

    @cached_property
    def reader(self) -> CaseReader:
        if not self.files:
            raise RampError(f"{self.dataset.name} has no training cases.")
        return CaseReader(self.dataset_json, next(iter(self.files.values())).label)

    @cached_property
    def stored_table(self) -> AnnotationTable | None:
        """The table that the dataset came with, if any."""
        if is_nameless(self.dataset_json) and (path := self.folder / TABLE_FILE).is_file():
            return AnnotationTable.from_dataset_json(self.dataset_json | {TABLE_KEY: read_json(path)})
        return AnnotationTable.from_dataset_json(self.dataset_json, self._listings())

    @cached_property
    def table(self) -> AnnotationTable:
        """The stored table. Without one, the dataset counts as fully labelled if every case holds every structure."""
        if self.stored_table is not None:
            if is_nameless(self.dataset_json) and self.stored_table.nameless() != self.dataset_json[TABLE_KEY]:
                raise RampError(
                    f"The annotation table of {self.dataset.name} was edited. Make your changes in {TABLE_FILE} of "
                    f"the raw dataset, and bring them into dataset.json with: {self._annotate}"
                )
            return self.stored_table
        outlined, annotate = outlined_structures(self.reader, self.label_files), self._annotate
        check_no_gaps(
            outlined,
            self.scheme,
            f"{self.dataset.name} has no annotation table, and some cases",
            f"  {annotate} --missing unknown    # not annotated\n  {annotate} --missing absent     # really absent",
        )
        record = CaseRecord(source=self.dataset.name, annotated=self.scheme.structures)
        return AnnotationTable(cases=dict.fromkeys(outlined, record))

    @property
    def splits_files(self) -> list[Path]:
        """Those that exist. The preprocessed one, which training reads, comes first."""
        folders = [self.dataset.preprocessed] if os.environ.get(PREPROCESSED) else []
        return [path for folder in (*folders, self.folder) if (path := folder / SPLITS_FILE).is_file()]

    @cached_property
    def splits(self) -> Splits:
        """The stored folds, or else those that our trainers would make from the table."""
        return read_splits(self.splits_files[0]) if self.splits_files else make_splits(self.table)

    def labels(self, case: str) -> StoredLabels:
        return self.reader.reference(self.files[case].label)

    def read_case(self, case: str) -> tuple[NDArray[np.float32], dict[str, Any], StoredLabels]:
        """The channels and their properties, as nnU-Net reads them, and the labels."""
        (image, properties), labels = self.reader.image(self.files[case].images), self.labels(case)
        if image.shape[1:] != labels.values.shape:
            raise RampError(
                f"{self.files[case].label} has the shape {labels.values.shape}, and its image has {image.shape[1:]}. "
                "Replace it with labels that were drawn on this image."
            )
        return image, properties, labels

    def check_cases_listed(self) -> None:
        """Stop unless the table and the files hold the same cases."""
        if differing := sorted(self.files.keys() ^ self.table.cases.keys()):
            raise RampError(
                f"The annotation table and the files of {self.dataset.name} differ in these cases: "
                f"{some_of(differing)}. Restore the files, or renew the table with: {self._annotate} --overwrite"
            )

    def check_labels_listed(self, values: Mapping[str, set[int]]) -> None:
        """Stop if label files with these values, by case, have gained or lost a structure since the table was made."""
        changes = []
        for case, present in values.items():
            unlisted, erased = self.table.cases[case].contradictions(self.scheme, present)
            changes += [f"{case} has gained {name}" for name in unlisted]
            # A table that was written by hand has no digest, and need not list its empty masks.
            changes += [f"{case} has lost {name}" for name in erased if self.table.digest]
        if changes:
            raise RampError(
                f"Label files of {self.dataset.name} were edited after its annotation table was made: "
                f"{some_of(changes)}. Renew the table with: {self._annotate} --overwrite"
            )

    @property
    def _annotate(self) -> str:
        numbered = re.match(r"Dataset\d+_", self.dataset.name)  # A source may be any folder.
        return f"nnunet-ramp annotate {self.dataset.id if numbered else 'ID'}"

    def _listings(self) -> Iterator[Collection[str]]:
        yield self.files
        # Preprocessing leaves the label copies of cases that are gone, but renews a configuration's folder.
        for folder in filter(Path.is_dir, self.folder.iterdir()):
            yield [path.stem for path in folder.glob("[!.]*.pkl")]

    def _malformed(self) -> RampError:
        return RampError(
            f"{self.folder / 'dataset.json'} lacks nnU-Net v2's channel_names, labels or file_ending. Mend it, or name "
            "its files with `images` and `labels` in a sources file."
        )


def channel_names(dataset_json: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple((dataset_json.get("channel_names") or dataset_json["modality"]).values())


def outlined_structures(reader: CaseReader, labels: Mapping[str, Path]) -> dict[str, tuple[str, ...]]:
    """The structures that each case's label file holds."""
    return for_each_case(
        lambda case: reader.scheme.outlined_by(reader.reference(labels[case]).present), labels, "Reading labels"
    )


def check_no_gaps(outlined: Mapping[str, Collection[str]], scheme: LabelScheme, subject: str, choices: str) -> None:
    """Stop and offer the `choices` if a case lacks a structure, since its label file cannot say why."""
    gaps = {name: [case for case, found in outlined.items() if name not in found] for name in scheme.structures}
    if any(gaps.values()):
        listing = "\n".join(f"  {name}: {some_of(cases, 4)}" for name, cases in gaps.items() if cases)
        raise RampError(
            f"{subject} hold no voxel of a structure:\n{listing}\n"
            f"Either nobody outlined it there, or it is really absent. Say which:\n{choices}"
        )
