import click

from tico_cli.common import guarded


@click.command()
@guarded
def doctor() -> None:
    """Say what is installed, which devices work, and how to get the rest."""
    from tico.jobs.doctor import diagnosis
    from tico.support.terminal import progress

    with progress("Trying the devices"):
        text = diagnosis()
    click.echo(text)
