"""Late gadolinium-enhanced MR from the 2018 Atrial Segmentation Challenge (Xiong et al. 2021)."""

from pathlib import Path

from experiment import Download, command_line, paired, run

# The literature splits the 100 training scans. The challenge's own test scans come in the same archive.
CASE = r"(?<!/testing set/)(?P<case>[^/]+)"


def find(folder: Path) -> Download:
    scans = paired(folder, CASE + r"/lgemri\.nrrd", CASE + r"/laendo\.nrrd", "Training Set/<case>/lgemri.nrrd")
    return Download("Atrium", ["MR"], {"left_atrium": [255]}, scans)


def main(arguments: list[str] | None = None) -> None:
    parser = command_line(__doc__)
    parser.add_argument("folder", type=Path, help="holds one folder per scan, with lgemri.nrrd and laendo.nrrd")
    options = parser.parse_args(arguments)
    run(lambda: find(options.folder), options)


if __name__ == "__main__":
    main()
