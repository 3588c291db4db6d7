from typing import Any

import click

from tico_cli.common import arch_option, guarded, mesh_options, optimize_option, precision_option


@click.command()
@click.argument("file")
@click.option("--graph", is_flag=True, help="Also list every operator, with its source line.")
@click.option("--program", is_flag=True, help="Also list the ttnn calls.")
@precision_option
@arch_option
@optimize_option
@mesh_options
@guarded
def inspect(file: str, graph: bool, program: bool, **options: Any) -> None:
    """Print the signature, operators and sizes of FILE."""
    from tico.jobs.describe import describe_file

    click.echo(describe_file(file, graph=graph))
    if program:
        from tico.jobs.run import program_text

        click.echo(program_text(file, **options))
