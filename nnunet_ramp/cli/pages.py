"""Commands that show data and results."""

import typer

commands = typer.Typer()
