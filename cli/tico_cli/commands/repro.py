from typing import Any

import click

from tico.devices.registry import DEVICES
from tico_cli.common import arch_option, device_id_option, guarded, optimize_option, precision_option


@click.command()
@click.argument("file")
@click.option("-o", "--output", "folder", default="repro", show_default=True, metavar="DIR", help="Where to write.")
@click.option("-i", "--input", "inputs", multiple=True, metavar="[NAME=]INPUT", help="Input files.  [default: zeros]")
@click.option(
    "--device",
    type=click.Choice(["auto", *(name for name, device in DEVICES.items() if device.runs_programs)]),
    default="auto",
    help="mock finds refused calls; simulator and ttnn also find wrong results.  "
    "[default: a card, else the mock, else the emulator]",
)
@click.option("--with-weights", is_flag=True, help="Put the model's own numbers in, in place of random ones.")
@click.option("--force", is_flag=True, help="Overwrite earlier files of the same names.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Take a call that lasts longer for a hang.")
@precision_option
@arch_option
@optimize_option
@device_id_option
@guarded
def repro(file: str, **options: Any) -> None:
    """Write a ticket and a standalone pytest for each host fallback, refused call and wrong result in FILE."""
    from tico.jobs.repro import repro_file
    from tico.support.terminal import progress

    with progress(f"Lowering {file}"):
        lines = repro_file(file, **options)
    click.echo("\n".join(lines))
