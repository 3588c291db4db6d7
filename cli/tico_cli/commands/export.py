import os

import click

from tico.program.precision import Precision
from tico.support.files import refuse_overwriting, require_writable
from tico.tasks.registry import TASKS
from tico_cli.common import CHECK_FAILED, error_bound_options, fail, guarded, parse_precision, subject_options


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="FILE", help="A .circle file, or a .tflite for LiteRT.")
@subject_options
@click.option(
    "--task",
    type=click.Choice(["forward", *TASKS]),
    default="forward",
    show_default=True,
    help="Any but `forward` makes a file that takes texts, images or sound, for `tt-export predict`.",
)
@click.option("--cache-size", type=int, metavar="TOKENS", help="For --task generate: the cache after tico.load.")
@click.option("--dynamic", multiple=True, metavar="NAME:DIMS", help="Let dimensions vary, as input_ids:0,1.")
@click.option(
    "--verify/--no-verify", default=True, help="Compare the written file with PyTorch, on cpu and the emulator."
)
@click.option("--golden", metavar="FILE", help="Also save the inputs and PyTorch's outputs, for `verify`.")
@error_bound_options
@click.option(
    "--precision",
    multiple=True,
    metavar="[MODULE=]FORMAT",
    callback=parse_precision,
    help="Store fp32, bf16, bfp8, fast or bfp4 for the ttnn devices. `auto` chooses one for each weight.",
)
@click.option("--quantize", type=click.Choice(["int8", "int4"]), help="Store the weights so, and say what it costs.")
@click.option("--group-size", type=int, help="Weights that share a scale, or 0 for a channel.  [default: 32]")
@click.option("--min-pcc", type=float, help="The correlation that --precision auto keeps.  [default: 0.99]")
@click.option(
    "--calibration",
    multiple=True,
    metavar="FILE",
    help="One call's inputs for --precision auto or --quantize.  [default: the example]",
)
@click.option("--disable", multiple=True, metavar="NAME", help="Switch a pass or a rewrite off.")
@click.option("--trace-passes", is_flag=True, help="Print what each pass changes.")
@guarded
def export(
    model: str,
    output: str,
    inputs: tuple[str, ...],
    weights: str | None,
    dtype: str | None,
    task: str,
    cache_size: int | None,
    dynamic: tuple[str, ...],
    verify: bool,
    golden: str | None,
    max_error: float | None,
    rel_l2: float | None,
    precision: Precision,
    quantize: str | None,
    group_size: int | None,
    min_pcc: float | None,
    calibration: tuple[str, ...],
    disable: tuple[str, ...],
    trace_passes: bool,
) -> None:
    """Write MODEL as a Circle file.

    MODEL is model.py, model.py:NAME, model.pt2, hf:ORG/NAME or a Hugging Face folder.
    Exporting a .py runs it, and opening a .pt2 can run code from it.
    """
    from tico.calibration.search import BoundMissed
    from tico.comparison.compare import Tolerance
    from tico.jobs.describe import size_text
    from tico.jobs.exporting.export import Mismatch, exported, save, source_files
    from tico.jobs.exporting.generation import exported_for_generation, save_for_generation
    from tico.jobs.exporting.precision import store_precision, try_precision
    from tico.jobs.exporting.quantize import float_target, save_quantized
    from tico.jobs.exporting.tasks import exported_for_task, load_recipe, save_for_task, task_advice
    from tico.loading.dynamic import make_dynamic
    from tico.loading.subject import load_subject
    from tico.loading.tensor_files import input_files
    from tico.support.terminal import progress

    generates = task in ("generate", "transcribe")
    if generates and (inputs or dynamic or golden or calibration or min_pcc or precision == "auto"):
        raise click.UsageError(
            f"--task {task} makes its own inputs. Leave out --input, --dynamic, --golden, --calibration, --min-pcc "
            "and --precision auto."
        )
    if task != "forward" and (inputs or dynamic):
        raise click.UsageError(f"--task {task} makes its own inputs. Leave out --input and --dynamic.")
    if task != "generate" and cache_size is not None:
        raise click.UsageError("--cache-size goes with --task generate.")
    if quantize and (golden or precision == "auto"):
        raise click.UsageError("--quantize takes neither --golden nor --precision auto. Leave one out.")
    if group_size is not None and not quantize:
        raise click.UsageError("--group-size goes with --quantize.")
    targets = [output] if golden is None else [output, golden]
    for target in targets:
        refuse_overwriting(target, [*source_files(model, weights), *input_files(calibration)])
        require_writable(target)
    tolerance, for_precision = Tolerance(max_error, rel_l2), () if quantize else calibration
    try:
        with progress(f"Loading {model}"), float_target(output, bool(quantize)) as target:
            if task == "generate":
                subject = load_subject(model, inputs, weights, dtype, is_for_generation=True)
                converted = exported_for_generation(model, subject, cache_size, disable, trace_passes)
                stored = store_precision(converted, subject, precision, calibration, min_pcc)
                report = save_for_generation(converted, subject, target, verify, tolerance)
            elif task != "forward":
                recipe = load_recipe(task, model, weights, dtype)
                converted, subject = exported_for_task(recipe, disable, trace_passes), recipe.subject
                stored = store_precision(converted, subject, precision, for_precision, min_pcc)
                report = save_for_task(converted, recipe, target, verify, golden, tolerance)
            else:
                subject = load_subject(model, inputs, weights, dtype)
                make_dynamic(subject, dynamic)
                converted = exported(subject, disable, trace_passes)
                stored = store_precision(converted, subject, precision, for_precision, min_pcc)
                report = save(converted, subject, target, verify, golden, tolerance)
            emulated = try_precision(subject, output, generates) if report and not quantize else ""
            cost = quantize and save_quantized(converted, subject, output, quantize, group_size, calibration)
    except BoundMissed as error:
        fail(error, CHECK_FAILED)
    except Mismatch as mismatch:
        click.echo(mismatch.report)
        fail(f"The export does not match PyTorch, so {output} was not written. --no-verify writes it.", CHECK_FAILED)
    click.echo(report or "Not compared with PyTorch" + (": the .pt2 has no example inputs" if verify else ""))
    for line in filter(None, (emulated, stored, cost)):
        click.echo(line)
    for target in targets:
        click.echo(f"Wrote {target} ({size_text(os.path.getsize(target))})")
    if task == "forward" and (advice := task_advice(model)):
        click.echo(advice, err=True)
