"""Scans that are not what their channel's name or the other scans say: another modality, scale, order or spacing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnunet_ramp.conversion.sources.schema import Sources
from nnunet_ramp.conversion.sources.source_case import SourceCase
from nnunet_ramp.errors import Faults, some_of
from nnunet_ramp.imaging.plausibility import ExpectedChannel, intensity_fault, spacing_fault
from nnunet_ramp.storage.dataset.profile import CaseProfile, Profile, named_channels, spacing_ranges

_ENOUGH_TO_COMPARE = 3


def check_scans(
    config: Sources, scans: Sequence[tuple[SourceCase, CaseProfile]], faults: Faults, notes: list[str]
) -> None:
    if not scans:
        return
    channels = _expected(config, [profile for _, profile in scans], notes)
    spacings = [sorted(profile.spacing) for _, profile in scans if profile.spacing]
    usual = spacing_ranges([np.median(spacings, axis=0).tolist()]) if spacings else ()
    odd: dict[tuple[str, int], list[tuple[SourceCase, str]]] = {}
    for case, profile in scans:
        if profile.spacing and (fault := spacing_fault(profile.spacing, usual)):
            faults.append(f"{case.images[0]} {fault}.")
        if found := intensity_fault(channels, profile.channels):
            odd.setdefault((case.source, found[0]), []).append((case, found[1]))
    for (source, channel), own in odd.items():
        (first, fault), cases = own[0], some_of(case.name for case, _ in own)
        if config.sources[source].any_intensity:
            notes.append(f"Unlike the channel {config.channels[channel]}, and taken as they are: {cases}")
        else:
            faults.append(
                f"{first.images[channel % len(first.images)]} {fault}. The cases at fault in this channel: {cases}.\n"
                f"Mend the files or `channels`. If this is on purpose, put any_intensity = true under "
                f"[sources.{source}], or pass --any-intensity to merge."
            )


def _expected(config: Sources, cases: Sequence[CaseProfile], notes: list[str]) -> list[ExpectedChannel]:
    channels = named_channels(config.channels)
    if len(cases) >= _ENOUGH_TO_COMPARE:
        typical = Profile.of(config.channels, cases).channels
        channels = [
            replace(own, histogram=seen.histogram, spread=seen.spread)
            for own, seen in zip(channels, typical, strict=True)
        ]
    for index, name in enumerate(config.channels):
        all_pet = all(case.channels[index].modality == "PET" for case in cases)
        # nnU-Net's own AutoPET script names PET so. Beside a channel that is named PET, the two are swapped.
        if name.casefold() == "ct" and all_pet and not any("PET" in own.modalities for own in channels):
            channels[index] = replace(channels[index], modalities=("PET",), highest=(0, np.inf))
            notes.append(
                f"Channel {index + 1} holds PET and is named {name}, so nnU-Net normalises all its scans alike"
            )
    return channels
