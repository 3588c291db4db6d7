import click

from tico_cli.common import device_id_option, guarded


@click.command()
@device_id_option
@guarded
def doctor(device_id: int | None) -> None:
    """Say what is installed, which devices work, and how to get the rest."""
    from tico.jobs.doctor import diagnosis
    from tico.support.terminal import progress

    with progress("Trying the devices"):
        text = diagnosis(device_id)
    click.echo(text)
