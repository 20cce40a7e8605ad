"""One case, from its files to the dataset's. This is a worker's job, and all that it returns is small."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.summary import ScanFacts
from nnunet_ramp.annotation.table import CaseRecord, SliceRange
from nnunet_ramp.conversion.case.annotation_status import Outline, weigh
from nnunet_ramp.conversion.case.outlines import CaseOutlines, MaskEdge
from nnunet_ramp.conversion.case.painting import Canvas
from nnunet_ramp.conversion.case.union_outlines import left_to_others, paint_unions
from nnunet_ramp.conversion.drafts.returned import CaseDrafts
from nnunet_ramp.conversion.sources.schema import Sources
from nnunet_ramp.conversion.sources.source_case import SourceCase
from nnunet_ramp.errors import Faults, blaming
from nnunet_ramp.imaging.channels import pixel_spacing, read_channels, scan_signature
from nnunet_ramp.imaging.grid import Header
from nnunet_ramp.imaging.layout import Layout
from nnunet_ramp.imaging.mask_placement import Patch, scale
from nnunet_ramp.imaging.mask_values import Key
from nnunet_ramp.imaging.orientation import Axes, orientation_code, reader_axes
from nnunet_ramp.storage.dataset.ct_window import CaseIntensity, measure_intensity
from nnunet_ramp.storage.dataset.profile import CaseProfile, intensities_of
from nnunet_ramp.storage.dataset.publish import case_digest

_FATES = {"absent": "taken for the whole", "unknown": "dropped"}


@dataclass
class Outcome:
    faults: Faults = field(default_factory=Faults)
    notes: set[str] = field(default_factory=set)
    ambiguous: list[str] = field(default_factory=list)
    values: list[Key] | None = None
    """What the case's label map holds, if it has one that could be read."""
    indices: dict[str, int] = field(default_factory=dict)
    """The index of each colour, if that is a palette file and read by index."""
    edges: list[MaskEdge] = field(default_factory=list)
    overlaps: dict[tuple[str, str], tuple[int, float]] = field(default_factory=dict)
    record: CaseRecord | None = None
    facts: ScanFacts | None = None
    intensity: CaseIntensity | None = None
    profile: CaseProfile | None = None
    signature: str = ""
    digest: str = ""


@dataclass(frozen=True)
class Store:
    config: Sources
    scheme: LabelScheme
    layout: Layout
    folder: Path | None
    """None only checks the cases."""

    def __call__(self, job: tuple[SourceCase, Header]) -> Outcome:
        case, header = job
        outcome = Outcome(notes=set(header.notes))
        channels = labels = None
        # Labels first, so that the image is not held while masks are read.
        with outcome.faults.gathering():
            labels = self._paint(case, header, outcome)
        with outcome.faults.gathering():
            channels = read_channels(case.images, self.config.channels, header.grid, outcome.notes)
        if channels is not None and labels is not None:
            outcome.signature = scan_signature(channels[0])
            self._write(case, header, [self.layout.image(own, header.grid) for own in channels], labels, outcome)
        return outcome

    def _paint(self, case: SourceCase, header: Header, outcome: Outcome) -> NDArray[np.uint8]:
        size, shape, axes = self.layout.reading.size, header.grid.shape, self.layout.axes(header.grid)
        # The masks are painted as the image's file lies, and turned at the end.
        canvas = Canvas(shape if size is None else [(1, *size)[axis] for axis in axes.inverse().order], self.config)
        empty = {name: self.config.sources[case.source].meaning_of_empty(name) for name in self.scheme.structures}
        empty |= {name: outline.empty for name, outline in case.outlines.items()}
        files = CaseOutlines(case, header)
        drafts = CaseDrafts(case, header, self.config, files.notes)
        if files.label_map is not None:
            outcome.values, outcome.indices = files.label_map.keys, files.label_map.indices

        def scaled(patch: Patch) -> Patch:
            return patch if canvas.labels.shape == shape else scale(patch, shape, canvas.labels.shape)

        outlines, kept, unions = {}, [], {}
        for name in self.scheme.outlines:
            with outcome.faults.gathering():
                if (drawn := drafts.by_a_person(name, files.draw(name))) is None:
                    continue
                patch, whole = drawn
                outlines[name] = Outline(patch.box if patch else None, whole)
                meaning = outlines[name].meaning(case.weak.get(name), empty[name])
                if meaning != "unknown":
                    kept.append(name)
                if patch is None:
                    continue
                if meaning in _FATES:
                    files.notes.add(f"Outlines of {name} that lack a part, {_FATES[meaning]}")
                with blaming(case.file_of(name)):
                    if name in self.scheme.unions:
                        unions[name] = scaled(patch)
                    elif name in kept:
                        canvas.paint(name, scaled(patch))
                    elif around := [outer for outer in kept if name in self.config.inside(outer)]:
                        canvas.absorb(around[-1], scaled(patch))
        drawn_names = [name for name in kept if outlines[name].box]
        empty |= {name: "unknown" for name in left_to_others(self.scheme, drawn_names) if name not in drawn_names}
        known, outcome.ambiguous = weigh(case.name, self.scheme, outlines, case.weak, empty, outcome.faults)
        known["annotated"] = paint_unions(canvas, unions, known["annotated"], self.scheme, files.notes)
        if case.ignore and self.scheme.ignore and (patch := files.draw_values([case.ignore])):
            with blaming(next(iter(case.labels))):
                patch = scaled(patch)
            canvas.labels[patch.box][patch.voxels] = self.scheme.ignore
        outcome.overlaps, outcome.edges = canvas.overlaps, files.edges
        known["annotated"] = drafts.fill(canvas.labels, known["annotated"], self.scheme, scaled)
        outcome.notes |= files.notes
        spacing = (pixel_spacing(header.grid) or case.spacing) if header.grid.is_2d else None
        if spacing and case.spacing and not np.allclose(spacing, case.spacing, rtol=1e-3):
            outcome.notes.add("Images that give their own spacing, used in place of `spacing`")
        if spacing:
            steps = np.multiply((1, *spacing), shape) / canvas.labels.shape
            spacing = steps[list(axes.order[1:])].round(8).tolist()
        if header.grid.is_2d and axes != Axes():
            outcome.notes.add("2D images whose header runs another way than the dataset's, turned to agree")
        outcome.record = CaseRecord(
            source=f"{case.source}_{case.subsource}" if case.subsource else case.source,
            model_labelled=tuple(name for name in known["annotated"] if name in drafts.model_labelled),
            spacing=spacing,
            **known,
        )
        return axes.of_array(canvas.labels)

    def _write(
        self,
        case: SourceCase,
        header: Header,
        channels: list[NDArray[Any]],
        labels: NDArray[np.uint8],
        outcome: Outcome,
    ) -> None:
        record, grid = outcome.record, self.layout.grid(header.grid)
        assert record is not None
        if grid.is_2d:
            outcome.facts = ScanFacts.measure(channels, record.spacing, None)
        else:
            outcome.facts = ScanFacts.measure(channels, grid.spacing.tolist(), orientation_code(grid))
        outcome.profile = CaseProfile.measure(
            intensities_of(channels, header), labels, grid, self.scheme, record.scored
        )
        if self.folder is None or outcome.faults:
            return
        files = [
            self.layout.write(self.folder / "imagesTr" / f"{case.name}_{index:04d}", own, grid)
            for index, own in enumerate(channels)
        ]
        files.append(self.layout.write(self.folder / "labelsTr" / case.name, labels, grid))
        outcome.digest = case_digest(files)

        stored, seen = self.layout.axes(header.grid), reader_axes(files[0], self.layout.reader)
        presence = {
            name: seen.of_range(stored.of_range(label, header.grid.shape), grid.shape)
            if isinstance(label, SliceRange)
            else label
            for name, label in record.presence.items()
        }
        outcome.record = record.model_copy(update={"presence": presence})
        if any(name.casefold() == "ct" for name in self.config.channels):
            # NIfTI keeps the spacing in single precision, and nnU-Net gives pictures this one.
            spacing = [999, 1, 1] if grid.is_2d else grid.spacing.astype(np.float32).tolist()
            outcome.intensity = measure_intensity(channels, labels, spacing, self.scheme).permuted(seen.order)
