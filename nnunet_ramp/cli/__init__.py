"""The `nnunet-ramp` executable. Commands import their work when called, so that `--help` is instant."""

import sys
from typing import Annotated

import typer

from nnunet_ramp import __version__
from nnunet_ramp.cli import data, labelling, models, predicting, reports, training
from nnunet_ramp.errors import RampError

app = typer.Typer(
    help="Train one nnU-Net from scans that were each labelled for only some structures, or not at all.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (data, training, predicting, models, labelling, reports):
    app.add_typer(group.commands)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"nnunet-ramp {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app()
    except (RampError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
