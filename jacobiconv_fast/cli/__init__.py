"""The `jacobiconv` command. PyTorch is imported only when a command runs, so help is fast."""

from typing import Annotated

import typer

from jacobiconv_fast import __version__
from jacobiconv_fast.cli import doctor, predict, spectrum, train, tune
from jacobiconv_fast.cli.options import create_command
from jacobiconv_fast.cli.output import configure_streams

app = typer.Typer(
    help="Train, tune and inspect fused polynomial graph filters.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode="markdown",
    pretty_exceptions_enable=False,
)
for _function in (train.train, predict.predict, tune.tune, spectrum.spectrum, doctor.doctor):
    app.command()(create_command(_function))


@app.callback(invoke_without_command=True)
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"jacobiconv {__version__}")
        raise typer.Exit


def main() -> None:
    configure_streams()
    app(prog_name="jacobiconv")
