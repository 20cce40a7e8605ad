"""The demo, from a user's files to contours for a DICOM patient."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import fmean

from nnunet_ramp.demo.commands import Commands
from nnunet_ramp.demo.phantom import STRUCTURES, write_phantoms
from nnunet_ramp.demo.picture import draw_comparison
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.folders import read_json

STOCK_TRAINERS = {
    1: "nnUNetTrainer_1epoch",
    5: "nnUNetTrainer_5epochs",
    10: "nnUNetTrainer_10epochs",
    20: "nnUNetTrainer_20epochs",
}
"""Stock nnU-Net takes its length from the trainer's name."""
STOCK_STEPS = 250
SCANS_PER_HOSPITAL, NEW_SCANS = 15, 20
METHODS = {"stock": "stock nnU-Net", "ramp": "nnunet-ramp"}


@dataclass(frozen=True, repr=False)
class Demo:
    """What `run_demo` left. Printing it gives the scores and the paths."""

    folder: Path
    dice: dict[str, dict[str, float]]
    """On the new scans, by method and structure."""
    picture: Path
    report: Path
    contours: Path
    """The RTSTRUCT of the synthetic patient."""

    def __repr__(self) -> str:
        return f"<Demo {self.folder.name}: Dice {fmean(self.dice[METHODS['ramp']].values()):.3f}>"

    def __str__(self) -> str:
        rows = [["", *STRUCTURES, "mean"]]
        for method, scores in self.dice.items():
            rows.append([method, *(f"{value:.3f}" for value in (*scores.values(), fmean(scores.values())))])
        table = ["  " + row[0].ljust(14) + "".join(cell.rjust(8) for cell in row[1:]) for row in rows]
        title = f"Dice on {NEW_SCANS} new scans (1 is perfect), with the same network and steps:"
        return "\n".join(
            [title, *table, "", f"Picture:  {self.picture}", f"Report:   {self.report}", f"Contours: {self.contours}"]
        )


def run_demo(folder: Path | str = "demo", *, epochs: int = 5) -> Demo:
    """Train stock nnU-Net and ours on synthetic scans with one structure outlined in each, and compare them.

    It ends by writing contours for a synthetic DICOM patient. Each call works in a new `run-N` inside `folder`, so it
    replaces nothing. It uses a GPU if there is one.
    """
    if epochs not in STOCK_TRAINERS:
        choices = ", ".join(map(str, STOCK_TRAINERS))
        raise RampError(f"Stock nnU-Net has no trainer for {epochs} epochs. Choose one of {choices}.")
    work = new_run(Path(folder).absolute())
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    trainers = {"stock": STOCK_TRAINERS[epochs], "ramp": "nnUNetTrainerRAMP"}
    commands = Commands(work)

    print(f"Working in {work}, on the {'GPU' if device == 'cuda' else 'CPU'}. Each command's output is in logs/.")
    print(f"\n1. Three hospitals have {SCANS_PER_HOSPITAL} scans each, and each outlined one of three shapes.")
    write_phantoms(work / "data", SCANS_PER_HOSPITAL, NEW_SCANS)
    commands.run("nnunet-ramp convert data/sources.toml -d 1")
    commands.run("nnUNetv2_plan_and_preprocess -d 1 -c 2d -npfp 1 -np 1")
    commands.run(f"nnunet-ramp configure 1 small --from 2d --small epochs={epochs} steps_per_epoch={STOCK_STEPS}")

    print(f"\n2. Train the same small network twice, for {epochs * STOCK_STEPS} steps. This takes a few minutes.")
    training = (f"nnUNetv2_train 1 small 0 -tr {trainer} -device {device}" for trainer in trainers.values())
    commands.run(*training, nnUNet_n_proc_DA="0")

    print("\n3. Predict new scans, and score all three shapes in them.")
    predict = f"nnunet-ramp predict 1 data/new_scans -c small -device {device}"
    commands.run(*(f"{predict} -tr {trainer} -o predictions/{key}" for key, trainer in trainers.items()))
    evaluate = "nnunet-ramp evaluate 1 predictions/{0} --references data/new_truth -o scores/{0}.json"
    commands.run(*map(evaluate.format, METHODS), "nnunet-ramp report 1 -o report.html")

    print("\n4. Write contours for a new patient, from the DICOM files of a raw export.")
    commands.run(f"nnunet-ramp predict 1 data/dicom_export -o contours -device {device}")
    (contours,) = (work / "contours").glob("*.rtstruct.dcm")

    dice = {}
    for key, method in METHODS.items():
        means = read_json(work / "scores" / f"{key}.json")["mean"]
        dice[method] = {name: means[str(value)]["Dice"] for value, name in enumerate(STRUCTURES, start=1)}
    rows = {"truth": work / "data" / "new_truth"} | {name: work / "predictions" / key for key, name in METHODS.items()}
    draw_comparison(work / "data" / "new_scans", rows, work / "comparison.png")
    return Demo(work, dice, work / "comparison.png", work / "report.html", contours)


def new_run(folder: Path) -> Path:
    if folder.exists() and not folder.is_dir():
        raise RampError(f"{folder} is a file. Name a folder for the demo to work in.")
    folder.mkdir(parents=True, exist_ok=True)
    numbers = count(1)
    while True:
        try:
            (work := folder / f"run-{next(numbers)}").mkdir()
        except FileExistsError:
            continue
        return work
