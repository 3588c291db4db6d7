import json
from contextlib import nullcontext
from typing import Any

import click

from tico.support.files import refuse_overwriting
from tico_cli.common import (
    CHECK_FAILED,
    arch_option,
    fail,
    fallback_option,
    guarded,
    html_option,
    mesh_options,
    optimize_option,
    precision_option,
    timeout_option,
)


@click.command()
@click.argument("file")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--compile", "compiles", is_flag=True, help="Also build every kernel. It needs Tenstorrent's SFPI.")
@html_option
@precision_option
@arch_option
@optimize_option
@mesh_options
@fallback_option
@timeout_option
@guarded
def check(file: str, as_json: bool, compiles: bool, html: str | None, **options: Any) -> None:
    """Run FILE on ttnn's mock chip, and report what runs where."""
    from tico.jobs.describe import estimate_lines, report_text
    from tico.jobs.run import CheckFailed, check_file, compiler_line, real_compiler
    from tico.jobs.verify import check_with_page
    from tico.support.terminal import progress

    if html is not None:
        refuse_overwriting(html, [file])
    try:
        with progress("Running on the mock"), real_compiler(options) if compiles else nullcontext():
            report = check_file(file, **options) if html is None else check_with_page(file, html, **options)
    except CheckFailed as error:
        fail(error, CHECK_FAILED)
    if as_json:
        click.echo(json.dumps(report, indent=2))
        click.echo(compiler_line(compiles), err=True)
    else:
        click.echo("\n".join([report_text(report), compiler_line(compiles), *estimate_lines(report)]))
    if html is not None:
        click.echo(f"Wrote {html}", err=True)
