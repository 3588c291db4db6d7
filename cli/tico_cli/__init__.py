"""The `tt-export` command. Each command imports what it needs when it runs, so that `--help` stays quick."""

import click

from tico import __version__
from tico_cli.check import check
from tico_cli.doctor import doctor
from tico_cli.emit import emit
from tico_cli.export import export
from tico_cli.generate import generate
from tico_cli.inspect import inspect
from tico_cli.mock import mock
from tico_cli.ops import ops
from tico_cli.repro import repro
from tico_cli.run import run
from tico_cli.verify import verify


class _ExportByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args[:1] == ["--debug"] and args[1:]:
            args = [*args[1:], "--debug"]
        if args and args[0] not in (*self.commands, "--help", "-h", "--version"):
            args = ["export", *args]
        return super().parse_args(ctx, args)


@click.group(
    cls=_ExportByDefault,
    commands=[export, run, generate, verify, check, inspect, repro, emit, mock, ops, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="tt-export")
def main() -> None:
    """Export PyTorch models to Circle files, and run them on Tenstorrent hardware through ttnn.

    \b
    tt-export MODEL -o model.circle    is short for `tt-export export`.
    MODEL is model.py, model.py:NAME, model.pt2, hf:ORG/NAME or a Hugging Face folder.

    Exit status: 0 done, 1 a check failed, 2 bad input or usage.
    """
