"""Commands that score, choose, apply and ship models."""

import typer

commands = typer.Typer()
