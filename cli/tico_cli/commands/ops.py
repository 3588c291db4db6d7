import click

from tico_cli.common import guarded


@click.command()
@guarded
def ops() -> None:
    """List the operators that are supported, and where they run."""
    from tico.jobs.operators import operators_page

    click.echo(operators_page())
