import sys
from typing import Any

import click

from tico.support.files import refuse_overwriting, require_writable
from tico_cli.common import (
    CHECK_FAILED,
    COMPUTING_DEVICES,
    arch_option,
    device_id_option,
    error_bound_options,
    fallback_option,
    guarded,
    html_option,
    mesh_options,
    optimize_option,
    precision_option,
    subject_options,
    timeout_option,
    trace_option,
)


@click.command()
@click.argument("file")
@click.option("--golden", metavar="FILE", help="Inputs and outputs that `tt-export export --golden` saved.")
@click.option("--against", metavar="MODEL", help="The model's source, named as for an export. It is run.")
@subject_options
@click.option("--device", type=click.Choice(COMPUTING_DEVICES), default="cpu", show_default=True)
@precision_option
@arch_option
@optimize_option
@mesh_options
@trace_option
@device_id_option
@fallback_option
@timeout_option
@error_bound_options
@click.option("--min-pcc", type=float, help="Bound on the correlation.  [default: by precision]")
@click.option("--layers", is_flag=True, help="Also list the error of every intermediate value and real kernel.")
@html_option
@guarded
def verify(
    file: str,
    golden: str | None,
    against: str | None,
    inputs: tuple[str, ...],
    weights: str | None,
    dtype: str | None,
    max_error: float | None,
    rel_l2: float | None,
    min_pcc: float | None,
    layers: bool,
    html: str | None,
    **options: Any,
) -> None:
    """Compare FILE with PyTorch, and name the first operator to go wrong."""
    if (golden is None) == (against is None):
        raise click.UsageError("Give one of --golden FILE and --against MODEL.")
    if against is None and (inputs or weights or dtype):
        raise click.UsageError("--input, --weights and --dtype go with --against. A golden file has its own inputs.")
    from tico.support.terminal import progress

    with progress("Loading"):
        from tico.comparison.compare import Tolerance
        from tico.jobs.exporting.export import source_files
        from tico.jobs.verify import subject_for, verify_file

        tolerance = Tolerance(max_error, rel_l2, min_pcc)
        if html is not None:
            refuse_overwriting(html, [file, golden, *source_files(against or "", weights)])
            require_writable(html)
        reference = str(golden) if against is None else subject_for(file, against, inputs, weights, dtype)
        report = verify_file(file, reference, tolerance, layers, html, **options)
    click.echo(report.text(layers))
    if html is not None:
        click.echo(f"Wrote {html}", err=True)
    if not report.passed:
        sys.exit(CHECK_FAILED)
