"""Commands that make datasets and prediction inputs."""

import typer

commands = typer.Typer()
