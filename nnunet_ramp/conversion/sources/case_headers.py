"""The headers of one case's files. This is a worker's job."""

from dataclasses import dataclass, field, replace

from nnunet_ramp.conversion.case.outlines import named_segments
from nnunet_ramp.conversion.sources.named_outlines import Roi, find_rois
from nnunet_ramp.conversion.sources.schema import Sources
from nnunet_ramp.conversion.sources.source_case import SourceCase
from nnunet_ramp.errors import Faults, RampError, blaming, some_of
from nnunet_ramp.imaging.channels import scan_header, scans_in
from nnunet_ramp.imaging.dicom.entries import read_entries
from nnunet_ramp.imaging.formats.readers import Segments, open_segments, read_header
from nnunet_ramp.imaging.grid import Header
from nnunet_ramp.imaging.image_files import Image, ImageFiles


@dataclass(frozen=True)
class CaseHeaders:
    case: SourceCase
    faults: Faults
    header: Header | None = None
    """The scan's, if it could be read."""
    names: list[str] | None = None
    """Those in its label files, unless it has none or a label map."""
    rois: dict[str, list[Roi]] = field(default_factory=dict)


def read_case_headers(config: Sources, case: SourceCase) -> list[CaseHeaders]:
    """One result for the case, or one for each of its time points."""
    faults, source = Faults(), config.sources[case.source]
    scans = {}
    with faults.gathering():
        scans = scans_in(case.images, config.channels, source.series)
    segments: dict[Image, Segments] = {}
    for file in (*case.masks, *case.labels):
        with faults.gathering(), blaming(file):
            if (found := _open_labels(file, case, len(scans))) and file in case.labels:
                segments[file] = found
    names = [name for own in segments.values() for name in own.names] if segments else None
    if not scans:
        return [CaseHeaders(case, faults, names=names)]
    read = []
    for time, (suffix, images) in enumerate(scans.items()):
        own = replace(_at_time(case, time, suffix) if suffix else case, images=images)
        header, rois, own_faults = None, {}, Faults(faults)
        with own_faults.gathering():
            header = scan_header(images)
            if segments and len(images) > 1 and not source.dicom:
                own = replace(own, labels={file: _channel_referred_to(file, header) for file in own.labels})
            rois = find_rois(own, segments, header, config.channels) if segments else {}
        read.append(CaseHeaders(own, own_faults, header, names, rois))
    return read


def _open_labels(file: Image, case: SourceCase, time_points: int) -> Segments | None:
    """The named outlines of a mask or label file. Any other must have as many time points as its image."""
    segments = named_segments(file, case.keys if file in case.labels else ())
    header = None if segments else read_header(file)
    if header and header.channels > 1 and (layered := open_segments(ImageFiles.of(file).path)):
        raise RampError(f"has layers, which reuse values. Map its names instead: {some_of(layered.names)}.")
    if header and header.channels > 1:
        raise RampError(f"holds {header.channels} channels, where one mask or label map was expected. Save each alone.")
    count = header.time_points if header else 1
    if time_points and count != time_points:
        image = f"is 4D, with {time_points} time points" if time_points > 1 else "has one time point"
        raise RampError(
            f"has labels for {count}, but {case.images[0]} {image}. Save the labels in the image's shape, or save the "
            "time points that they belong to as images of their own."
        )
    return segments


def _at_time(case: SourceCase, time: int, suffix: str) -> SourceCase:
    outlines = {
        name: replace(outline, masks=tuple(mask and ImageFiles.of(mask).at(time) for mask in outline.masks))
        for name, outline in case.outlines.items()
    }
    return replace(
        case,
        name=case.name + suffix,
        given_name=case.given_name + suffix,
        labels={ImageFiles.of(file).at(time): channel for file, channel in case.labels.items()},
        outlines=outlines,
        patient=("time series", case.name) if case.patient is None else case.patient,
    )


def _channel_referred_to(file: Image, scan: Header) -> int:
    """A tumour may be outlined on the PET of a PET/CT, and its contours then lie on the PET's slices."""
    outlines = read_entries([ImageFiles.of(file).path])[0].outlines
    referred = outlines.refers_to if outlines else frozenset()
    return next((channel for channel, own in enumerate(scan.of_channels) if own.series in referred), 0)
