"""What the scripts share: hide labels by a seed, describe the result as sources, and convert it."""

import csv
import os
import re
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from nnunet_ramp import Dataset, RampError, check_destination, convert, prepare

NNUNET_FOLDERS = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")


@dataclass(frozen=True)
class Scan:
    case: str
    patient: str
    image: Path
    labels: Path | Mapping[str, Path]
    """A label map, or one mask per structure."""


@dataclass(frozen=True)
class Download:
    name: str
    channels: Sequence[str]
    structures: Mapping[str, Sequence[int]]
    """Each structure's values in a label map."""
    scans: Sequence[Scan]
    unpack: Callable[[Path, Path], list[Path]] = lambda image, _: [image]
    """From a scan's image and an empty folder to one file per channel that `convert` reads."""
    size: int | None = None


@dataclass(frozen=True)
class Source:
    name: str
    structures: Sequence[str]
    patients: Sequence[str]


def command_line(description: str | None, test: int | None = None) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    add = parser.add_argument
    add("-d", dest="dataset_id", type=int, required=True, metavar="ID", help="id of the new dataset")
    add("--structures", nargs="+", metavar="NAME", help="keep only these structures")
    add(
        "--per-structure",
        type=count,
        nargs="+",
        metavar="N",
        help="patients who keep one structure only: one number for all structures, or one for each",
    )
    add("--labelled", type=count, metavar="N", help="patients who keep every label (default: all, or none with above)")
    add("--unlabelled", action="store_true", help="add the remaining patients without labels")
    add("--weak-labels", action="store_true", help="record in which slices each hidden structure lies")
    add("--seed", type=count, default=0, help="picks the training patients, never the test set (default: 0)")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--test", type=count, default=test, metavar="N", help=f"test patients (default: {test or 'a fifth'})")
    either("--test-list", type=Path, metavar="FILE", help="a text file that names the test patients or their scans")
    add("--overwrite", action="store_true", help="replace a dataset with this id")
    return parser


def count(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def files_under(folder: Path, pattern: str) -> dict[str, Path]:
    """The files whose path ends in `pattern`, at any depth and in any letter case, by its group `case`."""
    found: dict[str, Path] = {}
    for path in sorted(folder.absolute().rglob("[!.]*")):
        if match := re.search(f"/{pattern}$", path.as_posix(), re.IGNORECASE):
            if (case := match["case"]) in found:
                raise RampError(f"{case} is there twice: {found[case]} and {path}. Name a folder with one copy.")
            found[case] = path
    return found


def paired(folder: Path, images: str, labels: str, example: str) -> list[Scan]:
    """One scan per case, each as its own patient."""
    image_files, label_files = files_under(folder, images), files_under(folder, labels)
    if not image_files:
        raise RampError(f"{folder} holds no file like {example}. Name the folder of the unpacked download.")
    if unpaired := sorted(image_files.keys() ^ label_files.keys()):
        raise RampError(
            f"In {folder}, the image or the labels are missing for {', '.join(unpaired[:8])}. Unpack it again."
        )
    return [Scan(case, case, image, label_files[case]) for case, image in image_files.items()]


def held_out(scans: Sequence[Scan], options: Namespace) -> list[str]:
    patients = sorted({scan.patient for scan in scans})
    if options.test_list is None:
        wanted = round(len(patients) / 5) if options.test is None else options.test
        return np.random.default_rng(0).permutation(patients)[:wanted].tolist()
    patient_of = {name: scan.patient for scan in scans for name in (scan.case, scan.patient)}
    names = options.test_list.read_text(encoding="utf-8-sig").split()
    if unknown := [name for name in names if name not in patient_of]:
        raise RampError(f"{options.test_list} names scans that the download lacks: {', '.join(unknown[:8])}.")
    return sorted({patient_of[name] for name in names})


def draw_sources(patients: Sequence[str], structures: Sequence[str], options: Namespace) -> list[Source]:
    """Deal the training patients out to sources, in an order that only the seed decides."""
    each = options.per_structure or [0]
    if len(each) not in (1, len(structures)):
        raise RampError(f"--per-structure takes one number, or one for each of: {', '.join(structures)}.")
    labelled = options.labelled if options.labelled is not None else 0 if options.per_structure else len(patients)
    shares = [("complete", structures, labelled)]
    shares += [(f"only_{name}", [name], each[place % len(each)]) for place, name in enumerate(structures)]
    needed = sum(share for _, _, share in shares)
    if not 0 < needed <= len(patients):
        raise RampError(
            f"This asks for {needed} labelled patients, and {len(patients)} are left beside the test set. "
            "Change --labelled, --per-structure or --test."
        )
    shares.append(("unlabelled", [], len(patients) - needed if options.unlabelled else 0))
    # The second number keeps this order independent of the one that picked the test set.
    order = iter(np.random.default_rng([options.seed, 1]).permutation(sorted(patients)).tolist())
    return [Source(name, kept, [next(order) for _ in range(share)]) for name, kept, share in shares if share]


def slices_of(labels: Path, image: Path) -> NDArray[Any]:
    """A label map with its slices first, in the image's order. ITK refuses the skewed axes of some NIfTI files."""
    if labels.suffix.lower() == ".nrrd":
        return sitk.GetArrayFromImage(sitk.ReadImage(labels))
    return np.asarray(turned_as(labels, image).dataobj).T


def turned_as(labels: Path, image: Path) -> Any:
    """A NIfTI label map, with its axes in the order and direction of the image's."""
    volumes: list[Any] = [nibabel.load(path) for path in (labels, image)]
    turn = nibabel.orientations.ornt_transform(*(nibabel.io_orientation(volume.affine) for volume in volumes))
    return volumes[0].as_reoriented(turn)


def weak_labels(scan: Scan, structures: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Cells of the presence table: yes or no for a picture, and no or a range of slices for a volume."""
    if not isinstance(scan.labels, Path):
        return {name: "yes" if Image.open(scan.labels[name]).convert("L").getbbox() else "no" for name in structures}
    labels = slices_of(scan.labels, scan.image).round()
    slices = {name: np.flatnonzero(np.isin(labels, values).any(axis=(1, 2))) + 1 for name, values in structures.items()}
    return {name: f"{found[0]}..{found[-1]}" if found.size else "no" for name, found in slices.items()}


def lay_out(download: Download, source: Source, folder: Path) -> dict[str, Any]:
    """Copy a source's files to `folder`, and return its settings for `convert`."""
    scans = [scan for scan in download.scans if scan.patient in source.patients]
    for scan in tqdm(scans, f"Collecting {source.name}", delay=1):
        place = folder / source.name / scan.patient / scan.case
        place.mkdir(parents=True)
        files = {f"channel{number}": path for number, path in enumerate(download.unpack(scan.image, place))}
        if isinstance(scan.labels, Path):
            files |= {"labels": scan.labels} if source.structures else {}
        else:
            files |= {name: scan.labels[name] for name in source.structures}
        patterns = {}
        for role, path in files.items():
            name = role + (".nii.gz" if path.suffix.lower() == ".gz" else path.suffix.lower())
            (shutil.move if path.parent == place else shutil.copyfile)(path, place / name)
            patterns[role] = folder / source.name / "{patient}" / "{case}" / name
    settings: dict[str, Any] = {"images": [patterns[f"channel{number}"] for number in range(len(download.channels))]}
    if source.structures:
        # These datasets are labelled in full, so a structure without a voxel is really absent.
        settings["empty"] = "absent"
    if "labels" in patterns:
        return settings | {"labels": patterns["labels"], "map": {n: download.structures[n] for n in source.structures}}
    return settings | {"masks": {name: patterns[name] for name in source.structures}}


def describe(download: Download, sources: Sequence[Source], folder: Path, weak: bool = False) -> dict[str, Any]:
    folder.mkdir()
    settings: dict[str, Any] = {
        "name": download.name,
        "channels": list(download.channels),
        "structures": list(download.structures),
    }
    if download.size:
        settings["size"] = [download.size, download.size]
    if weak:
        settings["presence"] = folder / "presence.csv"
        with (folder / "presence.csv").open("w", newline="", encoding="utf-8") as file:
            table = csv.DictWriter(file, ["case", *download.structures])
            table.writeheader()
            for source in sources:
                hidden = {name: values for name, values in download.structures.items() if name not in source.structures}
                for scan in download.scans:
                    if hidden and scan.patient in source.patients:
                        table.writerow({"case": f"{source.name}_{scan.case}", **weak_labels(scan, hidden)})
    return settings | {"sources": {source.name: lay_out(download, source, folder) for source in sources}}


@contextmanager
def nnunet_folders(folder: Path) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update({variable: str(folder / variable) for variable in NNUNET_FOLDERS})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def add_test_set(converted: Path, dataset: Dataset, channels: int) -> None:
    """`prepare` turns the images as the training ones were turned, and the labels follow by their place in space."""
    ending = dataset.dataset_json()["file_ending"]
    patterns = [converted / "imagesTr" / f"{{case}}_{channel:04d}{ending}" for channel in range(channels)]
    cases = prepare(dataset.name, patterns, converted / "imagesTs").cases
    for record in (converted / "imagesTs").glob("*.json"):  # It leads back to files that are about to be removed.
        record.unlink()
    (converted / "labelsTs").mkdir()
    for case in tqdm(cases, "Writing test labels", delay=1):
        labels, target = (converted / folder / f"{case}{ending}" for folder in ("labelsTr", "labelsTs"))
        if ending == ".nii.gz":
            nibabel.save(turned_as(labels, converted / "imagesTs" / f"{case}_0000{ending}"), target)
        else:
            shutil.copyfile(labels, target)
    for name in ("imagesTs", "labelsTs"):
        (converted / name).rename(dataset.raw / name)


def build(download: Download, options: Namespace) -> None:
    for name in options.structures or ():
        if name not in download.structures:
            (closest,) = get_close_matches(name, download.structures, n=1, cutoff=0)
            raise RampError(
                f"{download.name} has no structure '{name}'. Did you mean '{closest}'? "
                f"It has: {', '.join(download.structures)}."
            )
    structures = list(dict.fromkeys(options.structures or download.structures))
    download = replace(download, structures={name: download.structures[name] for name in structures})
    test = held_out(download.scans, options)
    sources = draw_sources(list({scan.patient for scan in download.scans} - set(test)), structures, options)
    raw_folder = check_destination(options.dataset_id, download.name, overwrite=options.overwrite).raw.parent

    raw_folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".collecting-", dir=raw_folder) as name:
        scratch = Path(name).absolute()
        # The test set goes first, so that a fault in it leaves nothing behind.
        if test:
            test_sources = describe(download, [Source("test", structures, test)], scratch / "test")
            with nnunet_folders(scratch):
                test_set = convert(test_sources, options.dataset_id).dataset.raw
        training_sources = describe(download, sources, scratch / "training", options.weak_labels)
        conversion = convert(training_sources, options.dataset_id, overwrite=options.overwrite)
        if test:
            add_test_set(test_set, conversion.dataset, len(download.channels))
    print(f"{conversion.summary}\n\nWrote {conversion.dataset.raw}, with {len(test)} test patients in imagesTs.")
    print(f"Next: nnunet-ramp train {options.dataset_id}")


def run(find: Callable[[], Download], options: Namespace) -> None:
    try:
        build(find(), options)
    except (RampError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
