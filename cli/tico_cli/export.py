import os

import click

from tico.files import refuse_overwriting
from tico_cli.common import CHECK_FAILED, fail, guarded


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="FILE", help="A .circle file, or a .tflite for LiteRT.")
@click.option(
    "--input", "inputs", multiple=True, metavar="NAME=SHAPE:DTYPE", help="An example input, as x=1x3x224x224:float32."
)
@click.option("--weights", metavar="FILE", help="A safetensors or state-dict file to load first.")
@click.option("--dtype", help="float32, bfloat16 or float16.  [default: the model's own]")
@click.option("--verify/--no-verify", default=True, help="Compare the written file with PyTorch, on cpu.")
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
    disable: tuple[str, ...],
    trace_passes: bool,
) -> None:
    """Write MODEL as a Circle file.

    MODEL is model.py, model.py:NAME, model.pt2, hf:ORG/NAME or a Hugging Face folder.
    Exporting a .py runs it, and opening a .pt2 can run code from it.
    """
    from tico.jobs.describe import size_text
    from tico.jobs.export import Mismatch, exported, save_verified
    from tico.loading.subject import load_subject

    refuse_overwriting(output, [model, model.rpartition(":")[0], weights])
    subject = load_subject(model, inputs, weights, dtype)
    converted = exported(subject, disable, trace_passes)
    if verify and subject.can_run:
        try:
            click.echo(save_verified(converted, subject, output))
        except Mismatch as mismatch:
            click.echo(mismatch.report)
            fail(
                f"The export does not match PyTorch, so {output} was not written. --no-verify writes it.", CHECK_FAILED
            )
    else:
        converted.save(output)
        click.echo("Not compared with PyTorch" + (": the .pt2 has no example inputs" if verify else ""))
    click.echo(f"Wrote {output} ({size_text(os.path.getsize(output))})")
