"""Any task of the Medical Segmentation Decathlon (Antonelli et al. 2022)."""

import json
import re
from pathlib import Path
from typing import Any

import nibabel
from experiment import Download, command_line, paired, run

from nnunet_ramp import RampError

FILE = r"(?P<case>[^/]+)\.nii(\.gz)?"


def find(folder: Path) -> Download:
    scans = paired(folder, f"imagesTr/{FILE}", f"labelsTr/{FILE}", "imagesTr/<case>.nii.gz")
    task = scans[0].image.parents[1]
    if any(scan.image.parents[1] != task for scan in scans):
        raise RampError(f"{folder} holds several tasks. Name one of them, such as {task}.")
    try:
        description = json.loads((task / "dataset.json").read_bytes())
    except (OSError, ValueError) as error:
        raise RampError(f"Cannot read {task / 'dataset.json'}: {error}") from None
    if not {"modality", "labels"} <= description.keys():
        raise RampError(f"{task} has no Decathlon dataset.json. For an nnU-Net dataset, use `nnunet-ramp annotate`.")
    channels = [name for _, name in sorted(description["modality"].items(), key=lambda item: int(item[0]))]
    labels = sorted((int(value), plain(name).lower()) for value, name in description["labels"].items())
    structures = {name: [value] for value, name in labels if value}
    return Download(plain(re.sub(r"^Task\d+_", "", task.resolve().name)), channels, structures, scans, unpack)


def plain(name: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", name))


def unpack(image: Path, folder: Path) -> list[Path]:
    """The brain and prostate tasks stack their channels along a fourth axis."""
    stack: Any = nibabel.load(image)
    if stack.ndim < 4:
        return [image]
    files = [folder / f"{channel}.nii" for channel in range(stack.shape[3])]
    for channel, file in zip(nibabel.four_to_three(stack), files, strict=True):
        nibabel.save(channel, file)
    return files


def main(arguments: list[str] | None = None) -> None:
    parser = command_line(__doc__)
    parser.add_argument("folder", type=Path, help="a task's folder, such as Task04_Hippocampus")
    options = parser.parse_args(arguments)
    run(lambda: find(options.folder), options)


if __name__ == "__main__":
    main()
