from typing import Any

import click

from tico_cli.common import CHECK_FAILED, arch_option, fail, guarded, optimize_option, precision_option


@click.command()
@click.argument("file")
@click.option("-o", "--output", "folder", required=True, metavar="DIR", help="The folder for the two files.")
@click.option(
    "-i", "--input", "inputs", multiple=True, metavar="[NAME=]INPUT", help="Input files, to fix dynamic dimensions."
)
@click.option("--ttnn-version", metavar="VERSION", help="Write the calls of a simulator's older ttnn.")
@click.option("--force", is_flag=True, help="Overwrite an earlier script.")
@precision_option
@arch_option
@optimize_option
@guarded
def emit(file: str, **options: Any) -> None:
    """Write FILE as a Python script that needs only ttnn, torch and its weights file."""
    from tico.jobs.emit import NeedsHost, emit_file

    try:
        click.echo(emit_file(file, **options))
    except NeedsHost as error:
        fail(error, CHECK_FAILED)
