from typing import Any

import click

from tico.devices.registry import DEVICES
from tico_cli.common import (
    arch_option,
    device_id_option,
    fallback_option,
    guarded,
    mesh_options,
    optimize_option,
    precision_option,
    timeout_option,
    trace_option,
)


@click.command()
@click.argument("file")
@click.argument("inputs", nargs=-1, metavar="[[NAME=]INPUT]...")
@click.option("-i", "--input", "more", multiple=True, metavar="[NAME=]INPUT", help="The same as an INPUT argument.")
@click.option("-o", "--output", metavar="FILE", help="Save the outputs as .npy, .npz or .safetensors.")
@click.option(
    "--device",
    type=click.Choice(["auto", *DEVICES]),
    default="auto",
    show_default=True,
)
@click.option(
    "--bench",
    "bench_runs",
    type=click.IntRange(min=1),
    metavar="N",
    help="Then warm up and time N runs. Without INPUT, the inputs are made up.",
)
@trace_option
@precision_option
@arch_option
@optimize_option
@device_id_option
@mesh_options
@fallback_option
@timeout_option
@guarded
def run(file: str, inputs: tuple[str, ...], more: tuple[str, ...], output: str | None, **options: Any) -> None:
    """Run FILE on inputs from .npy, .npz or safetensors files."""
    from tico.jobs.run import run_file

    click.echo("\n".join(run_file(file, [*inputs, *more], output, **options)))
