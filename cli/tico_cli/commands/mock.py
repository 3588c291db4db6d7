import sys

import click

from tico_cli.common import arch_option, guarded


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@arch_option
@guarded
def mock(command: tuple[str, ...], arch: str | None) -> None:
    """Run COMMAND with ttnn on its mock chip, and exit with its status.

    This is for the scripts of `emit` and the tests of `repro`: tt-export mock python ttnn_model.py
    """
    from tico.devices.ttnn.chips.mock import run_on_mock

    sys.exit(run_on_mock(command, arch))
