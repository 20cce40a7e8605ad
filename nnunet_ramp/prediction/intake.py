"""What a model may be given, and how a new scan is made to look like its training scans."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_ramp.annotation.table import Reading
from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.channels import read_channels, scan_header
from nnunet_ramp.imaging.formats.readers import PICTURES
from nnunet_ramp.imaging.grid import MAX_PIXELS, Header
from nnunet_ramp.imaging.image_files import Image
from nnunet_ramp.imaging.layout import Layout
from nnunet_ramp.imaging.orientation import Axes, coded_direction, network_spacing, reoriented_axes
from nnunet_ramp.imaging.plausibility import grid_fault, intensity_fault
from nnunet_ramp.storage.dataset.profile import Profile, intensities_of
from nnunet_ramp.storage.dataset.stored_layout import layout_of_model
from nnunet_ramp.storage.model.choice import Choice


@dataclass(frozen=True)
class Intake:
    layout: Layout
    profile: Profile
    any_size: bool = False
    any_intensity: bool = False

    @classmethod
    def of(cls, choice: Choice) -> Self:
        first, *others = (layout_of_model(model) for model in choice.stages())
        if any((own.reading, own.reorients) != (first.reading, first.reorients) for own in others):
            raise RampError(f"These models read their scans differently: {choice}. Name one of them.")
        model = choice.models[0]
        return cls(first, Profile.stated_in(model.dataset_json(), model.plans()))

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.profile.channels)

    @property
    def sought(self) -> tuple[str, ...]:
        """The names by which the channels' DICOM series are chosen."""
        if self.any_intensity and len(self.channels) == 1:
            return ("any series",)
        return tuple("PET" if own.modalities == ("PET",) else own.name for own in self.profile.channels)

    @property
    def is_2d(self) -> bool:
        return self.layout.reading.dimensions == 2

    @property
    def lacks_orientation(self) -> bool:
        layout = self.layout
        return not (self.is_2d or layout.reading.stack_axes or layout.reorients or layout.ending in PICTURES)

    def with_options(
        self, size: tuple[int, int] | None, any_size: bool, any_intensity: bool, orientation: str | None
    ) -> Self:
        reading = self.layout.reading
        if size is not None:
            if reading.sides is None or min(size) < 1 or prod(size) > MAX_PIXELS:
                raise RampError(
                    "--size takes the rows and columns for a 2D dataset with no `size` or spacing of its own."
                )
            reading = Reading(dimensions=2, size=size, plane_axes=reading.plane_axes)
        if self.lacks_orientation:
            if orientation is None:
                raise RampError(
                    "The model does not say in which orientation its training volumes were stored, and in another "
                    "one its masks would be wrong. Ask its maker, and pass it, such as --orientation RAS."
                )
            reading = Reading(dimensions=3, stack_axes=coded_direction(orientation))
        elif orientation is not None:
            raise RampError(
                "--orientation is for a 3D model that does not say how to turn its scans. Leave it out here."
            )
        layout = replace(self.layout, reading=reading)
        return replace(self, layout=layout, any_size=any_size, any_intensity=any_intensity)

    def header(self, images: Sequence[Image]) -> Header:
        """The scan's header, if its grid suits the model."""
        header, layout = scan_header(images), self.layout
        sides = None if self.any_size else layout.reading.sides
        if fault := grid_fault(header.grid, self.is_2d, layout.needs_spacing, sides, self.profile.spacing):
            raise RampError(f"{images[0]} {fault}.")
        return header

    def read(self, images: Sequence[Image], header: Header) -> list[NDArray[Any]]:
        """The channels on the header's grid, if their intensities suit the model."""
        channels = read_channels(images, self.channels, header.grid)
        if not self.any_intensity and (
            found := intensity_fault(self.profile.channels, intensities_of(channels, header))
        ):
            raise RampError(
                f"{images[found[0] % len(images)]} {found[1]}. Give the scan as the training scans were, or pass "
                "--any-intensity if you are sure of it."
            )
        return channels

    def for_network(
        self, channels: Sequence[NDArray[Any]], header: Header
    ) -> tuple[NDArray[np.float32], list[float], Axes]:
        """The image and spacing that nnU-Net would read from the prepared files, and the turn that it gives them."""
        grid = self.layout.grid(header.grid)
        turn = Axes() if grid.is_2d else reoriented_axes(grid, self.layout.reader)
        image = np.array([turn.of_array(self.layout.image(own, header.grid)) for own in channels], np.float32)
        return image, network_spacing(turn.of_grid(grid), self.layout.needs_spacing), turn
