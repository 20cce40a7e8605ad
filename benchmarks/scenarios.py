"""Which cases each scenario trains on, with which labels, and which methods it compares."""

import csv
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

CHEST = ("left_lung", "right_lung", "heart")
HEART = ("right_ventricle", "myocardium", "left_ventricle")
NECK = ("brainstem", "spinal_cord", "right_parotid", "left_parotid", "oesophagus", "larynx", "mandible")
MAIN_METHODS = ("RAMP", "ceiling", "oracle", "Marginal", "stock")


@dataclass(frozen=True)
class Scan:
    collection: str
    name: str
    annotated: tuple[str, ...]

    @property
    def patient(self) -> str:
        return self.name.partition("_frame")[0]


@dataclass(frozen=True)
class Scenario:
    structures: tuple[str, ...]
    labelled: Sequence[tuple[str, int]]
    """For each structure: the collection, and how many of its patients are labelled for it."""
    configuration: str = "2d"
    metric: str = "dice"
    seeds: int = 1
    methods: tuple[str, ...] = MAIN_METHODS
    """Run on every seed."""
    further_methods: tuple[str, ...] = ()
    """Run on the first seed."""
    reduced: float | None = None
    """The side in pixels of a reduced X-ray, or the finest spacing in mm of a reduced volume."""
    unlabelled: int = 0
    """How many further patients have no labels."""
    shuffled: bool = True
    weak_labels: bool = False
    channel: str = "MR"
    patch: tuple[int, ...] | None = None
    """In place of the planned one."""
    batch: int | None = None
    """In place of the narrow network's."""
    both_lungs: int = 0
    """How many further X-rays have both lungs: as one outline if `joined`, and else apart."""
    joined: bool = False

    def training_scans(self, data: Path, seed: int) -> list[Scan]:
        scans = []
        patients: dict[str, list[str]] = {}
        for structure, (collection, count) in zip(self.structures, self.labelled, strict=True):
            listed = self.complete(data, collection)
            if collection not in patients:
                patients[collection] = list(dict.fromkeys(scan.patient for scan in listed))
                if self.shuffled:
                    random.Random(seed).shuffle(patients[collection])
            chosen, patients[collection] = patients[collection][:count], patients[collection][count:]
            scans += [Scan(collection, scan.name, (structure,)) for scan in listed if scan.patient in chosen]
        further = patients[collection][: self.unlabelled]
        lungs = ("lungs",) if self.joined else CHEST[:2]
        scans += [Scan(collection, name, lungs) for name in patients[collection][::-1][: self.both_lungs]]
        if self.both_lungs and not self.joined:
            scans = [replace(scan, annotated=lungs) for scan in scans]
        return scans + [Scan(collection, scan.name, ()) for scan in listed if scan.patient in further]

    def scored_scans(self, data: Path, seed: int, split: str) -> list[Scan]:
        """The test cases, or for choosing settings up to 40 training cases that this seed does not train on."""
        collections = dict.fromkeys(collection for collection, _ in self.labelled)
        if split == "test":
            return [scan for collection in collections for scan in self.listed(data, collection, "test")]
        used = {scan.name for scan in self.training_scans(data, seed)}
        unused = [[scan for scan in self.listed(data, name, "train") if scan.name not in used] for name in collections]
        return [scan for scans in unused for scan in scans[: 40 // len(collections)]]

    def complete(self, data: Path, collection: str) -> list[Scan]:
        """The training cases that can supply any structure."""
        return self.listed(data, collection, "train")

    def listed(self, data: Path, collection: str, split: str) -> list[Scan]:
        # The two hospitals besides JSRT have no heart masks.
        available = self.structures[:2] if collection in ("montgomery", "shenzhen") else self.structures
        return [Scan(collection, name, available) for name in (data / collection / f"{split}.txt").read_text().split()]


@dataclass(frozen=True)
class NeckScenario(Scenario):
    """The clinics drew only some organs in most cases. Without `labelled` counts, all cases are as they left them."""

    set_aside: int = 0
    """How many of those are left out of the training, to tune on."""

    def training_scans(self, data: Path, seed: int) -> list[Scan]:
        if self.labelled[0][1]:
            return super().training_scans(data, seed)
        return self.listed(data, "neck", "train")[self.set_aside :]

    def complete(self, data: Path, collection: str) -> list[Scan]:
        return [scan for scan in self.listed(data, collection, "train") if scan.annotated == NECK]

    def listed(self, data: Path, collection: str, split: str) -> list[Scan]:
        with (data / collection / "annotated.csv").open() as file:
            drawn = {row["case"]: tuple(name for name in NECK if row[name] == "1") for row in csv.DictReader(file)}
        return [replace(scan, annotated=drawn[scan.name]) for scan in super().listed(data, collection, split)]


def _neck(count: int, **options: Any) -> Scenario:
    return NeckScenario(NECK, [("neck", count)] * len(NECK), "3d_fullres", reduced=5, channel="CT", **options)


def _chest(*counts: int, **options: Any) -> Scenario:
    labelled = [("jsrt", count) for count in counts]
    return replace(
        Scenario(CHEST, labelled, metric="iou", further_methods=("Vicinal",), reduced=128, channel="XR"), **options
    )


def _trial(*counts: int, **options: Any) -> Scenario:
    """At a third of the cost, for trying settings. It runs only the methods that are asked for."""
    return _chest(*counts, seeds=3, methods=(), further_methods=(), reduced=64, **options)


def _lungs(joined: bool) -> Scenario:
    """The same 14 X-rays. With `joined`, two have one side each and the others one outline for both."""
    return _chest(
        1, 1, structures=CHEST[:2], both_lungs=12, joined=joined, seeds=2, methods=("RAMP",), further_methods=()
    )


SCENARIOS: Mapping[str, Scenario] = {
    "chest-5": _chest(5, 5, 5, seeds=3, further_methods=("Vicinal", "Adversarial", "Full")),
    "chest-5-64px": _trial(5, 5, 5),
    "chest-5-32px": replace(_trial(5, 5, 5), reduced=32, batch=2),
    "chest-5-unlabelled": _trial(5, 5, 5, unlabelled=90),
    "chest-5-uneven": _trial(40, 40, 5),
    "chest-50": _chest(50, 50, 50, seeds=5),
    "chest-imbalanced": _chest(50, 50, 5, seeds=5, methods=(*MAIN_METHODS, "Vicinal"), further_methods=()),
    "chest-sites": _chest(
        labelled=[("montgomery", 5), ("shenzhen", 5), ("jsrt", 5)], methods=("stock", "Marginal", "RAMP")
    ),
    "chest-unions": _lungs(joined=True),
    "chest-sides": _lungs(joined=False),
    "heart": Scenario(HEART, [("acdc", 2)] * 3, seeds=3, further_methods=("Vicinal",), reduced=3),
    "heart-weak": Scenario(
        HEART, [("acdc", 2)] * 3, seeds=3, methods=("RAMP",), further_methods=("Vicinal",), reduced=3, weak_labels=True
    ),
    "hippocampus": Scenario(("anterior", "posterior"), [("hippocampus", 5)] * 2, "3d_fullres"),
    "atrium": Scenario(
        ("left_atrium",),
        [("atrium", 8)],
        "3d_fullres",
        seeds=5,
        further_methods=("MeanTeacher", "ContourNoise"),
        reduced=2.5,
        unlabelled=72,
        shuffled=False,  # Semi-supervised work on the atrium takes the first cases as the labelled ones.
    ),
    "neck-3": _neck(3, seeds=2, methods=("RAMP", "ceiling")),
    "neck-3-patches": _neck(3, methods=(), patch=(48, 48, 40)),
    "neck-80-patches": _neck(0, methods=(), patch=(48, 48, 40), set_aside=40),
    "neck": _neck(0, methods=("RAMP", "stock")),
}
WITHOUT_TUNING = ("chest-50", "hippocampus", "atrium", "neck")
"""These only check that a choice carries over, on their test cases."""
