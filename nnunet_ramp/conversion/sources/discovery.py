"""All that can be known of the sources without reading a voxel."""

from dataclasses import dataclass, field
from math import prod
from pathlib import Path

from nnunet_ramp.annotation.table import reading_in
from nnunet_ramp.conversion.case.outlines import named_segments
from nnunet_ramp.conversion.checks import check_names
from nnunet_ramp.conversion.sources.file_source import Case, find_cases
from nnunet_ramp.conversion.sources.nnunet_source import existing_cases
from nnunet_ramp.conversion.sources.presence_table import read_presence, weak_labels
from nnunet_ramp.conversion.sources.schema import Sources
from nnunet_ramp.errors import Faults, RampError, blaming, some_of
from nnunet_ramp.imaging.channels import scan_header
from nnunet_ramp.imaging.formats import itk
from nnunet_ramp.imaging.formats.readers import open_segments, read_header
from nnunet_ramp.imaging.grid import Header
from nnunet_ramp.imaging.layout import Layout, choose_layout
from nnunet_ramp.imaging.patterns import Finder, check_unique
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset


@dataclass
class Survey:
    cases: list[Case] = field(default_factory=list)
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
    survey, finder = Survey(), Finder(folder)
    faults, notes = survey.faults, survey.notes
    cases, sizes = [], set()
    for name, source in config.sources.items():
        with faults.gathering():
            if source.nnunet is None:
                cases += find_cases(name, config, finder, faults, notes)
            else:
                raw = OpenDataset.find_raw(source.nnunet, beside=folder)
                cases += existing_cases(name, raw, config, faults, notes)
                sizes.add(reading_in(raw.dataset_json).size)
    check_unique(((case.name, case.images[0]) for case in cases), faults)
    if clashing := [case.images[0] for case in cases if case.name.endswith("_seg")]:
        faults.append(
            f"nnU-Net would skip cases whose names end in _seg: {some_of(clashing)}. Rename or leave them out."
        )
    cells = {}
    if config.presence is not None:
        with faults.gathering():
            known = {case.name: (case.source, case.given_name) for case in cases}
            cells = read_presence(folder / config.presence, config.structures, known, faults, notes)

    names = {}
    images: dict[str, dict[Path, Header]] = {}
    results = map_cases(_read_headers, cases, "Reading headers", workers=workers)
    for case, (header, segments, own_faults) in zip(cases, results, strict=True):
        faults += own_faults
        if segments is not None:
            names[case.name] = segments
        if header is None:
            continue
        images.setdefault(case.source, {})[case.images[0]] = header
        if case.spacing and not header.grid.is_2d:
            faults.append(f"Source {case.source} sets `spacing`, which is for 2D images. Volumes bring their own.")
        with faults.gathering():
            case.weak |= weak_labels(cells.get(case.name, {}), header, case.name)
        if not own_faults:
            survey.cases.append(case)
            survey.headers.append(header)
    check_names(config, cases, names, faults, notes)
    if images:
        with faults.gathering():
            survey.layout = choose_layout(images, config.size or _inherited_size(sizes))
    return survey


def _inherited_size(sizes: set[tuple[int, int] | None]) -> tuple[int, int] | None:
    """New scans must be scaled as the images of an nnU-Net source once were."""
    if len(scaled := sorted(filter(None, sizes))) > 1:
        raise RampError(f"The sources were scaled to different sizes: {some_of(scaled)}. Set `size`.")
    return scaled[0] if scaled else None


def _read_headers(case: Case) -> tuple[Header | None, list[str] | None, Faults]:
    """The image's header, the names in the label file, and the faults."""
    header, names, faults = None, None, Faults()
    with faults.gathering():
        header = scan_header(case.images)
    for path in filter(None, (path for paths in case.masks.values() for path in paths)):
        with faults.gathering(), blaming(path):
            if open_segments(path) is None:
                read_header(path)
    if case.labels is not None:
        with faults.gathering(), blaming(case.labels):
            segments = named_segments(case.labels, [key for keys in case.keys.values() for key in keys])
            if segments is not None:
                names = segments.names
            elif (layered := open_segments(case.labels)) and itk.open_file(case.labels).GetNumberOfComponents() > 1:
                raise RampError(f"has layers, which reuse values. Map its names instead: {some_of(layered.names)}.")
            else:
                read_header(case.labels)
    return header, names, faults
