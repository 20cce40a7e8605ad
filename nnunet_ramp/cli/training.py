"""Commands that set up training."""

from typing import Annotated

import typer

commands = typer.Typer()


@commands.command()
def configure(
    dataset: Annotated[str, typer.Argument(metavar="ID", help="The dataset's id or name.")],
    name: Annotated[str, typer.Argument(help="The name of the new configuration.")],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as epochs=10 vicinal.alpha=1 teacher=off")
    ] = None,
    base: Annotated[str, typer.Option("--from", help="The configuration to start from.")] = "2d",
    small: Annotated[bool, typer.Option("--small", help="Narrow the network and the batch for a CPU.")] = False,
    plans: Annotated[str, typer.Option("-p", "--plans", help="The name of the plans.")] = "nnUNetPlans",
) -> None:
    """Add a plans configuration with its own length and recipe."""
    import shlex

    from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
    from nnunet_ramp.training.configure import configure

    options = [] if plans == "nnUNetPlans" else ["-p", plans]
    for added in configure(dataset, name, base, small, settings or (), plans):
        opened = OpenDataset.find(dataset)
        fold = "all" if opened.stored_table and not opened.splits else "0"  # Without a table, nnU-Net makes folds.
        command = shlex.join(["nnUNetv2_train", dataset, added, fold, "-tr", "nnUNetTrainerRAMP", *options])
        print(f"Added {added}. Train it with: {command}")
