"""Commands that train, or set up a training."""

import warnings
from typing import Annotated

import typer

from nnunet_ramp.cli.models import Device, ListsAsInNnUNet

commands = typer.Typer()


@commands.command(cls=ListsAsInNnUNet)
def train(
    dataset: Annotated[str, typer.Argument(metavar="ID", help="The dataset's id or name.")],
    configuration: Annotated[
        str | None,
        typer.Option("-c", "--configuration", help="By default 3d_fullres for volumes, and 2d for pictures."),
    ] = None,
    folds: Annotated[
        list[str] | None, typer.Option("-f", "--fold", help="The folds, such as 0 1 or all. By default each fold.")
    ] = None,
    device: Device = None,
    small: Annotated[bool, typer.Option("--small", help="Narrow the network and the batch for a CPU.")] = False,
    trainer: Annotated[str, typer.Option("-tr", "--trainer", help="One of our trainers.")] = "nnUNetTrainerRAMP",
    plans: Annotated[str, typer.Option("-p", "--plans", help="The name of the plans.")] = "nnUNetPlans",
    restart: Annotated[bool, typer.Option("--restart", help="Move earlier runs aside, and train afresh.")] = False,
    continue_from: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Start each fold from an earlier model: its configuration or its folder."),
    ] = None,
) -> None:
    """Plan and preprocess where needed, train or resume, and write the report."""
    # Importing timm raises it, and users can do nothing about it.
    warnings.filterwarnings("ignore", "`torch.jit.interface` is deprecated", FutureWarning)
    from nnunet_ramp.workflow.train import train

    print(
        train(
            dataset,
            configuration,
            folds or (),
            device=device,
            small=small,
            trainer=trainer,
            plans=plans,
            restart=restart,
            continue_from=continue_from,
        )
    )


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

    from nnunet_ramp.training.configure import configure

    options = [] if plans == "nnUNetPlans" else ["-p", plans]
    for added in configure(dataset, name, base, small, settings or (), plans):
        command = shlex.join(["nnunet-ramp", "train", dataset, "-c", added, *options])
        print(f"Added {added}. Train it with: {command}")
