"""The command that says what to outline next."""

from pathlib import Path
from typing import Annotated

import typer

from nnunet_ramp.cli.models import (
    Checkpoint,
    Configurations,
    DatasetName,
    Device,
    Folds,
    ListsAsInNnUNet,
    Plans,
    Trainer,
)
from nnunet_ramp.cli.predicting import Formats

commands = typer.Typer()


@commands.command(cls=ListsAsInNnUNet)
def suggest(
    dataset: DatasetName,
    count: Annotated[int, typer.Option("-n", metavar="COUNT", help="How many pairs of case and structure.")] = 10,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="FILE.csv", help="Save the list.")] = None,
    structures: Annotated[list[str] | None, typer.Option("--structure", metavar="NAME", help="Only these.")] = None,
    sources: Annotated[list[str] | None, typer.Option("--source", metavar="NAME", help="Only cases of these.")] = None,
    drafts: Annotated[
        bool, typer.Option("--drafts", help="Write the model's drafts, beside the sources file. --format implies it.")
    ] = False,
    formats: Formats = None,
    configurations: Configurations = None,
    trainer: Trainer = None,
    plans: Plans = None,
    folds: Folds = None,
    checkpoint: Checkpoint = "checkpoint_final.pth",
    device: Device = None,
) -> None:
    """Say what to outline next, and write the model's drafts to correct."""
    from nnunet_ramp.labelling.suggest import suggest

    suggestions = suggest(
        dataset,
        count,
        output=output,
        structures=structures or (),
        sources=sources or (),
        drafts=drafts,
        formats=formats or (),
        configurations=configurations or (),
        trainer=trainer,
        plans=plans,
        folds=folds or (),
        checkpoint=checkpoint,
        device=device,
    )
    print(suggestions)
