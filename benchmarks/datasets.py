"""A scenario's cases as a user's files, converted and planned by the product and nnU-Net."""

import csv
import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from nnunetv2.experiment_planning import plan_and_preprocess_api as stock
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from PIL import Image, ImageChops

from benchmarks.scenarios import CHEST, Scan, Scenario
from nnunet_ramp.conversion.convert import convert
from nnunet_ramp.storage.folders import ROOTS, Dataset, read_json


class _QuickFingerprint(DatasetFingerprintExtractor):
    """Draws fewer than nnU-Net's 100 million intensities. A million settle the CT window just as well."""

    def run(self, overwrite_existing: bool = False) -> dict:
        self.num_foreground_voxels_for_intensitystats = 1e6
        return super().run(overwrite_existing)


def use_folders(work: Path) -> None:
    """Point nnU-Net at folders in `work`, and at the baseline trainers."""
    for variable in ROOTS:
        (work / variable).mkdir(parents=True, exist_ok=True)
        os.environ[variable] = str(work / variable)
    os.environ["nnUNet_extTrainer"] += os.pathsep + str(Path(__file__).with_name("baselines"))  # noqa: SIM112


def build_training_set(
    scenario: Scenario, data: Path, seed: int, folder: Path, dataset_id: int, every_label: bool
) -> None:
    scans = scenario.training_scans(data, seed)
    if every_label:
        scans = [replace(scan, annotated=scenario.structures) for scan in scans]
    convert(write_sources(scenario, scans, data, folder), dataset_id, overwrite=True)
    plan(dataset_id, scenario.configuration)
    if scenario.patch:
        edit_plans(dataset_id, scenario.configuration, patch_size=scenario.patch)


def edit_plans(dataset_id: int, configuration: str, **values: Any) -> None:
    path = Dataset.find(dataset_id).preprocessed / "nnUNetPlans.json"
    plans = read_json(path)
    plans["configurations"][configuration] |= values
    path.write_text(json.dumps(plans))


def plan(dataset_id: int, configuration: str) -> None:
    stock.extract_fingerprint_dataset(dataset_id, _QuickFingerprint, 1, check_dataset_integrity=False, verbose=False)
    stock.plan_experiments([dataset_id])
    stock.preprocess_dataset(dataset_id, "nnUNetPlans", [configuration], [1])


def build_scored_set(scenario: Scenario, scans: Sequence[Scan], data: Path, folder: Path, dataset_id: int) -> Dataset:
    """The cases to score on, read as the training ones are."""
    convert(write_sources(replace(scenario, weak_labels=False), scans, data, folder), dataset_id, overwrite=True)
    return Dataset.find(dataset_id)


def write_sources(scenario: Scenario, scans: Sequence[Scan], data: Path, folder: Path) -> dict[str, Any]:
    """Copy the scans with only the masks that they are annotated for, and describe them for `convert`."""
    shutil.rmtree(folder, ignore_errors=True)
    is_xray = scenario.channel == "XR"
    ending = ".png" if is_xray else ".nii.gz"
    sources: dict[str, Any] = {}
    presence = [["case", *scenario.structures]]
    for scan in scans:
        case, pattern = folder / scan.collection / scan.name, folder / scan.collection / "{case}"
        case.mkdir(parents=True)
        source = sources.setdefault(scan.collection, {"images": pattern / f"image{ending}"})
        for name in scan.annotated:
            source.setdefault("masks", {})[name] = pattern / f"{name}{ending}"
        if is_xray:
            _copy_xray(scan, data / scan.collection, case)
        else:
            ranges = _copy_volume(scan, scenario, data / scan.collection, case)
            presence.append([f"{scan.collection}_{scan.name}", *ranges])
    described: dict[str, Any] = {
        "name": "Benchmark",
        "channels": scenario.channel,
        "structures": scenario.structures,
        "sources": sources,
    }
    if any("lungs" in scan.annotated for scan in scans):
        described["unions"] = {"lungs": CHEST[:2]}
    if is_xray and scenario.reduced:
        described["size"] = [int(scenario.reduced)] * 2
    if scenario.weak_labels:
        with (folder / "presence.csv").open("w", newline="") as file:
            csv.writer(file).writerows(presence)
        described["presence"] = folder / "presence.csv"
    return described


def _copy_xray(scan: Scan, collection: Path, case: Path) -> None:
    shutil.copyfile(collection / "images" / f"{scan.name}.png", case / "image.png")
    for name in scan.annotated:
        parts = CHEST[:2] if name == "lungs" else [name]
        masks = [Image.open(next((collection / "masks" / part).glob(f"{scan.name}.*"))).convert("L") for part in parts]
        reduce(ImageChops.lighter, masks).save(case / f"{name}.png", compress_level=1)


def _copy_volume(scan: Scan, scenario: Scenario, collection: Path, case: Path) -> list[str]:
    """Returns each structure's slice range, as a presence table has it."""
    image, labels = (sitk.ReadImage(collection / part / f"{scan.name}.nii.gz") for part in ("images", "labels"))
    factors = [max(1, round((scenario.reduced or 0) / spacing)) for spacing in image.GetSpacing()]
    image = sitk.BinShrink(sitk.Cast(image, sitk.sitkFloat32), factors)
    sitk.WriteImage(image, case / "image.nii.gz")
    shares = np.stack(
        [
            sitk.GetArrayFromImage(sitk.BinShrink(sitk.Cast(labels == value, sitk.sitkFloat32), factors))
            for value in range(len(scenario.structures) + 1)
        ]
    )
    # Ties are settled alike for every label: by the block's first voxel.
    first = sitk.GetArrayFromImage(labels)[
        tuple(slice(0, n * f, f) for n, f in zip(shares.shape[1:], factors[::-1], strict=True))
    ]
    reduced = (shares + 0.01 * (first == np.arange(len(shares)).reshape(-1, 1, 1, 1))).argmax(0)
    ranges = []
    for value, name in enumerate(scenario.structures, 1):
        slices = np.flatnonzero((reduced == value).any((1, 2))) + 1
        ranges.append("" if name in scan.annotated or not len(slices) else f"{slices[0]}..{slices[-1]}")
        if name in scan.annotated:
            mask = sitk.GetImageFromArray((reduced == value).astype(np.uint8))
            mask.CopyInformation(image)
            sitk.WriteImage(mask, case / f"{name}.nii.gz")
    return ranges
