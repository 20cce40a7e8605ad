"""Commands that take new scans to masks."""

import re
from pathlib import Path
from typing import Annotated

import typer

from nnunet_ramp.cli.data import AnyIntensity, DatasetId, Size, Workers
from nnunet_ramp.cli.models import Checkpoint, Configurations, Device, Folds, ListsAsInNnUNet, Plans, Trainer
from nnunet_ramp.errors import Faults, RampError, some_of

commands = typer.Typer()

Inputs = Annotated[
    list[str],
    typer.Argument(metavar="INPUT...", help="Images, folders of images or DICOM files, or patterns with {case}."),
]
Output = Annotated[Path, typer.Option("-o", "--output", metavar="FOLDER", help="A new or empty folder.")]
Formats = Annotated[
    list[str] | None,
    typer.Option("--format", metavar="NAME", help="rtstruct, seg, nifti, slicer or png. Repeat it for several."),
]
Descriptions = Annotated[
    list[str] | None,
    typer.Option(
        "--series", metavar="TEXT", help="Only DICOM series described so, such as '*venous*'. One per channel."
    ),
]
AnySize = Annotated[bool, typer.Option("--any-size", help="Accept 2D images far from the training size.")]
Orientation = Annotated[
    str | None, typer.Option(metavar="CODE", help="How a stock model's training volumes were stored, such as RAS.")
]


@commands.command(cls=ListsAsInNnUNet)
def predict(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A dataset's id or name, or an exported zip.")],
    inputs: Inputs,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FOLDER", help="A new folder, or an earlier run's.")
    ],
    formats: Formats = None,
    configurations: Configurations = None,
    trainer: Trainer = None,
    plans: Plans = None,
    folds: Folds = None,
    checkpoint: Checkpoint = "checkpoint_final.pth",
    device: Device = None,
    series: Descriptions = None,
    size: Size = None,
    any_size: AnySize = False,
    any_intensity: AnyIntensity = False,
    orientation: Orientation = None,
    part: Annotated[str, typer.Option(metavar="N/COUNT", help="Only this share of the scans, such as 3/10.")] = "1/1",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Predict finished scans again.")] = False,
) -> None:
    """Predict new scans, and write their masks or contours with a page for review."""
    if (numbers := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", part)) is None:
        raise RampError(f"--part is '{part}'. Write the part and the number of parts, such as 3/10.")
    from nnunet_ramp.prediction.predict import predict

    predictions = predict(
        model,
        inputs,
        output,
        configurations or (),
        formats=formats or (),
        trainer=trainer,
        plans=plans,
        folds=folds or (),
        checkpoint=checkpoint,
        device=device,
        series=series or (),
        size=size,
        any_size=any_size,
        any_intensity=any_intensity,
        orientation=orientation,
        part=(int(numbers[1]), int(numbers[2])),
        overwrite=overwrite,
    )
    print(predictions)
    Faults(predictions.failures).raise_any("These have no masks. Once they are mended, the same command adds them.")


@commands.command()
def prepare(
    dataset: DatasetId,
    inputs: Inputs,
    output: Output,
    series: Descriptions = None,
    size: Size = None,
    any_size: AnySize = False,
    any_intensity: AnyIntensity = False,
    orientation: Orientation = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace scans that were prepared earlier.")] = False,
    workers: Workers = None,
) -> None:
    """Write new scans as a folder for nnUNetv2_predict, read as the training scans were."""
    from nnunet_ramp.prediction.prepare import prepare

    prepared = prepare(
        dataset,
        inputs,
        output,
        series=series or (),
        size=size,
        any_size=any_size,
        any_intensity=any_intensity,
        orientation=orientation,
        overwrite=overwrite,
        workers=workers,
    )
    print(prepared)


@commands.command()
def restore(
    scans: Annotated[Path, typer.Argument(metavar="SCANS", help="The folder that `prepare` wrote.")],
    predictions: Annotated[Path, typer.Argument(metavar="PREDICTIONS", help="Its predictions.")],
    output: Output,
    formats: Formats = None,
) -> None:
    """Put the masks of nnUNetv2_predict back on the original scans."""
    from nnunet_ramp.prediction.restore import restore

    written = restore(scans, predictions, output, formats=formats or ())
    print(f"Wrote {some_of(path.name for path in written)} to {output}.")
