"""Commands that set up training."""

import typer

commands = typer.Typer()
