import json
from typing import Any

import click

from tico_cli.common import CHECK_FAILED, arch_option, fail, fallback_option, guarded, precision_option, timeout_option


@click.command()
@click.argument("file")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@precision_option
@arch_option
@fallback_option
@timeout_option
@guarded
def check(file: str, as_json: bool, **options: Any) -> None:
    """Run FILE on ttnn's mock chip, and report what runs where."""
    from tico.jobs.describe import report_text
    from tico.jobs.run import CheckFailed, check_file

    try:
        report = check_file(file, **options)
    except CheckFailed as error:
        fail(error, CHECK_FAILED)
    click.echo(json.dumps(report, indent=2) if as_json else report_text(report))
