"""Commands that show data and results."""

from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()

DatasetName = Annotated[str, typer.Argument(metavar="ID", help="The dataset's id or name.")]


@commands.command()
def inspect(
    dataset: DatasetName,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="The page. Default: inspection.html in the raw dataset.")
    ] = None,
    case: Annotated[list[str] | None, typer.Option(help="Show this case. Repeat it for several.")] = None,
) -> None:
    """Show which source annotates what, problems, overlays and mixed training samples."""
    from nnunet_ramp.report.dataset.inspect import inspect

    print(inspect(dataset, output, cases=case or ()))


@commands.command()
def report(
    dataset: DatasetName,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="The page. Default: report.html in the dataset's results.")
    ] = None,
    configuration: Annotated[str | None, typer.Option("-c", help="Only models of this configuration.")] = None,
    trainer: Annotated[str | None, typer.Option("-tr", help="Only models of this trainer.")] = None,
    plans: Annotated[str | None, typer.Option("-p", help="Only models of these plans.")] = None,
    examples: Annotated[int, typer.Option(help="How many worst and how many best cases to show per model.")] = 3,
) -> None:
    """Write one offline HTML page on the dataset's trained models."""
    from nnunet_ramp.report.models.page import write_report

    print(write_report(dataset, output, configuration=configuration, trainer=trainer, plans=plans, examples=examples))


@commands.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="Each run gets a new folder inside this one.")] = Path("demo"),
    epochs: Annotated[int, typer.Option(help="Epochs of 250 steps for each model: 1, 5, 10 or 20.")] = 5,
) -> None:
    """Train stock nnU-Net and ours on synthetic, partly labelled scans, and compare them."""
    from nnunet_ramp.demo.run import run_demo

    print(f"\n{run_demo(folder, epochs=epochs)}")
