import os

import click

from tico.files import refuse_overwriting
from tico_cli.common import CHECK_FAILED, error_bound_options, fail, guarded, subject_options


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="FILE", help="A .circle file, or a .tflite for LiteRT.")
@subject_options
@click.option("--verify/--no-verify", default=True, help="Compare the written file with PyTorch, on cpu.")
@click.option("--golden", metavar="FILE", help="Also save the inputs and PyTorch's outputs, for `verify`.")
@error_bound_options
@click.option("--disable", multiple=True, metavar="NAME", help="Switch a pass or a rewrite off.")
@click.option("--trace-passes", is_flag=True, help="Print what each pass changes.")
@guarded
def export(
    model: str,
    output: str,
    inputs: tuple[str, ...],
    weights: str | None,
    dtype: str | None,
    verify: bool,
    golden: str | None,
    max_error: float | None,
    rel_l2: float | None,
    disable: tuple[str, ...],
    trace_passes: bool,
) -> None:
    """Write MODEL as a Circle file.

    MODEL is model.py, model.py:NAME, model.pt2, hf:ORG/NAME or a Hugging Face folder.
    Exporting a .py runs it, and opening a .pt2 can run code from it.
    """
    from tico.jobs.describe import size_text
    from tico.jobs.export import Mismatch, exported, save, source_files
    from tico.loading.subject import load_subject
    from tico.terminal import progress
    from tico.verification.compare import Tolerance

    targets = [output] if golden is None else [output, golden]
    for target in targets:
        refuse_overwriting(target, source_files(model, weights))
    tolerance = Tolerance(max_error, rel_l2)
    try:
        with progress(f"Loading {model}"):
            subject = load_subject(model, inputs, weights, dtype)
            converted = exported(subject, disable, trace_passes)
            report = save(converted, subject, output, verify, golden, tolerance)
    except Mismatch as mismatch:
        click.echo(mismatch.report)
        fail(f"The export does not match PyTorch, so {output} was not written. --no-verify writes it.", CHECK_FAILED)
    click.echo(report or "Not compared with PyTorch" + (": the .pt2 has no example inputs" if verify else ""))
    for target in targets:
        click.echo(f"Wrote {target} ({size_text(os.path.getsize(target))})")
