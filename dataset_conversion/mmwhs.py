"""CT or MR from the Multi-Modality Whole Heart Segmentation challenge (Zhuang et al. 2019)."""

from pathlib import Path

from experiment import Download, command_line, paired, run

STRUCTURES = {
    "myocardium": [205],
    "left_atrium": [420],
    "left_ventricle": [500],
    "right_atrium": [550],
    "right_ventricle": [600],
    "ascending_aorta": [820],
    "pulmonary_artery": [850],
}


def find(folder: Path, modality: str) -> Download:
    case = rf"(?P<case>{modality}_train_\d+)"
    example = f"{modality}_train/{modality}_train_1001_image.nii.gz"
    scans = paired(folder, case + r"_image\.nii(\.gz)?", case + r"_label\.nii(\.gz)?", example)
    return Download(f"MMWHS_{modality.upper()}", [modality.upper()], STRUCTURES, scans)


def main(arguments: list[str] | None = None) -> None:
    parser = command_line(__doc__)
    parser.add_argument("modality", type=str.lower, choices=("ct", "mr"))
    parser.add_argument("folder", type=Path, help="holds ct_train or mr_train")
    options = parser.parse_args(arguments)
    run(lambda: find(options.folder, options.modality), options)


if __name__ == "__main__":
    main()
