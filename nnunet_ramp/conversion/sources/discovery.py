"""All that can be known of the sources before an image's voxels are read."""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from pathlib import Path

from nnunet_ramp.annotation.table import reading_in
from nnunet_ramp.conversion.drafts.folder import drafts_folder, with_returned
from nnunet_ramp.conversion.drafts.records import DraftRecords
from nnunet_ramp.conversion.sources.case_headers import CaseHeaders, read_case_headers
from nnunet_ramp.conversion.sources.dicom_source import dicom_cases
from nnunet_ramp.conversion.sources.file_source import find_cases
from nnunet_ramp.conversion.sources.named_outlines import check_names, settle_rois
from nnunet_ramp.conversion.sources.nnunet_source import existing_cases
from nnunet_ramp.conversion.sources.presence_table import read_presence, weak_labels
from nnunet_ramp.conversion.sources.schema import Sources
from nnunet_ramp.conversion.sources.source_case import SourceCase
from nnunet_ramp.errors import Faults, RampError, some_of
from nnunet_ramp.imaging.dicom.index import index_folder
from nnunet_ramp.imaging.grid import Header
from nnunet_ramp.imaging.layout import Layout, choose_layout
from nnunet_ramp.imaging.patterns import Finder, check_unique
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset


@dataclass
class Survey:
    cases: list[SourceCase] = field(default_factory=list)
    """Those whose headers could be read."""
    headers: list[Header] = field(default_factory=list)
    layout: Layout | None = None
    faults: Faults = field(default_factory=Faults)
    notes: list[str] = field(default_factory=list)

    @property
    def voxels_to_read(self) -> int:
        pairs = zip(self.cases, self.headers, strict=True)
        return sum(prod(header.grid.shape) * (len(case.images) + len(case.masks) + 1) for case, header in pairs)


def survey_sources(config: Sources, folder: Path, workers: int | None) -> Survey:
    survey = Survey()
    faults, notes = survey.faults, survey.notes
    listed, sizes = _list_cases(config, folder, workers, faults, notes)
    results = map_cases(partial(read_case_headers, config), listed, "Reading headers", workers=workers)
    read = [own for result in results for own in result]
    faults += [fault for own in read for fault in own.faults]
    check_unique(((own.case.name, own.case.images[0]) for own in read), faults)
    if clashing := [own.case.images[0] for own in read if own.case.name.endswith("_seg")]:
        faults.append(
            f"nnU-Net would skip cases whose names end in _seg: {some_of(clashing)}. Rename or leave them out."
        )
    cells = {}
    if config.presence is not None:
        with faults.gathering():
            known = {own.case.name: (own.case.source, own.case.given_name) for own in read}
            private = any(source.dicom for source in config.sources.values())
            cells = read_presence(folder / config.presence, config.structures, known, faults, notes, private)

    images: dict[str, dict[str, Header]] = {}
    for own, case in zip(read, _with_segments(config, read, faults, notes), strict=True):
        if own.header is None:
            continue
        images.setdefault(case.source, {})[f"{case.name} in {case.images[0]}"] = own.header
        if case.spacing and not own.header.grid.is_2d:
            faults.append(f"Source {case.source} sets `spacing`, which is for 2D images. Volumes bring their own.")
        with faults.gathering():
            case = replace(case, weak={**case.weak, **weak_labels(cells.get(case.name, {}), own.header, case.name)})
        if not own.faults:
            survey.cases.append(case)
            survey.headers.append(own.header)
    if images:
        with faults.gathering():
            survey.layout = choose_layout(images, config.size or _inherited_size(sizes))
    return survey


def _list_cases(
    config: Sources, folder: Path, workers: int | None, faults: Faults, notes: list[str]
) -> tuple[list[SourceCase], set[tuple[int, int] | None]]:
    """The cases, and the sizes that the images of nnU-Net sources were once scaled to."""
    finder, cases, sizes = Finder(folder), [], set()
    records = DraftRecords.of(drafts := drafts_folder(config, folder))
    for name, source in config.sources.items():
        with faults.gathering():
            if source.dicom is not None:
                index = index_folder(folder / os.path.expanduser(source.dicom), workers)
                cases += dicom_cases(name, index, config, records, faults, notes)
            elif source.nnunet is not None:
                raw = OpenDataset.find_raw(source.nnunet, beside=folder)
                cases += existing_cases(name, raw, config, faults, notes)
                sizes.add(reading_in(raw.dataset_json).size)
            else:
                cases += find_cases(name, config, finder, faults, notes)
    return [replace(case, records=records) for case in with_returned(cases, drafts, notes)], sizes


def _with_segments(config: Sources, read: list[CaseHeaders], faults: Faults, notes: list[str]) -> list[SourceCase]:
    """The cases, in their order. Which named outlines make up a structure depends on the other cases of the source."""
    cases = [own.case for own in read]
    for name, source in config.sources.items():
        named = {at: own for at, own in enumerate(read) if own.case.source == name and own.names is not None}
        # A `dicom` source has seen the names in all of its outline sets, also in those that no case takes.
        if named and not source.dicom:
            keys = {str(key) for own in named.values() for key in own.case.keys}
            check_names(name, source, keys, {roi for own in named.values() for roi in own.names or ()}, faults, notes)
        settled = settle_rois(name, source, [(own.case, own.rois) for own in named.values()], faults, notes)
        for at, case in zip(named, settled, strict=True):
            cases[at] = case
    return cases


def _inherited_size(sizes: set[tuple[int, int] | None]) -> tuple[int, int] | None:
    """New scans must be scaled as the images of an nnU-Net source once were."""
    if len(scaled := sorted(filter(None, sizes))) > 1:
        raise RampError(f"The sources were scaled to different sizes: {some_of(scaled)}. Set `size`.")
    return scaled[0] if scaled else None
