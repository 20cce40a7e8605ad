"""Cine MR from the Automated Cardiac Diagnosis Challenge (Bernard et al. 2018): two labelled frames per patient."""

from dataclasses import replace
from pathlib import Path

from experiment import Download, command_line, paired, run

STRUCTURES = {"right_ventricle": [1], "myocardium": [2], "left_ventricle": [3]}
# The challenge's own test patients come in the same archive, and must never be trained on.
FRAME = r"(?<!/testing/)patient\d+/(?P<case>patient\d+_frame\d+)"


def find(folder: Path) -> Download:
    example = "training/patient001/patient001_frame01.nii.gz"
    frames = paired(folder, FRAME + r"\.nii(\.gz)?", FRAME + r"_gt\.nii(\.gz)?", example)
    return Download("ACDC", ["MR"], STRUCTURES, [replace(scan, patient=scan.image.parent.name) for scan in frames])


def main(arguments: list[str] | None = None) -> None:
    parser = command_line(__doc__)
    parser.add_argument("folder", type=Path, help="holds training/patient001 and the rest")
    options = parser.parse_args(arguments)
    run(lambda: find(options.folder), options)


if __name__ == "__main__":
    main()
